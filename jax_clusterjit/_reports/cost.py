"""Cost analysis: flops and bytes by line and scope, with loops counted by their trips."""

import collections
import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from jax_clusterjit._numpy import bytes_of, flops_of
from jax_clusterjit._reports.sites import Site, site_of


class CostRow(NamedTuple):
    function: str
    source: str
    scope: str
    flops: int
    bytes: int


@dataclasses.dataclass(frozen=True)
class Cost:
    """The work of a program as it was written, before any fusion. ``rows`` has it by line."""

    flops: int
    bytes: int
    rows: list[CostRow]
    # The lines of the loops and branches whose runs could not be counted to the end.
    uncounted: list[str]

    @classmethod
    def of(cls, runs: Iterable[tuple[JaxprEqn, int]], uncounted: Iterable[str] = ()) -> "Cost":
        """The cost of running each of these equations so many times."""
        flops, moved = collections.Counter[Site](), collections.Counter[Site]()
        for eqn, count in runs:
            site = site_of(eqn)
            flops[site] += count * flops_of(eqn)
            moved[site] += count * bytes_of(eqn)
        rows = [CostRow(*site, flops[site], moved[site]) for site in flops]
        rows.sort(key=lambda row: (row.flops, row.bytes), reverse=True)
        return cls(flops.total(), moved.total(), rows, list(dict.fromkeys(uncounted)))
