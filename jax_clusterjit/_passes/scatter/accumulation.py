"""A sum with an update of zeros, which is what ``grad`` makes of a read, becomes an update."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jax_clusterjit import _compat
from jax_clusterjit._compat import Atom
from jax_clusterjit._ir import Context, Replacement
from jax_clusterjit._ir.context import is_plain_array
from jax_clusterjit._passes.scatter import cost, dataflow
from jax_clusterjit._passes.scatter.fence import fence, fence_p
from jax_clusterjit._passes.scatter.judge import Judge
from jax_clusterjit._passes.scatter.update import Update, has_static_shape, shape_of, size_of

_SIGNS = {"add": (1, 1), "add_any": (1, 1), "sub": (1, -1)}
_MAX_TERMS = 32


class _Term(NamedTuple):
    update: Update
    values: Array
    indices: list[Array]


def accumulate_in_place(eqn: JaxprEqn, context: Context, judge: Judge) -> Replacement | None:
    """``x - c * zeros.at[i].add(v)`` is ``x.at[i].add(-c * v)``, up to the order of the sum."""
    if eqn.primitive.name not in _SIGNS or shape_of(eqn.invars[0]) != shape_of(eqn.invars[1]):
        return None
    signs = _SIGNS[eqn.primitive.name]
    for side in (1, 0) if signs[1] > 0 else (1,):
        term, factor = _split_factor(eqn.invars[side], context)
        updates = _sparse_sum(term, context)
        # XLA does a plain sum itself, but too late for the rules that spare a loop its copies.
        is_plain_sum = eqn.primitive.name != "sub" and factor is None
        is_left = is_plain_sum and not (judge.on_cpu and cost.trips(context) > 1)
        if updates and is_left and not any(update.is_scatter and update.is_set for update in updates):
            continue
        if not updates:
            continue
        may_diverge = _may_diverge(factor, updates, context)
        if judge.accepts(
            "accumulate_in_place", updates, judge.model.accumulation(updates, may_diverge), context
        ):
            return _add_into(eqn.invars[1 - side], signs[side], factor, updates, may_diverge)
    return None


def sum_the_values(eqn: JaxprEqn, context: Context, judge: Judge) -> Replacement | None:
    """``zeros.at[i].add(v).sum()`` is the sum of the ``v`` that are in bounds."""
    if eqn.primitive.name != "reduce_sum":
        return None
    source = context.producer(eqn.invars[0])
    is_negated = source is not None and source.primitive.name == "neg"  # The gradient of a softmax has this.
    update = Update.of(context.producer(source.invars[0]) if source and is_negated else source)
    if not update or not _adds_exactly(update) or dataflow.uniform_value(update.operand, context) != 0:
        return None
    axes = eqn.params["axes"]
    if not size_of(update.values) or not set(update.moving_axes) <= set(axes):
        return None
    if not judge.accepts("sum_the_values", [update], judge.model.summing(update), context):
        return None

    def compute(values: Array, *index_arrays: Array) -> Array:
        written = update.by_turn(update.starts(index_arrays)[1])
        terms = jnp.where(written, update.by_turn(update.windows(-values if is_negated else values)), 0)
        return lax.reduce_sum(terms, [0, *(axis + 1 for axis in axes)])

    return Replacement(compute, update.operands[1:])


def _adds_exactly(update: Update) -> bool:
    """Whether ``update``, into zeros, is a sum that may be reordered. Narrow floats lose too much."""
    is_sum = update.eqn.primitive.name == "scatter-add" or (update.is_set and update.turns == 1)
    if not is_sum or not is_plain_array(update.operand.aval):
        return False
    return update.dtype.kind in "iu" or (update.dtype.kind == "f" and update.dtype.itemsize >= 4)


def _split_factor(term: Atom, context: Context) -> tuple[Atom, Atom | None]:
    """``term`` as an array and the scalar, if any, that it is multiplied by."""
    eqn = context.producer(term)
    if eqn and eqn.primitive.name == "mul" and context.is_used_once(term) and not eqn.params.get("out_dtype"):
        for array, factor in (eqn.invars, eqn.invars[::-1]):
            factor = dataflow.strip(factor, dataflow.RESHAPES, context)
            if has_static_shape(factor) and size_of(factor) == 1 and shape_of(array) == shape_of(term):
                return array, factor
    return term, None


def _sparse_sum(term: Atom, context: Context, depth: int = 0) -> list[Update] | None:
    """The updates that add up to ``term``, starting from zeros."""
    eqn = context.producer(term)
    if eqn and eqn.primitive.name in ("add", "add_any") and context.is_used_once(term) and depth < _MAX_TERMS:
        left, right = (_sparse_sum(atom, context, depth + 1) for atom in eqn.invars)
        return left + right if left and right and left[0].shape == right[0].shape else None
    updates: list[Update] = []
    while context.is_used_once(term) and (update := Update.of(context.producer(term))):
        if not _adds_exactly(update):
            return None
        updates.append(update)
        term = update.operand
        if update.is_set:
            break  # A set is an add only if nothing was added before.
    return updates[::-1] if updates and dataflow.uniform_value(term, context) == 0 else None


def _may_diverge(factor: Atom | None, updates: list[Update], context: Context) -> bool:
    """Whether the scaled terms, or the zeros between them, might not be finite where the scaled sum is."""
    if factor is None or updates[0].dtype.kind != "f":
        return False
    known = dataflow.uniform_value(factor, context)
    has_one_term = len(updates) == 1 and updates[0].turns == 1
    return known is None or not (math.isfinite(abs(known)) if has_one_term else abs(known) <= 1)


def _add_into(
    base: Atom, sign: int, factor: Atom | None, updates: list[Update], may_diverge: bool
) -> Replacement:
    def compute(array: Array, *operands: Array) -> Array:
        remaining = iter(operands)
        scale = jnp.ones((), array.dtype) if factor is None else next(remaining).reshape(())
        scale = scale if sign > 0 else -scale
        terms = [_Term(u, next(remaining), [next(remaining) for _ in u.index_atoms]) for u in updates]
        scaled = [term.values * scale for term in terms]
        if may_diverge:
            diverges = _diverges(scale, [term.values for term in terms])
            array = _add_scaled_sum_if(diverges, array, scale, terms)
            scaled = [jnp.where(diverges, -0.0, values) for values in scaled]
        for term, values in zip(terms, scaled, strict=True):
            array = _add(term.update, array, values, term.indices)
        return array

    atoms = [atom for update in updates for atom in update.operands[1:]]
    return Replacement(compute, [base, *([] if factor is None else [factor]), *atoms])


def _diverges(scale: Array, values: list[Array]) -> Array:
    """Whether some sum of the scaled values may not be finite. A small factor adds no such risk."""
    return lax.cond(
        jnp.abs(scale) <= 1,
        lambda: _compat.vary_together(jnp.array(False), scale, *values)[0],
        lambda: ~jnp.isfinite(scale * sum(jnp.abs(array).sum() for array in values)),
    )


def _add_scaled_sum_if(condition: Array, array: Array, scale: Array, terms: list[_Term]) -> Array:
    """Sums first and scales then, as the program does. The sum is built in the array's own buffer."""

    def read(array: Array) -> list[Array]:
        return fence_p.bind(array, *(update.read(array, *indices) for update, _, indices in terms))

    def overwrite(array: Array, windows: Iterable[Array]) -> Array:
        for (update, _, indices), window in zip(terms, windows, strict=True):
            array = update.overwrite(array, window, *indices)
        return array

    def add_scaled_sum(state: tuple[Array, Array]) -> tuple[Array, Array]:
        pending, array = state
        array, *olds = read(array)
        array = overwrite(fence(array + 0 * scale), map(jnp.zeros_like, olds))
        for update, values, indices in terms:
            array = _add(update, array, values, indices)
        array, *sums = read(array)
        news = (old + scale * total for old, total in zip(olds, sums, strict=True))
        return pending ^ pending, overwrite(array, news)

    # A loop of at most one trip, because XLA copies the operand of a ``cond``.
    return lax.while_loop(lambda state: state[0], add_scaled_sum, (condition, array))[1]


def _add(update: Update, array: Array, values: Array, index_arrays: list[Array]) -> Array:
    if not update.is_scatter:
        return update.apply(array, update.read(array, *index_arrays) + values, *index_arrays)
    hints = {name: update.eqn.params[name] for name in ("indices_are_sorted", "unique_indices", "mode")}
    return lax.scatter_add(array, index_arrays[0], values, update.dnums, **hints)
