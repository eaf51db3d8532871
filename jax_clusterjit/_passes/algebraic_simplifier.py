"""Identities that hold for every value: for NaN, infinity and signed zero too."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jax_clusterjit._compat import Atom
from jax_clusterjit._ir import Context, Replacement, Rule, rewrite
from jax_clusterjit._ir.bodies import bodies
from jax_clusterjit._ir.context import is_plain_array
from jax_clusterjit._numpy.arrays import LARGE, Type
from jax_clusterjit._numpy.indexing import wrap_index_p
from jax_clusterjit._numpy.structural import IDENTITIES
from jax_clusterjit._passes.fragments import reissue

_LAWS: dict[str, list[Rule]] = {}


def simplify_algebra(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    def first_law(eqn: JaxprEqn, context: Context) -> Replacement | None:
        return next(filter(None, (law(eqn, context) for law in _LAWS.get(eqn.primitive.name, ()))), None)

    return rewrite(jaxpr, first_law)


def _law(*primitives: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for name in primitives:
            _LAWS.setdefault(name, []).append(rule)
        return rule

    return register


def _is(eqn: JaxprEqn, context: Context, *atoms: Atom) -> Replacement | None:
    """``atoms`` in place of the results of ``eqn``, if they have the same types."""
    pairs: Any = zip(atoms, eqn.outvars, strict=True)
    same = all(old.aval.strip_weak_type() == new.aval.strip_weak_type() for new, old in pairs)
    return Replacement.by(*atoms) if same else None


def _uniform(atom: Atom, context: Context) -> Any:
    """The one value of all the elements of ``atom``, if that is known."""
    while (source := context.producer(atom)) and source.primitive.name == "broadcast_in_dim":
        atom = source.invars[0]
    aval: Any = atom.aval
    value = context.constant(atom) if is_plain_array(aval) and aval.size <= 1024 else None
    if value is None or not value.size or value.tobytes() != value.flat[0].tobytes() * value.size:
        return None
    return value.flat[0]


@_law(*IDENTITIES)
def annotation(eqn: JaxprEqn, context: Context) -> Replacement | None:
    """What speaks only to the compiler or to a transformation is its operand."""
    return _is(eqn, context, *eqn.invars)


@_law("convert_element_type", "broadcast_in_dim", "reshape", "squeeze", "slice", "dynamic_slice", "tile")
def unchanged(eqn: JaxprEqn, context: Context) -> Replacement | None:
    """A cast, reshape or slice to the same type is its operand, unless it also transposes."""
    order = eqn.params.get("dimensions") or eqn.params.get("broadcast_dimensions") or ()
    return _is(eqn, context, eqn.invars[0]) if list(order) == sorted(order) else None


@_law("add", "sub", "mul", "div")
def neutral_element(eqn: JaxprEqn, context: Context) -> Replacement | None:
    """``x * 1``, ``x / 1``, ``x - 0.0`` and ``x + -0.0`` are ``x``. ``x + 0.0`` is not, at ``-0.0``."""
    name, (x, y) = eqn.primitive.name, eqn.invars
    for kept, other in [(x, y), (y, x)] if name in ("add", "mul") else [(x, y)]:
        value = _uniform(other, context)
        if value is None or np.iscomplexobj(value):  # A complex product mixes an infinity into both parts.
            continue
        is_zero = value == 0 and (
            isinstance(value, np.integer) or np.signbit(float(value)) == (name == "add")
        )
        if is_zero if name in ("add", "sub") else value == 1:
            return _is(eqn, context, kept)
    return None


@_law("neg", "not", "conj", "rev", "transpose")
def inverse(eqn: JaxprEqn, context: Context) -> Replacement | None:
    """An operation that undoes the one before it gives that one's operand."""
    first = context.producer(eqn.invars[0])
    if not first or first.primitive is not eqn.primitive:
        return None
    if "permutation" not in eqn.params:
        return _is(eqn, context, first.invars[0]) if first.params == eqn.params else None
    order = tuple(first.params["permutation"][axis] for axis in eqn.params["permutation"])
    is_identity = list(order) == sorted(order)
    return (
        _is(eqn, context, first.invars[0])
        if is_identity
        else reissue(context, eqn, first.invars, permutation=order)
    )


@_law("reshape")
def reshape_of_reshape(eqn: JaxprEqn, context: Context) -> Replacement | None:
    """Of two reshapes in a row, only the last matters."""
    first = context.producer(eqn.invars[0])
    if (
        first
        and first.primitive is eqn.primitive
        and first.params["dimensions"] is eqn.params["dimensions"] is None
    ):
        return _is(eqn, context, first.invars[0]) or reissue(context, eqn, first.invars)
    return None


@_law("add", "sub", "mul", "div", "max", "min", "and", "or", "eq", "ne", "lt", "le", "gt", "ge")
def implicit_broadcast(eqn: JaxprEqn, context: Context) -> Replacement | None:
    """Beside an operand of full size, a broadcast scalar is the scalar."""
    avals: list[Any] = [atom.aval for atom in eqn.invars]
    for number, atom in enumerate(eqn.invars):
        source: Any = context.producer(atom)
        is_spread = source and source.primitive.name == "broadcast_in_dim" and not source.invars[0].aval.shape
        if is_spread and avals[0].shape == avals[1].shape:
            return reissue(context, eqn, [*eqn.invars[:number], source.invars[0], *eqn.invars[number + 1 :]])
    return None


@_law("select_n", "cond")
def known_choice(eqn: JaxprEqn, context: Context) -> Replacement | None:
    """A choice by a constant is the case that it picks."""
    which, *rest = eqn.invars
    if (number := _uniform(which, context)) is None:
        return None
    cases: Any = bodies(eqn) or rest
    case = cases[min(max(int(number), 0), len(cases) - 1)]
    return Replacement(case.jaxpr, rest) if eqn.primitive.name == "cond" else _is(eqn, context, case)


def _beside_constant(atom: Atom, context: Context, primitive: str) -> tuple[Atom, Any] | None:
    """``x`` and the number ``c``, if ``atom`` is ``primitive(x, c)``."""
    eqn = context.producer(atom)
    value = _uniform(eqn.invars[1], context) if eqn and eqn.primitive.name == primitive else None
    return None if eqn is None or value is None else (eqn.invars[0], value)


@_law("select_n")
def wrapped_index(eqn: JaxprEqn, context: Context) -> Replacement | None:
    """``where(i < 0, i + n, i)`` is one operation, which need only look at ``i`` if none is negative."""
    if len(eqn.invars) != 3 or Type.of(eqn.outvars[0].aval).dtype.kind != "i":
        return None
    is_negative, index, wrapped = eqn.invars
    test, sum_ = _beside_constant(is_negative, context, "lt"), _beside_constant(wrapped, context, "add")
    if not test or not sum_ or test[0] is not index or sum_[0] is not index or test[1] != 0:
        return None
    return reissue(context, eqn.replace(primitive=wrap_index_p), [index], size=int(sum_[1]))


@_law("min")
def clamp(eqn: JaxprEqn, context: Context) -> Replacement | None:
    """``min(high, max(low, x))``, which is how JAX clips, is one pass over a large ``x``."""
    high, inner = eqn.invars[0], context.producer(eqn.invars[1])
    if not inner or inner.primitive.name != "max" or not context.is_used_once(eqn.invars[1]):
        return None
    low, x = inner.invars
    if Type.of(low.aval).shape or Type.of(high.aval).shape or Type.of(x.aval).size < LARGE:
        return None
    return reissue(context, eqn.replace(primitive=lax.clamp_p), [low, x, high])
