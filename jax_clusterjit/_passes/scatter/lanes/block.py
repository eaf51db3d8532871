"""Runs equations on a block of lanes, in which every array that has lanes has them last."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jax_clusterjit import _compat
from jax_clusterjit._compat import Atom
from jax_clusterjit._ir.bodies import CALLS, bodies, with_bodies
from jax_clusterjit._ir.retracing import bind, retrace, select_lanes, while_operands
from jax_clusterjit._passes.scatter.lanes import axes
from jax_clusterjit._passes.scatter.update import SCATTERS, dtype_of, shape_of

# The parameters that have an entry for each axis of the first operand.
_PER_AXIS = ("start_indices", "limit_indices", "strides", "padding_config", "slice_sizes")


@dataclasses.dataclass(frozen=True)
class Block:
    lanes: axes.Lanes
    size: int

    def run(self, eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
        """The results of ``eqn``."""
        name = eqn.primitive.name
        if all(self._axis(atom) is None for atom in (*eqn.invars, *eqn.outvars)):
            return bind(eqn, *operands)
        if name in CALLS:
            return retrace(bodies(eqn)[0].jaxpr, operands, self.run)
        if name == "while" and self._axis(bodies(eqn)[0].jaxpr.jaxpr.outvars[0]) is not None:
            return self._while_any(eqn, operands)
        if inner := bodies(eqn):
            return bind(with_bodies(eqn, [self._traced(body.jaxpr) for body in inner]), *operands)
        result = eqn.outvars[0]
        if name in ("reshape", "squeeze"):
            return [lax.reshape(operands[0], self._shape(result))]
        if name == "iota":
            (axis,) = self._places(result, [eqn.params["dimension"]])
            return [lax.broadcasted_iota(dtype_of(result), self._shape(result), axis)]
        if name == "broadcast_in_dim":
            targets = [eqn.params["broadcast_dimensions"][axis] for axis in self._order(eqn.invars[0])]
            return [_broadcast(operands[0], self._shape(result), self._places(result, targets))]
        if name == "dot_general":
            return [self._product(eqn, *operands)]
        if name in _FOLDS and axes.has_few_terms(eqn):
            terms = self._terms(eqn.invars[0], operands[0], axes.named_axes(eqn))
            return [_FOLDS[name](terms).astype(dtype_of(result))]
        if name in axes.LEADING:
            return self._in_own_order(eqn, operands)
        return bind(eqn.replace(params=eqn.params | self._params(eqn)), *self._operands(eqn, operands))

    def _traced(self, body: ClosedJaxpr) -> ClosedJaxpr:
        avals = [_reshaped(var.aval, self._shape(var)) for var in body.jaxpr.invars]
        return _compat.trace_to_jaxpr(lambda *inputs: retrace(body, inputs, self.run), avals)

    def _while_any(self, eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
        """Each block stops as soon as its own lanes have."""
        cond, body = (functools.partial(retrace, body.jaxpr, apply=self.run) for body in bodies(eqn))
        cond_consts, body_consts, first = while_operands(eqn, operands)

        def trip(olds: list[Array]) -> list[Array]:
            (running,), news = cond([*cond_consts, *olds]), body([*body_consts, *olds])
            return [
                select_lanes(running, new, old, old.ndim - 1) for new, old in zip(news, olds, strict=True)
            ]

        return lax.while_loop(lambda olds: cond([*cond_consts, *olds])[0].any(), trip, first)

    def _axis(self, atom: Atom) -> int | None:
        return self.lanes.get(atom) if isinstance(atom, Var) else None

    def _order(self, atom: Atom) -> list[int]:
        """The axes of ``atom``, in the order that they have here."""
        return sorted(range(len(shape_of(atom))), key=lambda axis: axis == self._axis(atom))

    def _shape(self, atom: Atom) -> tuple[int, ...]:
        return tuple(self.size if a == self._axis(atom) else shape_of(atom)[a] for a in self._order(atom))

    def _places(self, atom: Atom, old_axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(map(self._order(atom).index, old_axes))

    def _operands(self, eqn: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
        name, order = eqn.primitive.name, self._order(eqn.outvars[0])
        if name in axes.SAME_AXES:  # An operand without lanes may have an axis of size 1 in their place.
            pairs = zip(eqn.invars, operands, strict=True)
            return [lax.transpose(x, order) if shape_of(a) and self._axis(a) is None else x for a, x in pairs]
        if name in ("dynamic_slice", "dynamic_update_slice"):
            return [*operands[: -len(order)], *(operands[axis - len(order)] for axis in order)]
        if name in ("gather", *SCATTERS) and self._axis(eqn.invars[1]) is not None:
            return [operands[0], jnp.swapaxes(operands[1], -1, -2), *operands[2:]]
        return operands

    def _params(self, eqn: JaxprEqn) -> dict[str, Any]:
        """Those that change."""
        name, params, result = eqn.primitive.name, eqn.params, eqn.outvars[0]
        operand = eqn.invars[0]
        if name == "transpose":
            sources = [params["permutation"][axis] for axis in self._order(result)]
            return {"permutation": self._places(operand, sources)}
        if name in axes.ALONG:
            key = axes.ALONG[name]
            places = self._places(result if name == "stack" else operand, axes.named_axes(eqn))
            return {key: places if isinstance(params[key], Sequence) else places[0]}
        changes = {key: self._per_axis(operand, key, params[key]) for key in _PER_AXIS if params.get(key)}
        return changes | (self._indexing(eqn) if "dimension_numbers" in params else {})

    def _per_axis(self, operand: Atom, key: str, entries: Sequence[Any]) -> tuple[Any, ...]:
        lane = self._axis(operand)
        is_size = key in ("limit_indices", "slice_sizes")
        return tuple(
            min(entries[axis], self.size) if is_size and axis == lane else entries[axis]
            for axis in self._order(operand)
        )

    def _indexing(self, eqn: JaxprEqn) -> dict[str, Any]:
        operand, indices, values = (*eqn.invars, *eqn.outvars)[:3]
        windows, absent, indexed, batched, paired = numbers = eqn.params["dimension_numbers"]
        # The lanes of the indices stand before their last axis.
        batch = [axis for axis in self._order(indices) if axis != len(shape_of(indices)) - 1]
        pairs = sorted(zip(self._places(operand, batched), map(batch.index, paired), strict=True))
        moved = type(numbers)(
            tuple(sorted(self._places(values, windows))),
            self._places(operand, absent),
            self._places(operand, indexed),
            tuple(axis for axis, _ in pairs),
            tuple(axis for _, axis in pairs),
        )
        return {"dimension_numbers": moved, "indices_are_sorted": False, "unique_indices": False}

    def _in_own_order(self, eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
        restored = [
            x if (axis := self._axis(atom)) is None else jnp.moveaxis(x, -1, axis)
            for atom, x in zip(eqn.invars, operands, strict=True)
        ]
        return [lax.transpose(bind(eqn, *restored)[0], self._order(eqn.outvars[0]))]

    def _terms(self, atom: Atom, array: Array, along: Sequence[int]) -> list[Array]:
        """The elements of ``array`` along some axes of ``atom``."""
        places = self._places(atom, along)
        moved = lax.transpose(array, [*places, *(axis for axis in range(array.ndim) if axis not in places)])
        return [moved[position] for position in np.ndindex(*moved.shape[: len(places)])]

    def _product(self, dot: JaxprEqn, *operands: Array) -> Array:
        result = dot.outvars[0]
        contracted, batch = dot.params["dimension_numbers"]
        free_targets = itertools.count(len(batch[0]))
        factors = []
        for atom, array, summed, shared in zip(dot.invars, operands, contracted, batch, strict=True):
            kept = [axis for axis in range(array.ndim) if axis not in summed]
            targets = {axis: shared.index(axis) if axis in shared else next(free_targets) for axis in kept}
            places = self._places(result, [targets[axis] for axis in self._order(atom) if axis in targets])
            terms = self._terms(atom, array, summed)
            factors.append([_broadcast(term, self._shape(result), places) for term in terms])
        return _sum(list(map(lax.mul, *factors)))


def _sum(terms: Sequence[Array]) -> Array:
    """XLA's sum of several terms starts from 0.0, and so is never -0.0."""
    total = functools.reduce(lax.add, terms)
    return jnp.where(total == 0, jnp.zeros_like(total), total) if len(terms) > 1 else total


def _first_extreme(beats: Callable[[Array, Array], Array], terms: Sequence[Array]) -> Array:
    """Its position. The first NaN beats all."""
    best, position = terms[0], jnp.zeros_like(terms[0], np.int32)
    for number, term in enumerate(terms[1:], 1):
        wins = beats(term, best) | (jnp.isnan(term) & ~jnp.isnan(best))
        best, position = jnp.where(wins, term, best), jnp.where(wins, number, position)
    return position


# XLA's own reductions are vectorised along the terms or not at all.
_FOLDS: dict[str, Callable[[Sequence[Array]], Array]] = {
    "argmax": functools.partial(_first_extreme, lax.gt),
    "argmin": functools.partial(_first_extreme, lax.lt),
    "reduce_max": functools.partial(functools.reduce, lax.max),
    "reduce_min": functools.partial(functools.reduce, lax.min),
    "reduce_sum": _sum,
}


def _broadcast(array: Array, shape: Sequence[int], targets: Sequence[int]) -> Array:
    """JAX drops a broadcast that only swaps axes of one size, so the swap is written out."""
    return lax.broadcast_in_dim(lax.transpose(array, np.argsort(targets).tolist()), shape, sorted(targets))


def _reshaped(aval: Any, shape: tuple[int, ...]) -> Any:
    return aval.update(shape=shape, sharding=aval.sharding.update(spec=jax.P(*[None] * len(shape))))
