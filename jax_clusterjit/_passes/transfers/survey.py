"""Decides which sends wait in the log, and how large the log must be."""

import dataclasses
import math
from collections.abc import Iterator

from jax.extend.core import ClosedJaxpr, JaxprEqn

from jax_clusterjit import _host
from jax_clusterjit._host import wire
from jax_clusterjit._host.transfer import Transfer
from jax_clusterjit._ir.bodies import LOOPS, bodies
from jax_clusterjit._passes.transfers.log import Log, row_words
from jax_clusterjit._passes.transfers.pacing import MAX_STEPS, stride

MAX_LOG_BYTES = 1 << 20
# Above this, copying a record through the log costs as much as a callback of its own.
MAX_ROW_BYTES = 1 << 14


@dataclasses.dataclass(frozen=True)
class Survey:
    """Of one program, or of the body of one ``shard_map``: each has a log of its own."""

    log: Log
    # The sends that use the log, with their numbers of lanes.
    buffered: frozenset[tuple[Transfer, int]]
    # The loops that hold such sends, by ``id``, with their strides. Each has a counter.
    loops: dict[int, int]
    # A stride that ends with more rows in use than this flushes the log.
    threshold: int
    capacity: int


def survey(jaxpr: ClosedJaxpr, platform: str, is_per_device: bool) -> Survey:
    sends = [(eqn.params["transfer"], lane_count(eqn), loops) for eqn, loops in _transfers(jaxpr, ())]
    buffered: set[tuple[Transfer, int]] = set()
    reserve = row_bytes = 0
    # Between two ends of steps each send runs at most once, so that many rows are held in reserve.
    for transfer, lanes, _ in sends:
        # Only a callback's lowering can check the ordinal of a device outside ``shard_map``.
        if transfer.received or not lanes or (transfer.device_ordinal and not is_per_device):
            continue
        widest = max(row_bytes, row_words(transfer.sent) * wire.WORD.itemsize)
        rows = sum(count for other, count, _ in sends if (other, count) == (transfer, lanes))
        if (
            (transfer, lanes) not in buffered
            and widest <= MAX_ROW_BYTES
            and (reserve + rows) * widest <= MAX_LOG_BYTES // 2
        ):
            buffered.add((transfer, lanes))
            reserve, row_bytes = reserve + rows, widest
    kept = [(transfer, loops) for transfer, lanes, loops in sends if (transfer, lanes) in buffered]
    loops = {id(loop): loop for _, around in kept for loop in around}
    strides = {
        name: stride(loop, platform, MAX_LOG_BYTES // 2 // (reserve * row_bytes))
        for name, loop in loops.items()
    }
    usual, reserve = MAX_STEPS * reserve, reserve * max(strides.values(), default=1)
    threshold = min(usual, MAX_LOG_BYTES // row_bytes - reserve) if loops else 0
    log = Log(tuple(dict.fromkeys(transfer for transfer, _ in kept)))
    return Survey(log, frozenset(buffered), strides, threshold, max(1, threshold + reserve))


def lane_count(eqn: JaxprEqn) -> int:
    return math.prod(eqn.invars[0].aval.shape)  # pyright: ignore[reportAttributeAccessIssue]


def _transfers(
    jaxpr: ClosedJaxpr, loops: tuple[JaxprEqn, ...]
) -> Iterator[tuple[JaxprEqn, tuple[JaxprEqn, ...]]]:
    for eqn in jaxpr.eqns if _host.has_transfers(jaxpr) else ():
        name = eqn.primitive.name
        if name in _host.TRANSFERS:
            yield eqn, loops
        elif name != "shard_map":
            for body in bodies(eqn):
                yield from _transfers(body.jaxpr, (*loops, eqn) if name in LOOPS else loops)
