"""The values of a scatter as an expression that can be computed for any choice of their rows."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax import Array
from jax.extend.core import JaxprEqn, Literal, Var

from jax_clusterjit import _compat
from jax_clusterjit._compat import Atom
from jax_clusterjit._ir import Context
from jax_clusterjit._passes.scatter import dataflow
from jax_clusterjit._passes.scatter.update import has_static_shape, shape_of, size_of

_MAX_EQUATIONS = 64


@dataclasses.dataclass
class RowExpression:
    """The equations behind some values that keep rows apart and serve nothing else, in order."""

    eqns: list[JaxprEqn]

    @classmethod
    def behind(
        cls, values: Atom, context: Context, is_given: Callable[[Atom], bool] = lambda atom: False
    ) -> RowExpression | None:
        found: dict[int, JaxprEqn] = {}
        pending = [values] if context.is_used_once(values) else []
        while pending and len(found) < _MAX_EQUATIONS:
            atom = pending.pop(0)
            eqn = None if context.is_output(atom) or is_given(atom) else context.producer(atom)
            if eqn is None or id(eqn) in found or _cut_operands(eqn) is None:
                continue
            if atom is values or all(
                id(reader) in found and _cuts(reader, atom) for reader in context.consumers(atom)
            ):
                found[id(eqn)] = eqn
                pending += [operand for operand in eqn.invars if _cuts(eqn, operand)]
        return cls(sorted(found.values(), key=context.position)) if found else None

    @functools.cached_property
    def inputs(self) -> list[tuple[Atom, bool]]:
        """What it reads, and whether by rows or else whole."""
        inner = {eqn.outvars[0] for eqn in self.eqns}
        reads = (read for eqn in self.eqns for read in _reads(eqn) if isinstance(read[0], Var))
        return [(atom, is_cut) for atom, is_cut in dict.fromkeys(reads) if atom not in inner]

    def __call__(self, arrays: Sequence[Any], count: int) -> Array:
        """The values for ``count`` rows, from just those rows of each input that is read by rows."""
        known = dict(zip(self.inputs, arrays, strict=True))
        for eqn in self.eqns:
            args = [atom.val if isinstance(atom, Literal) else known[atom, cut] for atom, cut in _reads(eqn)]
            known[eqn.outvars[0], True] = eqn.primitive.bind(
                *_compat.vary_together(*args), **_with_rows(eqn, count)
            )
        return known[self.eqns[-1].outvars[0], True]


def _reads(eqn: JaxprEqn) -> list[tuple[Atom, bool]]:
    return list(zip(eqn.invars, _cut_operands(eqn) or (), strict=True))


def _cuts(eqn: JaxprEqn, atom: Atom) -> bool:
    return all(is_cut for operand, is_cut in _reads(eqn) if operand is atom)


def _cut_operands(eqn: JaxprEqn) -> Sequence[bool] | None:
    """For each operand, whether a row of the result needs only that row of it, or else all of it."""
    name, params, result = eqn.primitive.name, eqn.params, eqn.outvars[0]
    if len(eqn.outvars) > 1 or not all(map(has_static_shape, (result, *eqn.invars))) or not shape_of(result):
        return None
    if any(isinstance(atom, Literal) and size_of(atom) > 1 for atom in eqn.invars):
        return None
    has_rows = [shape_of(atom)[:1] == shape_of(result)[:1] for atom in eqn.invars]
    if name in dataflow.ELEMENTWISE:
        return has_rows
    if name == "broadcast_in_dim":
        axes = list(params["broadcast_dimensions"])
        return None if 0 in axes[1:] else [has_rows[0] and axes[0] == 0]
    if name == "gather":
        dnums = params["dimension_numbers"]
        return None if 0 in dnums.offset_dims or dnums.operand_batching_dims else [False, True]
    if name == "concatenate":
        return has_rows if params["dimension"] != 0 else None
    if name == "dot_general":
        (summed, _), (batch, paired) = params["dimension_numbers"]
        if (*batch, *paired) == (0, 0):  # Its first batch axis stays the first.
            return [True, True]
        return None if batch or 0 in summed or not shape_of(eqn.invars[0]) else [True, False]
    return None


def _with_rows(eqn: JaxprEqn, count: int) -> dict[str, Any]:
    if eqn.primitive.name == "broadcast_in_dim":
        return {**eqn.params, "shape": (count, *eqn.params["shape"][1:])}
    if eqn.primitive.name == "gather":
        return {**eqn.params, "indices_are_sorted": False, "unique_indices": False}
    return eqn.params
