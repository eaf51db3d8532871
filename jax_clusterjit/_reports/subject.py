"""The call that a report is about."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp

from jax_clusterjit import _compat
from jax_clusterjit._jit import Jitted, jit
from jax_clusterjit._reports.program import Program, is_array

_JITTED: Any = Jitted, _compat.PjitFunction


class Subject(NamedTuple):
    """A `jit` function and its arguments."""

    function: Jitted[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, fun: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Subject":
        """A call of a `jit` function, with its options, or of any other function, with the defaults."""
        if not callable(fun):
            raise TypeError(f"A report takes a function and then its arguments, but got {fun!r} first.")
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((args, kwargs))):
            raise TypeError(
                "A report cannot be made inside jit, grad or vmap. Pass it the transformed function."
            )
        if isinstance(fun, Jitted):
            return cls(fun, args, kwargs)
        if inspect.ismethod(fun) and isinstance(fun.__func__, _JITTED):
            return cls.of(fun.__func__, (fun.__self__, *args), kwargs)
        if isinstance(fun, functools.partial) and isinstance(fun.func, _JITTED):
            return cls.of(fun.func, (*fun.args, *args), fun.keywords | kwargs)
        # By its type, since ``grad`` and ``vmap`` copy its attributes.
        if type(fun) is _compat.PjitFunction:
            info = _compat.jit_info(fun)
            static = {"static_argnums": info.static_argnums, "static_argnames": info.static_argnames}
            return cls(jit(vars(fun)["__wrapped__"], **static), args, kwargs)
        return cls._of_plain(fun, args, kwargs)

    @classmethod
    def _of_plain(cls, fun: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Subject":
        """A plain function may take strings and the like, branch on values, and change between reports."""
        leaves, structure = jax.tree.flatten((args, kwargs))

        @functools.wraps(fun, updated=())
        def afresh(*args: Any, **kwargs: Any) -> Any:
            given = iter(jax.tree.leaves((args, kwargs)))
            args, kwargs = structure.unflatten(next(given) if _is_operand(leaf) else leaf for leaf in leaves)
            return fun(*args, **kwargs)

        traced = cls(
            jit(afresh), *structure.unflatten(leaf if _is_operand(leaf) else None for leaf in leaves)
        )
        try:
            traced.trace()
        except Exception:  # If the function is at fault, it will fail again when it runs.
            return cls(jit(fun, must_compile=False), args, kwargs)
        return traced

    @property
    def name(self) -> str:
        fun = self.function._fun
        return getattr(fun, "__name__", type(fun).__name__)

    def trace(self) -> _compat.Call:
        return self.function._compiler.trace(self.args, self.kwargs)

    def program(self) -> Program:
        """The program as the user wrote it. A best-effort function runs once, to show its path."""
        if self.function._best_effort:
            return Program.recorded(self.function._fun, self.args, self.kwargs)
        return Program.traced(self.trace())

    def run(self) -> Any:
        """Calls the function and waits for it. The caller's arrays survive any donation."""
        args, kwargs, options = self.args, self.kwargs, self.function._options.jit
        if any(options.get(name) is not None for name in ("donate_argnums", "donate_argnames")):
            args, kwargs = jax.tree.map(
                lambda x: jnp.copy(x) if isinstance(x, jax.Array) else x, (args, kwargs)
            )
        return jax.block_until_ready(self.function(*args, **kwargs))


def _is_operand(leaf: Any) -> bool:
    return is_array(leaf) or isinstance(leaf, bool | int | float | complex | jax.ShapeDtypeStruct | jax.Ref)
