"""A loop of small steps becomes one kernel, so that XLA does not dispatch each operation of each trip.

XLA has a second code generator for such kernels. It fails on what the first hands to a library, so only
what is listed here goes in.
"""

import functools
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, Var

from jax_clusterjit import _compat, _numpy
from jax_clusterjit._ir import Context, Replacement, rewrite
from jax_clusterjit._ir.bodies import CALLS, LOOPS, bodies
from jax_clusterjit._passes.inliner import is_plain_call
from jax_clusterjit._passes.scatter import cost, dataflow, expansion
from jax_clusterjit._passes.scatter.judge import Judge, Plan
from jax_clusterjit._passes.scatter.routines import short_axes
from jax_clusterjit._passes.scatter.update import (
    UPDATES,
    VECTORISED,
    Update,
    dtype_of,
    has_static_shape,
    size_of,
)

kernel_p = Primitive("kernel")
kernel_p.multiple_results = True
kernel_p.def_abstract_eval(lambda *_, jaxpr: jaxpr.out_avals)
_compat.lower_as_one_kernel(kernel_p)

_MAX_ELEMENTS = 1 << 15
_PRIMITIVES = frozenset(
    {*dataflow.FUSIBLE, *dataflow.REDUCTIONS, *dataflow.HASHES, *UPDATES, *LOOPS}
    | _numpy.names_with(_numpy.Trait.MOVES)
    | {"bitcast_convert_type", "cond", "cummax", "cummin", "cumprod", "cumsum", "dot_general", "fence"}
    | {"optimization_barrier", "random_seed", "sort", "random_unwrap", "random_wrap"}
) - {"atan", "cbrt", "erf", "tan"}  # The two generators round these differently.


def plan_kernels(context: Context, judge: Judge) -> Plan:
    """Wraps each outermost loop that qualifies."""
    around = [eqn for eqn in dataflow.enclosing(context) if eqn.primitive.name in LOOPS]
    if any(_is_worthwhile(loop, context, judge) for loop in around):
        return {}
    loops = [eqn for eqn in context.jaxpr.eqns if eqn.primitive.name in LOOPS and eqn.outvars]
    plan: Plan = {}
    for loop in loops:
        if _is_worthwhile(loop, context, judge):
            judge.record("loop_to_kernel", loop)
            plan[loop.outvars[0]] = _as_kernel(loop, context)
    return plan


def _is_worthwhile(loop: JaxprEqn, context: Context, judge: Judge) -> bool:
    if not _fits(loop):
        return False
    estimate = cost.loops.one_kernel(loop)
    # A call changes how XLA schedules what is around it, which may cost as much as waking a thread.
    is_noticeable = estimate.saving * cost.trips(context) >= cost.HANDOFF
    return is_noticeable and judge.would_accept(loop.invars, estimate, context)


def _as_kernel(loop: JaxprEqn, context: Context) -> Replacement:
    inputs = list(dict.fromkeys(atom for atom in loop.invars if isinstance(atom, Var)))
    # XLA folds no constant across the call, so small ones go inside.
    consts = {
        var: context.constant(var)
        for var in inputs
        if context.is_constant(var) and size_of(var) < cost.libraries.LIBRARY_ELEMENTS
    }
    operands = [var for var in inputs if var not in consts]
    outputs = [Var(var.aval) for var in loop.outvars]
    alone = _compat.build_jaxpr(context.jaxpr, consts, operands, [loop.replace(outvars=outputs)], outputs)
    jaxpr = rewrite(alone, _for_second_generator)

    def compute(*arrays: Any) -> Any:
        results = kernel_p.bind(*arrays, jaxpr=jaxpr)
        return results if loop.primitive.multiple_results else results[0]

    return Replacement(compute, operands)


def _for_second_generator(eqn: JaxprEqn, context: Context) -> Replacement | None:
    if eqn.primitive.name == "dot_general" and not _is_vector_product(eqn):
        return Replacement(functools.partial(short_axes.sum_of_products, eqn), eqn.invars)
    if eqn.primitive.name == "sort":
        return Replacement(functools.partial(short_axes.sort_by_counting, eqn), eqn.invars)
    if eqn.primitive.name == "cond" and _has_lone_result(eqn):
        return Replacement(functools.partial(_with_second_result, eqn), eqn.invars)
    update = Update.of(eqn)
    return expansion.expand(update) if update and update.is_scatter else None


def _has_lone_result(eqn: JaxprEqn) -> bool:
    """XLA may split a lone result over threads, and then cannot call the body that computes it."""
    return len(eqn.outvars) == 1 and size_of(eqn.outvars[0]) > 1


def _with_second_result(cond: JaxprEqn, *operands: Any) -> list[Any]:
    def extend(branch: ClosedJaxpr) -> ClosedJaxpr:
        jaxpr, consts = branch.jaxpr, _compat.consts_of(branch)
        return _compat.build_jaxpr(branch, consts, jaxpr.invars, jaxpr.eqns, 2 * list(jaxpr.outvars))

    branches = tuple(map(extend, cond.params["branches"]))
    return cond.primitive.bind(*operands, **{**cond.params, "branches": branches})[:1]


def _fits(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    if eqn.effects or eqn.ctx.xla_metadata or not all(map(_has_plain_type, (*eqn.invars, *eqn.outvars))):
        return False
    if not (is_plain_call(eqn) if name in CALLS else name in _PRIMITIVES):
        return False
    if name == "while" and _has_lone_result(eqn):
        return False
    if inner := bodies(eqn):
        return all(_all_fit(body.jaxpr.jaxpr) for body in inner)
    if (combiner := eqn.params.get("update_jaxpr")) and not _all_fit(combiner):
        return False
    if name == "dot_general" and not short_axes.is_plain_product(eqn):
        return False
    if name == "sort" and not short_axes.is_short_sort(eqn):
        return False
    if name == "clamp" and dtype_of(eqn.outvars[0]) == np.bool_:
        return False
    is_for_library = name in {"dot_general", "sort", *dataflow.REDUCTIONS} or name.startswith("cum")
    return name == "fence" or dataflow.touched(eqn) < (
        cost.libraries.LIBRARY_ELEMENTS if is_for_library else _MAX_ELEMENTS
    )


@_compat.weakref_lru_cache  # Each body asks about all the loops around it.
def _all_fit(jaxpr: Jaxpr) -> bool:
    return all(map(_fits, jaxpr.eqns))


def _has_plain_type(atom: Any) -> bool:
    if not has_static_shape(atom):
        return False
    dtype = atom.aval.dtype
    return (
        dtype in VECTORISED if isinstance(dtype, np.dtype) else dtype == jax.random.key_dtype("threefry2x32")
    )


def _is_vector_product(dot: JaxprEqn) -> bool:
    _, (batch, _) = dot.params["dimension_numbers"]
    return not batch and dataflow.touched(dot) == max(map(size_of, dot.invars))
