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
from jax_clusterjit._ir.inspection import equations
from jax_clusterjit._passes.inliner import is_plain_call
from jax_clusterjit._passes.scatter import cost, dataflow, expansion
from jax_clusterjit._passes.scatter.fence import fenced, unchanged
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
_FOR_LIBRARY = dataflow.REDUCTIONS | {"dot_general", "sort", "transpose"}
# The second generator does not vectorise an update that computes any of these.
_SCALAR_IN_UPDATES = frozenset(
    {"acosh", "asinh", "atanh", "digamma", "erf_inv", "expm1", "lgamma", "log1p", "rsqrt", "sinh", "tanh"}
)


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
    if eqn.primitive.name in _SCALAR_IN_UPDATES and size_of(eqn.outvars[0]) > 1:
        fused = context.remember(_fused_into_updates, lambda: _fused_into_updates(context))
        return fenced(unchanged(eqn)) if eqn in fused else None
    update = Update.of(eqn)  # XLA expands a scatter of one window itself.
    return expansion.expand(update) if update and update.count != 1 else None


def _fused_into_updates(context: Context) -> set[JaxprEqn]:
    updates = filter(None, map(Update.of, context.jaxpr.eqns))
    return {eqn for update in updates for eqn in dataflow.expression(update.values, None, context).eqns}


def _has_lone_result(eqn: JaxprEqn) -> bool:
    """XLA may split a lone result over threads, and then cannot call the body that computes it."""
    return len(eqn.outvars) == 1 and size_of(eqn.outvars[0]) > 1


def _with_second_result(cond: JaxprEqn, *operands: Any) -> list[Any]:
    def extend(branch: ClosedJaxpr) -> ClosedJaxpr:
        jaxpr, consts = branch.jaxpr, _compat.consts_of(branch)
        return _compat.build_jaxpr(branch, consts, jaxpr.invars, jaxpr.eqns, 2 * list(jaxpr.outvars))

    branches = tuple(map(extend, cond.params["branches"]))
    return cond.primitive.bind(*operands, **{**cond.params, "branches": branches})[:1]


def is_supported(eqn: JaxprEqn) -> bool:
    """Whether ``eqn`` and all that it runs are of the kinds that a kernel may hold, whatever their sizes."""
    inner = (step for body in bodies(eqn) for step in equations(body.jaxpr))
    return _is_listed(eqn) and all(map(_is_listed, inner))


def _is_listed(eqn: JaxprEqn) -> bool:
    if eqn.effects or eqn.ctx.xla_metadata or not all(map(_has_plain_type, (*eqn.invars, *eqn.outvars))):
        return False
    return is_plain_call(eqn) if eqn.primitive.name in CALLS else eqn.primitive.name in _PRIMITIVES


def _fits(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    if not _is_listed(eqn) or (name == "while" and _has_lone_result(eqn)):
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
    is_for_library = name in _FOR_LIBRARY or name.startswith("cum")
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
