"""Chooses the arrays to compute row by row, and builds their loops."""

import collections
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jax_clusterjit import _compat
from jax_clusterjit._compat import Atom
from jax_clusterjit._ir import Context, Replacement
from jax_clusterjit._passes.scatter import cost, dataflow
from jax_clusterjit._passes.scatter.fence import fence, fence_p
from jax_clusterjit._passes.scatter.judge import Judge, Plan
from jax_clusterjit._passes.scatter.stencils import tracing
from jax_clusterjit._passes.scatter.stencils.grid import Grid
from jax_clusterjit._passes.scatter.stencils.reads import Read
from jax_clusterjit._passes.scatter.stencils.terms import LAYERED, Stencil, Term, is_thin
from jax_clusterjit._passes.scatter.update import UPDATES, Update, size_of

_MAX_TRIES = 3
_FUSED = dataflow.FUSIBLE | UPDATES


def plan_stencils(context: Context, judge: Judge) -> Plan:
    """``x.at[box].set(f(y[other]))`` is ``where(in_box, f(shift(y)), x)``, and so are pads and rolls."""
    if judge.is_partitioned(context) or not any(map(is_subject, context.jaxpr.eqns)):
        return {}
    chosen = dict(_choose(context, judge))
    plan: Plan = {}
    loops: dict[Hashable, Callable[..., Array]] = {}  # Equal steps share a function, and so a trace.
    for root, (stencil, grid) in chosen.items():
        in_place = frozenset(
            number
            for number, atom in enumerate(stencil.sources)
            if any(atom is other for other in stencil.overwritable)
            and (not (eqn := context.producer(atom)) or atom in chosen or eqn.primitive.name not in _FUSED)
        )
        loop = functools.partial(_by_rows, stencil, grid, in_place)
        loop = loops.setdefault((stencil.structure, grid, in_place), loop)
        plan[root] = Replacement(loop, [_compat.index_literal(len(plan), beside=root), *stencil.sources])
    return plan


def _choose(context: Context, judge: Judge) -> Iterator[tuple[Atom, tuple[Stencil, Grid]]]:
    """From the last equation back, so that each stencil takes in as much as pays."""
    # The identities of the arrays that the new loops read, and of the equations that they replace.
    held: set[int] = set()
    replaced: set[int] = set()
    # How often each equation was part of a stencil in vain. A limit keeps the pass linear.
    tries: collections.Counter[int] = collections.Counter()
    for eqn in reversed(context.jaxpr.eqns):
        if len(eqn.outvars) != 1:
            continue
        root = eqn.outvars[0]
        is_held = id(root) in held or context.is_output(root)
        if not is_held and replaced.issuperset(map(id, context.consumers(root))):
            replaced.add(id(eqn))
        elif tries[id(eqn)] < _MAX_TRIES and _may_end_a_loop(eqn, is_held, context):
            stencil = tracing.trace(root, held, context)
            if grid := _worthwhile_grid(stencil, is_held, context, judge):
                for layered in stencil.layered:
                    judge.record("stencil_by_rows", layered)
                judge.mark(eqn)
                held.update(map(id, stencil.sources))
                replaced.add(id(eqn))
                yield root, (stencil, grid)
            else:
                tries.update(map(id, stencil.eqns))


def _worthwhile_grid(stencil: Stencil, is_held: bool, context: Context, judge: Judge) -> Grid | None:
    if not stencil.has_shifts or _only_fills_a_slab(stencil):
        return None
    is_donated = any(judge.is_donated(atom, context) for atom in stencil.overwritable)
    grid, estimate = cost.stencils.best_grid(stencil, is_held, is_donated, judge.needs_copy, context)
    if judge.outputs_may_fuse(context):
        estimate = estimate._replace(after=estimate.after + cost.stencils.holding_outputs(stencil, context))
    return grid if judge.would_accept([stencil.root.atom, *stencil.sources], estimate, context) else None


def _only_fills_a_slab(stencil: Stencil) -> bool:
    """As a gradient zeroes what was overwritten. XLA's copy and fill are as quick, and need no fence."""
    update = Update.of(stencil.root.eqn)
    if not update or update.count > 1 or update.window[1:] != update.shape[1:] or len(stencil.layered) > 1:
        return False
    arrays = [term.atom for term in stencil.reads if size_of(term.atom) > 1]
    return len(arrays) == 1 and arrays[0] is update.operand


def is_subject(eqn: JaxprEqn) -> bool:
    """Whether a stencil may be built around ``eqn``."""
    return eqn.primitive.name in LAYERED and bool(cost.stencils.grids(eqn.outvars[0]))


def _may_end_a_loop(eqn: JaxprEqn, is_held: bool, context: Context) -> bool:
    """Whether the result might be left in memory, so that it is worth a look."""
    result = eqn.outvars[0]
    if not (
        cost.stencils.grids(result)
        and context.depends_on_inputs(result)
        and tracing.is_liftable(eqn, context)
    ):
        return False
    if update := Update.of(eqn):
        # A thin one is nearly free in place, and a chain is better left whole to `plan_chains`.
        following = [Update.of(reader) for reader in context.consumers(result)]
        is_mid_chain = not is_held and all(u and u.operand is result and not _is_thin(u) for u in following)
        return not (_is_thin(update) or is_mid_chain)
    is_passed_on = all(
        reader.primitive.name in dataflow.ELEMENTWISE | dataflow.RESHAPES
        and tracing.is_liftable(reader, context)
        for reader in context.consumers(result)
    )
    return is_held or eqn.primitive.name in LAYERED or not is_passed_on


def _is_thin(update: Update) -> bool:
    return is_thin(update.values, update.operand)


def _by_rows(stencil: Stencil, grid: Grid, in_place: frozenset[int], tag: Array, *arrays: Array) -> Array:
    """The loop may overwrite the sources that are ``in_place``. The others go behind a fence of its own.

    XLA would put a gather in memory if two stencils shared it, or if it could hoist it from a loop.
    """
    stored = dict(zip(map(id, stencil.sources), arrays, strict=True))
    direct = {id(stencil.sources[number]) for number in in_place}
    apart = [key for key, array in stored.items() if array.size > 1 and key not in direct]
    *fenced, hidden_tag = fence_p.bind(*(stored[key] for key in apart), tag)
    stored.update(zip(apart, fenced, strict=True))
    zero = lax.sub(hidden_tag, tag)
    values: dict[Term, Array] = {}
    for term in stencil.terms:
        if term.eqn:
            values[term] = _evaluate(term, term.eqn, [values[part] for part in term.operands], grid, zero)
        elif id(term.atom) in direct:
            values[term] = _disguised(stored[id(term.atom)].reshape(grid.rows), zero)
        else:
            values[term] = grid.spread(Read(term, grid)(stored[id(term.atom)]))
    result = fence(values[stencil.root])
    # XLA would copy the array to fuse its reshape into a later update.
    return result if grid.rows == grid.shape else fence(result.reshape(grid.shape))


def _evaluate(term: Term, eqn: JaxprEqn, operands: Sequence[Array], grid: Grid, zero: Array) -> Array:
    if eqn.primitive.name in dataflow.ELEMENTWISE:
        return eqn.primitive.bind(*_compat.vary_together(*operands), **eqn.params)
    result, update = operands[0], Update.of(eqn)
    for layer, box in zip(operands[1:], term.boxes, strict=True):
        result = grid.select(
            box, term.needed, update.combine(result, layer) if update else layer, result, zero
        )
    return result


def _disguised(array: Array, zero: Array) -> Array:
    """LLVM makes a slow, masked store of a select that may keep what is in memory."""
    if array.dtype == np.bool_:
        return array ^ zero.astype(bool)
    bits = np.dtype(f"int{8 * array.dtype.itemsize}")
    return lax.bitcast_convert_type(lax.bitcast_convert_type(array, bits) ^ zero.astype(bits), array.dtype)
