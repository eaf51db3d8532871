"""`jit`: options in, callable out."""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, overload

import jax

from jax_clusterjit import _compat, _scope
from jax_clusterjit._cache import CacheKey
from jax_clusterjit._clustering import BestEffort
from jax_clusterjit._compiler import Compiler, compile_cluster
from jax_clusterjit._options import Options, ScatterMode

P = ParamSpec("P")
R = TypeVar("R")


class Jitted(Generic[P, R]):
    """A function made by `jit`. It has the name, docstring and signature of the original."""

    # Slots keep our state apart from the ``__dict__`` that wrappers copy from one to the next.
    __slots__ = ("__dict__", "__weakref__", "_best_effort", "_call", "_compiler", "_fun", "_options")

    def __init__(self, fun: Callable[P, R], options: Options) -> None:
        self._fun = fun
        self._options = options
        self._compiler = Compiler(fun, options)
        self._best_effort = None
        if not options.must_compile:
            self._best_effort = BestEffort(fun, options, functools.partial(compile_cluster, options))
        self._call = self._best_effort or self._compiler.dispatcher()
        _compat.wraps(fun)(self)

    if TYPE_CHECKING:

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...

    else:  # A call goes straight to C++, without a Python frame.
        __call__ = property(operator.attrgetter("_call"))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return Jitted, (self._fun, self._options)

    def __repr__(self) -> str:
        return f"<cj.jit of {self._fun!r}>"

    def trace(self, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """Traces the function for these arguments, which may be ``jax.ShapeDtypeStruct``s."""
        return self._compiler.stage(args, kwargs).as_traced()

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """Lowers the function, with its rewrites, for these arguments."""
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """The shapes and dtypes of the result for these arguments."""
        return self.trace(*args, **kwargs).out_info

    def clear_cache(self) -> None:
        """Forgets this function's traces and executables."""
        if self._best_effort:
            self._best_effort.clear()
        else:
            self._compiler.clear()

    def cache_key(self, /, *args: Any, **kwargs: Any) -> CacheKey:
        """The `CacheKey` under which the executable for these arguments is kept."""
        return self._compiler.cache_key(args, kwargs)


@overload
def jit(fun: Callable[P, R], /, **options: Any) -> Jitted[P, R]: ...
@overload
def jit(**options: Any) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(
    fun: Any = ...,
    /,
    *,
    must_compile: bool = True,
    scope: str | None = None,
    scatter: ScatterMode = "auto",
    guaranteed_const_argnums: int | Sequence[int] = (),
    guaranteed_const_argnames: str | Sequence[str] = (),
    dynamic_shapes: Sequence[Any] | None = None,
    session_id: int = 0,
    **jit_options: Any,
) -> Any:
    """Compiles ``fun`` as ``jax.jit`` does, with faster indexed updates.

    >>> @cj.jit
    ... def smooth(u):
    ...     return u.at[1:-1].set((u[2:] + u[:-2]) / 2)
    >>> smooth(jnp.array([0.0, 5.0, 2.0]))
    Array([0., 1., 2.], dtype=float32)

    Args:
        fun: The function. Without it, the result is a decorator.
        must_compile: If false, compile the stretches of ``fun`` that can be, and run the rest as it is.
        scope: Puts the whole function in a `scope` of this name.
        scatter: Which updates to rewrite: see `rewrite_scatters`.
        guaranteed_const_argnums: Arguments that rarely change. What depends only on them runs once.
        guaranteed_const_argnames: The same, by name.
        dynamic_shapes: For each positional argument, ``None`` or a shape such as ``"n, _"``.
            Nearby sizes of a named axis share an executable.
        session_id: Functions with different ids share nothing in the cache.
        **jit_options: Any option of ``jax.jit``. ``backend`` may also be ``"interpreter"``.
    """
    interpreted = jit_options.get("backend") == "interpreter"
    if interpreted:
        del jit_options["backend"]
    options = Options(
        must_compile=must_compile,
        scatter=scatter,
        interpreted=interpreted,
        guaranteed_const_argnums=guaranteed_const_argnums,
        guaranteed_const_argnames=guaranteed_const_argnames,
        dynamic_shapes=dynamic_shapes,
        session_id=session_id,
        jit=jit_options,
    )
    in_scope = None if scope is None else _scope.scope(scope)

    def decorate(fun: Callable[P, R]) -> Jitted[P, R]:
        return Jitted(in_scope(fun) if in_scope and callable(fun) else fun, options)

    return decorate if fun is ... else decorate(fun)
