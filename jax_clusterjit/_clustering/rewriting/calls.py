"""Decides what rewritten code calls in place of each function: see `callee`."""

import abc
import collections
import functools
import operator
import types
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_clusterjit import _scope
from jax_clusterjit._clustering import operators, source
from jax_clusterjit._clustering.deferral.lazy import Lazy
from jax_clusterjit._clustering.deferral.session import recording, thread
from jax_clusterjit._clustering.memo import library, purity
from jax_clusterjit._clustering.memo.lookup import record_call, record_users
from jax_clusterjit._clustering.memo.purity import (
    MAX_FAILURES,
    Code,
    Record,
    code_of,
    is_users_function,
    per_code,
)
from jax_clusterjit._clustering.memo.tracing import Trust
from jax_clusterjit._clustering.rewriting import adapters, bytecode, callbacks, transformer
from jax_clusterjit._clustering.rewriting.adapters import on_host, outside
from jax_clusterjit._compat import PjitFunction

# They look at their caller's frame, or only pass their arguments along.
_CALLED_AS_THEY_ARE = frozenset(
    {"collections", "dataclasses", "inspect", "logging", "pdb", "traceback", "typing", "warnings"}
)
# They neither delete an array nor hand it to JAX.
_HOST_LIBRARIES = frozenset({"numpy", "random", "scipy", "statistics"})

# They run line by line as the user's code does: NNX's layers hold variables that cannot be copied, and
# a TrainState counts its steps in Python.
_REWRITTEN = ("flax.nnx.nn", "flax.nnx.helpers", "flax.training.train_state")
_SOLVERS = ("scipy.optimize", "scipy.integrate")
# Their built-in functions need no real array, or look at their caller's frame.
_BUILTIN_MODULES = frozenset({"builtins", "math", "sys", "_heapq", "_operator", "_warnings"})
_RANDOM_GENERATORS = (np.random.Generator, np.random.RandomState)
_CONTAINERS = frozenset({list, dict, set, str, collections.deque, collections.defaultdict})

_IN_SCOPE = _scope.scope("any")(print).__code__


_records = weakref.WeakKeyDictionary[Any, Record]()


def _mapping(builtin: Any, /, *args: Any, **kwargs: Any) -> Any:
    return builtin(*map(callee, args[:1]), *map(adapters.guarded, args[1:]), **kwargs)


def _construct(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    instance = object.__new__(kind)
    callee(kind.__init__)(instance, *args, **kwargs)
    return instance


_replacements: dict[int, Any] = {
    **operators.RECORDERS,
    **{
        id(function): function
        for function in (
            *library.TRANSFORMATIONS,
            *(jax.jit, jax.tree.flatten, jax.tree.unflatten, jax.tree.leaves, jax.tree.structure),
            *(_scope.scope, functools.wraps, Lazy.item, len, range, int, float, bool, print),
        )
    },
    **adapters.BUILTINS,
    **{id(builtin): functools.partial(_mapping, builtin) for builtin in (map, functools.reduce)},
}


def callee(function: Any) -> Any:
    """What to call in place of ``function``, with the same arguments.

    A library's pure function is recorded. One of the user's is recorded whole if it is pure and can be
    traced, and is run in its rewritten form otherwise. Any other is given real arrays.
    """
    replacement = _replacements.get(id(function))
    if replacement is not None:
        return replacement
    kind = type(function)
    if kind is types.FunctionType:
        return _python_function(function)
    if kind is types.BuiltinFunctionType:
        takes_stand_ins = type(function.__self__) in _CONTAINERS or function.__module__ in _BUILTIN_MODULES
        return function if takes_stand_ins else functools.partial(on_host, function)
    if kind is type or kind is abc.ABCMeta:
        is_users = is_users_function(function.__init__) and function.__new__ is object.__new__
        return functools.partial(_construct, function) if is_users else function
    if kind is np.ufunc or (kind is types.MethodType and type(function.__self__) in _RANDOM_GENERATORS):
        return functools.partial(on_host, function)
    if kind is types.MethodType:
        return types.MethodType(callee(function.__func__), function.__self__)
    if kind is functools.partial:
        return functools.partial(callee(function.func), *function.args, **function.keywords)
    if isinstance(function, type) and kind is not type(jnp.float32):
        return function
    if library.is_pure(function) and kind.__module__.startswith("jax"):
        return _library_function(function)
    if kind is PjitFunction:
        return functools.partial(_jitted, function)
    if kind in (jax.custom_jvp, jax.custom_vjp):
        return functools.partial(_whole_or_outside, function)
    call = next((vars(base)["__call__"] for base in kind.__mro__ if "__call__" in vars(base)), None)
    if type(call) is types.FunctionType:
        return types.MethodType(callee(call), function)
    if call is None:
        return function
    return functools.partial(on_host if _package(kind.__module__) in _HOST_LIBRARIES else outside, function)


def _package(module: str) -> str:
    return module.partition(".")[0]


def _library_function(function: Any) -> Callable[..., Any]:
    if type(function) in (PjitFunction, jnp.ufunc) and function not in (jnp.power, jnp.pow):
        trust = Trust.JITTED
    else:
        trust = Trust.LIBRARY if library.returns_arrays(function) else Trust.UNKNOWN
    return _replacements.setdefault(id(function), operators.recorder(function, trust))


def _python_function(function: types.FunctionType) -> Any:
    session = thread.session
    if session is None:
        return function
    code = code_of(function)
    if code.is_users:
        if code.may_be_pure and code.failures < MAX_FAILURES and session.layers.pure_functions:
            return functools.partial(_whole_or_rewritten, function, code)
        return rewritten(function, code)
    package = _package(code.module)
    if package == "scipy" and (function.__module__ or "").startswith(_SOLVERS):
        return functools.partial(callbacks.solve, callee, function)
    if package in _HOST_LIBRARIES:
        return functools.partial(on_host, function)
    if package in _CALLED_AS_THEY_ARE or code.is_generated:
        return function
    if function.__code__ is _IN_SCOPE or code.module.startswith(_REWRITTEN):
        return rewritten(function, code)
    if library.is_pure(function):
        return _library_function(function)
    return functools.partial(_whole_or_outside if code.may_be_pure else outside, function)


def _whole_or_outside(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    session = recording()
    if session is not None and session.layers.pure_functions:
        result = record_call(session, operator.call, (function, *args), kwargs, Trust.UNKNOWN)
        if result is not NotImplemented:
            return result
    return outside(callbacks.inside(callee, function) if session else function, *args, **kwargs)


def _jitted(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = record_users(_records.setdefault(function, Record()), (function, *args), kwargs)
    return outside(function, *args, **kwargs) if result is NotImplemented else result


def _whole_or_rewritten(function: types.FunctionType, code: Code, /, *args: Any, **kwargs: Any) -> Any:
    result = record_users(code, (function, *args), kwargs)
    return rewritten(function, code)(*args, **kwargs) if result is NotImplemented else result


@per_code
def _rewritten_code(function: types.FunctionType) -> tuple[types.CodeType, bool]:
    """The code to run, and whether its operators were left as they are."""
    code = transformer.rewrite(function, callee)
    return (code, False) if code else (bytecode.rewrite(function.__code__, callee), True)


@per_code
def _sees_through_stand_ins(function: types.FunctionType) -> bool:
    code = function.__code__
    return purity.compares_identities(code) or bool(code.co_flags & purity.SUSPENDS)


def rewritten(function: types.FunctionType, code: Code) -> Callable[..., Any]:
    """``function`` with rewritten code. It shares its globals, cells and defaults with the original."""
    session: Any = thread.session
    session.functions[code] = function
    if session.layers.calls:
        new_code, has_plain_operators = _rewritten_code(function)
        clone = source.clone(function, new_code, function.__closure__)
    else:
        clone, has_plain_operators = function, True
    if has_plain_operators and not _sees_through_stand_ins(function):
        return functools.partial(_with_stand_ins, clone)
    return clone


def _with_stand_ins(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    lent = [operators.stand_in(arg) for arg in args]
    if (session := thread.session) is not None:
        session.watch([weakref.ref(new) for new, old in zip(lent, args, strict=True) if new is not old])
    return function(*lent, **kwargs)
