"""JAX's C++ dispatcher, with our own path behind it."""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from jax_clusterjit._compat.calls import Outcome
from jax_clusterjit._compat.private import (
    _jax,
    dispatch_registry,
    pjit,
    pxla,
    traceback_util,
    util,
)

_dispatch_cache = _jax.PjitFunctionCache(capacity=8192)


def dispatcher(jitted: Any, on_miss: Callable[..., Outcome], variant: Hashable) -> Any:
    """JAX's C++ dispatcher for ``jitted``, with ``on_miss`` in place of its Python path.

    Dispatchers of one function, with equal options and an equal ``variant``, share what they learn.
    """
    fun, info = jitted._fun, jitted._jit_info
    key = (variant, *info._replace(fun_signature=None))
    dispatch: Any = _jax.pjit(
        util.fun_name(fun),
        fun,
        traceback_util.api_boundary(on_miss),
        info.static_argnums,
        info.static_argnames,
        key,
        dispatch_registry,
        pxla.cc_shard_arg,
        _dispatch_cache,
    )
    dispatch._fun = fun  # ``jax_debug_nans`` runs it again, without compiling.
    return dispatch


def flat_dispatcher(name: str, on_miss: Callable[..., Outcome]) -> Any:
    """JAX's C++ dispatcher for a function of arrays, with a cache of its own."""
    cache = _jax.PjitFunctionCache(capacity=1)
    return _jax.pjit(name, on_miss, on_miss, [], [], name, dispatch_registry, pxla.cc_shard_arg, cache)


class DispatchHandle:
    """Reaches what C++ has learnt about a function, which outlives its dispatchers. Keeps nothing alive."""

    def __init__(self, fun: Any, variant: Hashable, *info: Any) -> None:
        self._fun, self._variant, self._info = weakref.ref(fun), variant, pjit.PjitInfo(*info)

    @staticmethod
    def of(jitted: Any, variant: Hashable) -> DispatchHandle:
        """A handle that lives at least as long as the function."""
        parts = (jitted._fun, variant, *jitted._jit_info._replace(fun_signature=None))
        handle = _shared_handle(*parts)
        return handle if handle._fun() is jitted._fun else DispatchHandle(*parts)

    def forget(self) -> None:
        """Drops the executables, and sends the next call of each kind through Python."""
        if (fun := self._fun()) is not None:
            jitted = types.SimpleNamespace(_fun=fun, _jit_info=self._info)
            dispatcher(jitted, fun, self._variant)._clear_cache()


_shared_handle = util.weakref_lru_cache(DispatchHandle, maxsize=None, trace_context_in_key=False)


def stand_in(jitted: Any) -> Any:
    """``jitted`` as `dispatcher` needs it, but sharing nothing with any other dispatcher."""
    return types.SimpleNamespace(_fun=functools.partial(jitted._fun), _jit_info=jitted._jit_info)
