"""Runs the scatter passes on a program at the moment that it is lowered.

Only then is the program final, with any outer ``grad`` or ``vmap`` applied, and only then are its
platform and devices known. Until then it travels, untouched, inside a call primitive.
"""

import functools
from collections.abc import Sequence
from typing import Any, get_args

from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive

from jax_clusterjit import _compat
from jax_clusterjit._ir import Context, Replacement, contains, rewrite, verifier
from jax_clusterjit._ir.bodies import Body, bodies, register_call
from jax_clusterjit._ir.inspection import primitives, runs
from jax_clusterjit._options import ScatterMode
from jax_clusterjit._passes import residuals, scatter
from jax_clusterjit._passes.dead_code import eliminate_dead_code
from jax_clusterjit._passes.inliner import inline_call, inline_definition
from jax_clusterjit._passes.target import Target

# A callee without updates is inlined only to show the rules its neighbours' operands and readers.
_SMALL_CALLEE = 32

# The derivative of a read is an update.
_SOURCES_OF_UPDATES = scatter.SUBJECTS | {"gather", "dynamic_slice"}


def optimize(
    jaxpr: ClosedJaxpr, mode: ScatterMode, target: Target, log: scatter.Log | None = None
) -> ClosedJaxpr:
    """``jaxpr`` with its updates rewritten, or ``jaxpr`` itself if no rule applies."""
    others = _foreign_names(jaxpr, target.platforms) if mode == "auto" else frozenset()
    if mode == "all" and contains(jaxpr, scatter.POOLING):
        others = scatter.POOLING
    if mode == "off" or not (others or scatter.has_subject(jaxpr, target)):
        return jaxpr
    subjects = scatter.subjects(target) | others
    recomputes = mode == "auto" and target.is_cpu  # No other platform was timed with it.

    def enter(eqn: JaxprEqn, body: Body, seeks: frozenset[str] = frozenset()) -> bool:
        # A nested function with a mode of its own keeps it, unless no scatter may remain.
        if mode != "all" and _MODES.get(eqn.primitive, mode) != mode:
            return False
        return len(body.jaxpr.eqns) <= _SMALL_CALLEE or runs(eqn, subjects | seeks)

    def inline(eqn: JaxprEqn, context: Context) -> Replacement | None:
        if eqn.primitive is residuals.note_p and not recomputes:
            return Replacement.by(*eqn.invars)
        if wants_report and eqn.primitive in _MODES and not enter(eqn, body := bodies(eqn)[0]):
            optimize(body.jaxpr, _MODES[eqn.primitive], Target(target.platforms, target.partitioned), log)
        if mode == "auto" and (definition := _compat.foreign_definition(eqn.primitive, target.platforms)):
            return inline_definition(eqn, definition, inline)
        replacement = inline_call(eqn, context)
        return replacement if replacement and enter(eqn, bodies(eqn)[0]) else None

    # Most passes leave most jaxprs as they were.
    prune, contexts = functools.cache(eliminate_dead_code), {}

    def run(program: ClosedJaxpr, step: scatter.Pass) -> ClosedJaxpr:
        enters, finish = functools.partial(enter, seeks=step.seeks), step.finish or prune
        result = rewrite(
            program, step.rule, enter=enters, applies=step.applies, finish=finish, contexts=contexts
        )
        if verifier.is_enabled():
            verifier.verify(program, result, step.name)
        return result

    wants_report, log = log is not None, log or scatter.Log()
    already_logged = len(log.rewrites)
    program = run(jaxpr, scatter.Pass("inline", inline, lambda body: prune(_compat.on_one_mesh(body))))
    if recomputes:
        program = run(program, scatter.Pass("recompute", residuals.recompute))
    for step in scatter.passes(program, mode, target, log):
        program = run(program, step)
    return program if len(log.rewrites) > already_logged else jaxpr


def defer(jaxpr: ClosedJaxpr, mode: ScatterMode) -> ClosedJaxpr:
    """A jaxpr that acts as ``jaxpr`` does, and goes through `optimize` when it is lowered."""
    sources = _SOURCES_OF_UPDATES | _foreign_names(jaxpr, platforms=())
    return _as_call(jaxpr, mode) if mode == "all" or contains(jaxpr, sources) else jaxpr


def _foreign_names(jaxpr: ClosedJaxpr, platforms: Sequence[str]) -> frozenset[str]:
    """A library's primitives may hide updates, as those of Equinox's loops and of sparse matrices do."""
    return frozenset(
        one.name for one in primitives(jaxpr.jaxpr) if _compat.foreign_definition(one, platforms)
    )


def call_deferred(closed: ClosedJaxpr, mode: ScatterMode) -> list[Any]:
    """Calls a jaxpr without arguments, whose constants may be tracers, as `defer` would have it."""
    body, operands = _compat.pass_live_consts(closed)
    return _compat.bind_call(_PRIMITIVES[mode], body, *operands)


@_compat.weakref_lru_cache  # The result does not refer to ``jaxpr``, so the entry dies with it.
def _as_call(jaxpr: ClosedJaxpr, mode: ScatterMode) -> ClosedJaxpr:
    return _compat.as_single_call(_PRIMITIVES[mode], jaxpr)


def _lower(mode: ScatterMode, ctx: Any, *args: Any, call_jaxpr: ClosedJaxpr, **_: Any) -> Sequence[Any]:
    jaxpr, args = _absorb_constants(call_jaxpr, args)
    read_only = frozenset(number for number, arg in enumerate(args) if _compat.is_read_only(arg))
    nested = not _compat.is_lowering_main()
    platforms, partitioned = _compat.lowering_platforms(ctx), _compat.is_partitioned(ctx)
    target = Target(platforms, partitioned, read_only, nested, _compat.is_exporting(ctx))
    if partitioned and any((shardings := dict(enumerate(map(_compat.declared_sharding, args)))).values()):
        target = target._replace(shardings=shardings, boundary=_compat.boundary_shardings())
    # The lowering rules of other primitives, such as ``lu``, make scatters of their own.
    module = _compat.overriding_lowering(ctx, scatter.SCATTERS, _lower_expanded) if mode == "all" else None
    return _compat.lower_in_place(ctx, optimize(jaxpr, mode, target), *args, module=module)


def _lower_expanded(primitive: Primitive, ctx: Any, *args: Any, **params: Any) -> Sequence[Any]:
    jaxpr = _compat.trace_to_jaxpr(lambda *operands: [primitive.bind(*operands, **params)], ctx.avals_in)
    return _compat.lower_in_place(ctx, optimize(jaxpr, "all", Target(())), *args)


def _absorb_constants(closed: ClosedJaxpr, args: Sequence[Any]) -> tuple[ClosedJaxpr, tuple[Any, ...]]:
    """A transformation, or an outer function, may hand in constant indices as operands."""
    operands = dict(zip(closed.jaxpr.invars, args, strict=True))
    known = {
        var: value for var, arg in operands.items() if (value := _compat.index_constant(arg)) is not None
    }
    inputs = [var for var in operands if var not in known]
    if known:
        closed = _compat.edit(closed, consts=_compat.consts_of(closed) | known, invars=inputs)
    return closed, tuple(operands[var] for var in inputs)


_PRIMITIVES = {
    mode: _compat.call_primitive(f"clusterjit_{mode}", functools.partial(_lower, mode))
    for mode in get_args(ScatterMode)
}
_MODES = {primitive: mode for mode, primitive in _PRIMITIVES.items()}
for _primitive in _MODES:
    register_call(_primitive)
_compat.annotate_residuals(_PRIMITIVES["auto"], residuals.note_p, residuals.notes)
