"""Finds transfers in custom derivative rules, which no jaxpr shows until it is differentiated.

Running a rule to find out would cost every program time, and some rules exist only to raise. So this
reads which names a rule's code uses, and those of what it can call. It errs towards yes.
"""

import collections
import gc
import itertools
import types
from collections.abc import Iterable, Iterator
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from jax_clusterjit import _compat
from jax_clusterjit._host.callback import EFFECT
from jax_clusterjit._host.primitives import TRANSFERS
from jax_clusterjit._ir.bodies import bodies

# The nearest objects are searched first. Beyond these lie other libraries and the user's data.
_MAX_OBJECTS = 1000
# Those of JAX's types that can hold a user's function.
_HOLDERS = (jax.custom_jvp, jax.custom_vjp, jax.tree_util.Partial, _compat.WrappedFun, JaxprEqn)


def may_transfer(jaxpr: ClosedJaxpr) -> bool:
    """Whether ``jaxpr`` or its derivative may hold a transfer."""
    return EFFECT in jaxpr.effects or _has_rule_that_transfers(jaxpr.jaxpr)


def equation_may_transfer(eqn: JaxprEqn) -> bool:
    return (
        EFFECT in eqn.effects
        or any(may_transfer(body.jaxpr) for body in bodies(eqn))
        or _can_reach_transfer(rule for rule in eqn.params.values() if isinstance(rule, _compat.WrappedFun))
    )


@_compat.weakref_lru_cache(trace_context_in_key=False)
def _has_rule_that_transfers(jaxpr: Jaxpr) -> bool:
    return any(map(equation_may_transfer, jaxpr.eqns))


def _can_reach_transfer(roots: Iterable[Any]) -> bool:
    # Each object comes with the names that the code which led to it uses.
    pending = collections.deque((root, frozenset[str]()) for root in roots)
    seen: dict[tuple[int, frozenset[str]], Any] = {}
    while pending and len(seen) < _MAX_OBJECTS:
        value, names = pending.popleft()
        if (id(value), names) in seen:
            continue
        seen[id(value), names] = value
        if type(value) is types.FunctionType and not _compat.is_library(value):
            names = frozenset(_names_in(value.__code__))
        if TRANSFERS & names or (type(value) is types.FunctionType and value.__name__ in TRANSFERS):
            return True
        parts = filter(gc.is_tracked, itertools.islice(_parts(value, names), _MAX_OBJECTS))
        pending += ((part, names) for part in parts)
    return False


def _parts(value: Any, names: frozenset[str]) -> Iterable[Any]:
    """What code that uses these names can get from ``value``."""
    kind = type(value)
    if kind is types.FunctionType:
        scope = {} if _compat.is_library(value) else value.__globals__
        return *_compat.captured(value), value.__defaults__, value.__kwdefaults__, *_named([scope], names)
    if issubclass(kind, types.ModuleType):
        return _named([vars(value)], names)
    if issubclass(kind, type):
        return _named(map(vars, value.__mro__), names | {"__call__"})
    if _compat.is_library(kind) and not issubclass(kind, _HOLDERS):
        return [getattr(value, "__wrapped__", None)] if callable(value) else []
    return gc.get_referents(value)


def _named(scopes: Iterable[Any], names: frozenset[str]) -> list[Any]:
    return [scope[name] for scope in scopes for name in sorted(names) if name in scope]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
