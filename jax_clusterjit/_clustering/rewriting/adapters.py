"""Calls from rewritten code to code that knows nothing of stand-ins."""

import functools
import itertools
import types
import typing
from typing import Any

import jax

from jax_clusterjit._clustering.deferral.escapes import resolve_arguments
from jax_clusterjit._clustering.deferral.lazy import Lazy, force
from jax_clusterjit._clustering.deferral.session import thread
from jax_clusterjit._clustering.memo.purity import is_users_function
from jax_clusterjit._compat import ArrayImpl, KeyArray, Tracer

REWRITTEN = "\0rewritten"  # The last constant of rewritten code.


def outside(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls code that may do anything with an array, even delete it."""
    if (session := thread.session) is not None:
        session.leave(function, args, kwargs)
        if not session.has_stand_ins():
            return function(*args, **kwargs)
    args, kwargs = resolve_arguments(args, kwargs, "a call")
    return function(*args, **kwargs)


def on_host(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls code that only reads the arrays that it is given."""
    args, kwargs = resolve_arguments(args, kwargs, "a call of NumPy or SciPy")
    return function(*args, **kwargs)


def guarded(iterable: Any) -> Any:
    """``iterable``, with each step taken `outside` if it runs code of the user's that is not rewritten."""
    kind = type(iterable)
    if kind is types.GeneratorType:
        code = iterable.gi_code
        is_unseen = code.co_name != "<genexpr>" and REWRITTEN not in code.co_consts[-1:]
    else:
        is_unseen = _is_users_iterable(kind)
    return map(functools.partial(outside, next), itertools.repeat(iter(iterable))) if is_unseen else iterable


@functools.lru_cache(maxsize=1024)
def _is_users_iterable(kind: type) -> bool:
    return any(is_users_function(getattr(kind, name, None)) for name in ("__iter__", "__next__"))


def _type(*args: Any, **kwargs: Any) -> Any:
    if len(args) != 1 or not isinstance(args[0], Lazy):
        return type(*args, **kwargs)
    if args[0]._source is None or (thread.session and thread.session.context.is_transformed):
        return type(force(args[0], "a check of its type"))
    return KeyArray if jax.dtypes.issubdtype(args[0].dtype, jax.dtypes.prng_key) else ArrayImpl


def _isinstance(value: Any, kinds: Any, /) -> bool:
    if (verdict := isinstance(value, kinds)) or not issubclass(type(value), Lazy):
        return verdict
    if parts := kinds if type(kinds) is tuple else typing.get_args(kinds):
        return any(_isinstance(value, part) for part in parts)
    is_exact = isinstance(kinds, type) and issubclass(kinds, (ArrayImpl, KeyArray, Tracer))
    return is_exact and issubclass(_type(value), kinds)


def _combining(builtin: Any, /, *args: Any, **kwargs: Any) -> Any:
    return builtin(*map(guarded, args), **kwargs)


def _consuming(builtin: Any, /, *args: Any, **kwargs: Any) -> Any:
    return builtin(guarded(args[0]), *args[1:], **kwargs) if args else builtin(**kwargs)


_ADAPTERS = {
    _combining: (zip, itertools.chain),
    _consuming: (enumerate, itertools.islice, list, next, sum, tuple),
    on_host: (bytearray, bytes, memoryview),
    outside: (id,),
}
BUILTINS = {id(type): _type, id(isinstance): _isinstance} | {
    id(builtin): functools.partial(adapter, builtin)
    for adapter in _ADAPTERS
    for builtin in _ADAPTERS[adapter]
}
"""By the id of one of Python's functions, what to call in its place."""
