"""Primitives that call a jaxpr, and survive transformations."""

from __future__ import annotations

import collections
import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
from jax.extend import core as extend_core
from jax.extend.core import ClosedJaxpr, Primitive, Var

from jax_clusterjit._compat.jaxprs import build_jaxpr, consts_as_inputs, consts_of, edit, trace_to_jaxpr
from jax_clusterjit._compat.private import (
    JAX_VERSION,
    ad,
    batching,
    checkify,
    core,
    discharge,
    lu,
    mlir,
    pe,
)


def call_primitive(name: str, lower: Callable[..., Any]) -> Primitive:
    """A primitive that calls its ``call_jaxpr``, and is still there after any transformation."""
    if JAX_VERSION < (0, 11):
        primitive = _closed_call_primitive(name)
    else:
        primitive = extend_core.create_call_primitive(name)
        checkify.error_checks[primitive] = checkify.error_checks[core.closed_call_p]
    mlir.register_lowering(primitive, lower, cacheable=False)
    return primitive


def _closed_call_primitive(name: str) -> Primitive:
    old_core: Any = core
    old_ad: Any = ad
    old_discharge: Any = discharge

    class CallPrimitive(old_core.ClosedCallPrimitive):
        def bind(self, *args: Any, **params: Any) -> Any:
            """Also takes an equation's own parameters, as an interpreter of jaxprs may pass them."""
            return super().bind(*args, **(params if "subfuns" in params else self.get_bind_params(params)))

    primitive: Any = CallPrimitive(name)
    primitive.impl, primitive.abstract_eval = core.closed_call_p.impl, core.closed_call_p.abstract_eval
    pe.dce_rules[primitive] = pe.dce_rules[core.closed_call_p]
    pe.partial_eval_jaxpr_custom_rules[primitive] = pe.partial_eval_jaxpr_custom_rules[core.closed_call_p]

    def typecheck(*args: Any, call_jaxpr: ClosedJaxpr, **_: Any) -> Any:
        return core.custom_typechecks[core.closed_call_p](*args, call_jaxpr=call_jaxpr)

    def transpose(cotangents: Any, *args: Any, call_jaxpr: ClosedJaxpr, **_: Any) -> None:
        body = pe.convert_constvars_jaxpr(call_jaxpr.jaxpr)
        old_ad.call_transpose_fancy(primitive, cotangents, *call_jaxpr.consts, *args, call_jaxpr=body)

    def discharge_refs(in_avals: Any, out_avals: Any, *args: Any, call_jaxpr: ClosedJaxpr, **_: Any) -> Any:
        results = iter(bind_call(primitive, old_discharge.discharge_state(call_jaxpr), *args))
        outputs = [next(results) for _ in out_avals]
        return [next(results) if isinstance(a, discharge.AbstractRef) else None for a in in_avals], outputs

    core.custom_typechecks[primitive] = typecheck
    ad.fancy_transposes[primitive] = transpose
    old_discharge.register_discharge_rule(primitive)(discharge_refs)
    return primitive


def note_primitive(name: str) -> Primitive:
    """An identity on integers or booleans, whose parameters describe its operand. ``vmap`` drops it."""
    primitive = Primitive(name)
    primitive.def_impl(lambda value, **_: value)
    primitive.def_abstract_eval(lambda aval, **_: aval)
    ad.defjvp_zero(primitive)
    batching.fancy_primitive_batchers[primitive] = lambda axis, values, axes, **params: (
        primitive.bind(*values, **params) if axes[0] is None else values[0],
        axes[0],
    )
    mlir.register_lowering(primitive, lambda ctx, value, **_: [value], cacheable=False)
    return primitive


Describe = Callable[[ClosedJaxpr, Mapping[int, int]], Iterable[tuple[int, dict[str, Any]]]]


def annotate_residuals(call: Primitive, note: Primitive, describe: Describe) -> None:
    """Where a `call_primitive` takes indices from an earlier call, its body starts with notes on them.

    ``describe`` gets the earlier jaxpr and, by operand, the numbers of its outputs.
    """

    def bind(original: Callable[..., Any], trace: Any, args: Any, avals: Any, params: Any) -> Any:
        sources: dict[ClosedJaxpr, dict[int, int]] = collections.defaultdict(dict)
        for number, arg in enumerate(args):
            eqn: Any = arg.parent if isinstance(arg, pe.DynamicJaxprTracer) else None
            if eqn and eqn.primitive is call and holds_indices(arg.aval):
                sources[eqn.params["call_jaxpr"]][number] = eqn.outvars.index(arg.val)
        notes = dict(item for source in sources.items() for item in describe(*source))
        return original(trace, args, avals, _with_notes(params, note, notes) if notes else params)

    # From JAX 0.12, a primitive of its own stands for a call that waits to be transposed.
    for primitive in (call, ad.vjp_node(call)) if JAX_VERSION >= (0, 12) else (call,):
        primitive.def_bind_with_trace(functools.partial(bind, primitive.bind_with_trace))


def holds_indices(aval: Any) -> bool:
    return isinstance(aval, core.ShapedArray) and getattr(aval.dtype, "kind", "") in ("b", "i", "u")


def _with_notes(params: dict[str, Any], note: Primitive, notes: Mapping[int, Any]) -> dict[str, Any]:
    if JAX_VERSION < (0, 11):
        (body,) = params["subfuns"]

        def noted(*args: Any) -> Any:
            return body.call_wrapped(
                *(note.bind(x, **notes[n]) if n in notes else x for n, x in enumerate(args))
            )

        return params | {"subfuns": (lu.wrap_init(noted, debug_info=body.debug_info),)}
    body = params["call_jaxpr"]
    old = body.jaxpr.invars
    new = [Var(var.aval) if number in notes else var for number, var in enumerate(old)]
    eqns = [core.new_jaxpr_eqn([new[n]], [old[n]], note, own, core.no_effects) for n, own in notes.items()]
    return params | {"call_jaxpr": edit(body, invars=new, eqns=[*eqns, *body.eqns])}


def bind_call(primitive: Primitive, jaxpr: ClosedJaxpr, *args: Any) -> list[Any]:
    """Binds a `call_primitive`."""
    return primitive.bind(*args, call_jaxpr=jaxpr)


def pass_live_consts(closed: ClosedJaxpr) -> tuple[ClosedJaxpr, list[Any]]:
    """A new jaxpr that takes the tracers and refs among its constants as leading inputs, and those."""
    live = {var: x for var, x in consts_of(closed).items() if isinstance(x, core.Tracer | core.Ref)}
    return consts_as_inputs(closed, live), list(live.values())


def _let_sparsify_in(primitive: Primitive) -> None:
    """``sparsify`` has a table of primitives, in a module that is too slow to import for everyone."""
    sparse: Any = sys.modules.get("jax.experimental.sparse.transform")

    def rule(environment: Any, *values: Any, call_jaxpr: ClosedJaxpr, **_: Any) -> Any:
        return sparse.eval_sparse(call_jaxpr.jaxpr, call_jaxpr.consts, values, environment)

    if sparse:
        sparse.sparse_rules_bcoo[primitive] = sparse.sparse_rules_bcsr[primitive] = rule


def as_single_call(primitive: Primitive, jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """A jaxpr of the same type whose one equation calls ``jaxpr``. Nothing is traced again."""
    _let_sparsify_in(primitive)
    inner = jaxpr.jaxpr
    body, passed = pass_live_consts(jaxpr)
    consts = {Var(var.aval): value for var, value in zip(body.jaxpr.invars, passed, strict=False)}
    invars = [Var(var.aval) for var in inner.invars]
    outvars = [Var(atom.aval) for atom in inner.outvars]
    call = core.new_jaxpr_eqn(
        [*consts, *invars], outvars, primitive, {"call_jaxpr": body}, core.positional_effects(body)
    )
    # ``jit`` takes the layout of a result from the last equation, so that must stay in sight.
    eqns, results = [call], list(outvars)
    for eqn in (eqn for eqn in inner.eqns if eqn.params.get("layout") is not None):
        for number in (n for n, atom in enumerate(inner.outvars) if atom is eqn.outvars[0]):
            results[number] = Var(outvars[number].aval)
            eqns.append(eqn.replace(invars=[outvars[number]], outvars=[results[number]]))
    return build_jaxpr(jaxpr, consts, invars, eqns, results)


def define_call(primitive: Primitive, run: Callable[[ClosedJaxpr, Sequence[Any]], list[Any]]) -> None:
    """Makes ``run`` the eager implementation of a `call_primitive`."""

    def of_function(fun: Any, *args: Any, **_: Any) -> list[Any]:
        return run(trace_to_jaxpr(fun.call_wrapped, list(map(jax.typeof, args))), args)

    def of_jaxpr(*args: Any, call_jaxpr: ClosedJaxpr, **_: Any) -> list[Any]:
        return run(call_jaxpr, args)

    primitive.def_impl(of_function if JAX_VERSION < (0, 11) else of_jaxpr)
