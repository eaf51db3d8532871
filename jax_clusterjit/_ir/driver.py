"""The one rewrite driver: it offers each equation, at any depth, to a rule."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
from jax.extend.core import ClosedJaxpr, DropVar, JaxprEqn, Var

from jax_clusterjit import _compat
from jax_clusterjit._compat import Atom
from jax_clusterjit._ir.bodies import Body, substitute, with_bodies
from jax_clusterjit._ir.context import Context


class Replacement(NamedTuple):
    """Another way to compute the outputs of an equation.

    ``compute`` is a JAX function of ``operands``, which may be any values defined earlier in the
    same jaxpr. It may also be a jaxpr, whose equations then keep their own source lines. Replacements
    that share one function are traced once. After the outputs, it computes any ``later`` variables.
    """

    compute: Callable[..., Any] | ClosedJaxpr
    operands: Sequence[Atom]
    later: Sequence[Var] = ()

    @classmethod
    def by(cls, *atoms: Atom) -> "Replacement":
        """The outputs are these existing values."""
        return cls(_identity, atoms)


def _identity(*values: Any) -> Any:
    return values


Rule = Callable[[JaxprEqn, Context], Replacement | None]


def rewrite(
    jaxpr: ClosedJaxpr,
    rule: Rule,
    *,
    enter: Callable[[JaxprEqn, Body], bool] = lambda eqn, body: True,
    applies: Callable[[Context], bool] = lambda context: True,
    finish: Callable[[ClosedJaxpr], ClosedJaxpr] = lambda jaxpr: jaxpr,
    contexts: dict[Hashable, Context] | None = None,
) -> ClosedJaxpr:
    """Applies ``rule`` once to each equation, to those in a body before the one that holds it.

    Only bodies that ``enter`` accepts are visited, and ``finish`` is applied to each jaxpr that
    was. If nothing changes, the result is ``jaxpr`` itself.

    Two options only save time. ``applies`` may say that the rule would change no equation of a jaxpr.
    Passes that share ``contexts`` analyse a jaxpr only once, for as long as it stays as it is.
    """
    known = {} if contexts is None else contexts

    def visit(body: Body, parent: Context | None, caller: JaxprEqn | None) -> ClosedJaxpr:
        key = body.jaxpr, parent, caller
        context = known.pop(key, None) or Context(body.jaxpr, parent, caller, body.invariants)
        changes: dict[JaxprEqn, tuple[JaxprEqn, Replacement | None]] = {}
        for original in body.jaxpr.eqns if applies(context) else context.bodies:
            eqn = visit_bodies(original, context) if original in context.bodies else original
            if (replacement := rule(eqn, context)) or eqn is not original:
                changes[original] = eqn, replacement
        result = finish(_Builder(body.jaxpr).build(changes) if changes else body.jaxpr)
        if result is body.jaxpr:
            known[key] = context
        return result

    def visit_bodies(eqn: JaxprEqn, context: Context) -> JaxprEqn:
        old, is_mapped = context.bodies[eqn], eqn.primitive.name == "shard_map"
        with _compat.inside_shard_map(eqn) if is_mapped else contextlib.nullcontext():
            new = [visit(body, context, eqn) if enter(eqn, body) else body.jaxpr for body in old]
        unchanged = all(jaxpr is body.jaxpr for jaxpr, body in zip(new, old, strict=True))
        return eqn if unchanged else with_bodies(eqn, new)

    return visit(Body("", jaxpr, ()), None, None)


class _Builder:
    """Collects the equations of a rewritten jaxpr. Equations that no rule touches are not traced again."""

    def __init__(self, original: ClosedJaxpr) -> None:
        self._original = original
        self._consts = _compat.consts_of(original)
        self._eqns: list[JaxprEqn] = []
        self._replaced: dict[Var, Atom] = {}
        self._trace = functools.lru_cache(_trace)

    def build(self, changes: Mapping[JaxprEqn, tuple[JaxprEqn, Replacement | None]]) -> ClosedJaxpr:
        for original in self._original.eqns:
            eqn, replacement = changes.get(original, (original, None))
            self._splice(eqn, replacement) if replacement else self._keep(eqn)
        outvars = substitute(self._original.jaxpr.outvars, self._replaced)
        return _compat.edit(self._original, consts=self._consts, eqns=self._eqns, outvars=outvars)

    def _keep(self, eqn: JaxprEqn) -> None:
        if self._replaced and (invars := substitute(eqn.invars, self._replaced)) != eqn.invars:
            eqn = _compat.rebind(eqn, invars)
        self._eqns.append(eqn)

    def _splice(self, eqn: JaxprEqn, replacement: Replacement) -> None:
        compute, operands = replacement.compute, substitute(replacement.operands, self._replaced)
        outputs = [*eqn.outvars, *replacement.later]
        if compute is _identity:
            results = operands
        elif isinstance(compute, ClosedJaxpr):
            results = self._copy(compute, operands, eqn, is_new=False)
        else:
            given, wanted = (tuple(a.aval for a in atoms) for atoms in (replacement.operands, outputs))
            returns_many = eqn.primitive.multiple_results or bool(replacement.later)
            body = self._trace(compute, given, wanted, returns_many, eqn.ctx)
            results = self._copy(body, operands, eqn, is_new=True)
        self._replaced.update(zip(outputs, results, strict=True))

    def _copy(self, body: ClosedJaxpr, operands: list[Atom], place: JaxprEqn, is_new: bool) -> list[Atom]:
        """Appends ``body`` where ``place`` was. New code takes its source line, and hides in no ``jit``."""
        renamed = dict(zip(body.jaxpr.invars, operands, strict=True))
        for var, value in zip(body.jaxpr.constvars, body.consts, strict=True):
            renamed[var] = const = Var(var.aval)
            self._consts[const] = value
        for eqn in body.eqns:
            invars = substitute(eqn.invars, renamed)
            if is_new and eqn.primitive.name == "jit" and _compat.is_plain_jit(eqn):
                results = self._copy(eqn.params["jaxpr"], invars, place, is_new)
            else:
                results = [DropVar(v.aval) if isinstance(v, DropVar) else Var(v.aval) for v in eqn.outvars]
                source_info = place.source_info if is_new else _compat.called_from(place, eqn)
                self._eqns.append(_compat.rebind(eqn, invars, outvars=results, source_info=source_info))
            renamed.update(zip(eqn.outvars, results, strict=True))
        return substitute(body.jaxpr.outvars, renamed)


def _trace(
    compute: Callable[..., Any], given: Sequence[Any], wanted: Sequence[Any], returns_many: bool, ctx: Any
) -> ClosedJaxpr:
    """Traces a replacement under the settings ``ctx`` of an equation, and gives its results their types."""

    def flat(*operands: Any) -> list[Any]:
        results = compute(*operands)
        return list(results) if returns_many else [results]

    def typed(*operands: Any) -> list[Any]:
        run: Any = flat
        if any(map(is_explicitly_sharded, (*given, *wanted))):
            run = jax.sharding.auto_axes(flat, out_sharding=[aval.sharding for aval in wanted])
        return [_compat.match_type(value, aval) for value, aval in zip(run(*operands), wanted, strict=True)]

    with ctx.manager, _compat.neutral_tracing([*given, *wanted]):
        return _compat.trace_to_jaxpr(typed, given)


def is_explicitly_sharded(aval: Any) -> bool:
    """Whether the type of an array says that it is split over devices."""
    return isinstance(aval, jax.core.ShapedArray) and any(axes is not None for axes in aval.sharding.spec)
