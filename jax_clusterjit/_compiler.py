"""The path of a must-compile call: trace, passes, cache, back end."""

import functools
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import jax
import jax.core

from jax_clusterjit import _cache, _compat, _host, _interpreter
from jax_clusterjit._compat import Call, DispatchHandle, Outcome
from jax_clusterjit._dynamic import DynamicShapes, Fallback
from jax_clusterjit._hosted import HostedRunner
from jax_clusterjit._options import Options

_UNTRACEABLE = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)
_ADVICE = (
    "cj.jit compiles the whole function or fails. Pass must_compile=False to compile only the parts that "
    "can be, mark the argument as static, or use lax.cond, lax.while_loop and jnp.where."
)


class Compiler:
    """Compiles one function, once for each kind of call."""

    def __init__(self, fun: Callable[..., Any], options: Options) -> None:
        if isinstance(options.session_id, bool) or not isinstance(options.session_id, Integral | str):
            raise TypeError(f"session_id must be an integer or a string, not {options.session_id!r}.")
        self._options = options
        self._jitted: Any = jax.jit(fun, **options.jit)
        self._hosted, self._shortcuts = HostedRunner(), _cache.Shortcuts()
        constant_arguments = options.guaranteed_const_argnums, options.guaranteed_const_argnames
        self._variant = (
            options.scatter,
            options.interpreted,
            options.session_id,
            repr((options.dynamic_shapes, constant_arguments)),
        )
        self._constants = self._by_contents = self._dynamic = None
        if any(not isinstance(given, tuple) or given for given in constant_arguments):
            self._constants = _cache.GuaranteedConstants(self._jitted, options, self._handle)
            if not options.interpreted:
                self._by_contents = _cache.ByContents(self._constants, self.trace, self._execute)
        if options.dynamic_shapes is not None:
            self._dynamic = DynamicShapes(self._jitted, options, self._constants, self._handle, Compiler)

    def dispatcher(self) -> Any:
        """The callable that runs the function. A call of a kind that it has seen stays in C++."""
        return _compat.dispatcher(self._jitted, self._run, self._variant)

    def trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """The call as the user wrote it."""
        try:
            return Call.trace(self._jitted, args, kwargs)
        except _UNTRACEABLE as error:
            if _ADVICE not in getattr(error, "__notes__", ()):
                error.add_note(_ADVICE)
            raise

    def stage(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """The call as it will be lowered."""
        return _cache.stage(self.trace(args, kwargs), self._options)

    def specialize(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """The call that is left once the work on guaranteed constants is done."""
        call = self.trace(args, kwargs)
        is_concrete = not any(isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) for x in call.operands)
        if not (self._by_contents and is_concrete and _compat.is_eager()):
            return call
        special = self._by_contents.constants.specialize(call)
        return _compat.with_leading_operands(call, special.jaxpr, special.values)

    def cache_key(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _cache.CacheKey:
        """With ``dynamic_shapes``, this is the key of the bucket."""
        if self._dynamic:
            plan, operands = self._dynamic.plan(args, kwargs)
            if not isinstance(plan, Fallback):
                return plan.cache_key(operands)
        call = self.trace(args, kwargs)
        return _cache.key_of(
            call, self._options, self._constants.fingerprint(call) if self._constants else None
        )

    def shape_fallbacks(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Fallback]:
        """What keeps ``dynamic_shapes`` from padding this call, if anything does."""
        plan = self._dynamic.plan(args, kwargs)[0] if self._dynamic else None
        return [plan] if isinstance(plan, Fallback) else []

    def clear(self) -> None:
        """Forgets this function's traces and executables."""
        _cache.STORE.remove(lambda entry: self._handle in entry.users)
        for part in (self._handle, self._hosted, self._shortcuts, self._by_contents, self._dynamic):
            if part:
                part.forget()
        self._jitted.clear_cache()

    @functools.cached_property
    def _handle(self) -> DispatchHandle:
        return DispatchHandle.of(self._jitted, self._variant)

    def _run(self, /, *args: Any, **kwargs: Any) -> Outcome:
        if self._dynamic and (outcome := self._dynamic.run(args, kwargs)):
            return outcome
        if self._by_contents and _compat.is_eager() and (outcome := self._by_contents.run(args, kwargs)):
            return outcome
        call = self.trace(args, kwargs)
        return self._shortcuts.run(call) or self._execute(call, shortcuts=self._shortcuts)

    def _execute(
        self, call: Call, users: Sequence[_cache.User] = (), shortcuts: _cache.Shortcuts | None = None
    ) -> Outcome:
        if self._options.interpreted:
            return _interpreter.run(call), None, False
        users = [self._handle, *users]
        if (_host.has_transfers if _compat.is_eager() else _host.may_transfer)(call.jaxpr):
            run = functools.partial(_cache.run, options=self._options, users=[*users, self._hosted])
            return self._hosted.execute(call, run)
        if _compat.is_foreign_trace():  # It has no rule for the primitive that defers the passes.
            return call.run()
        return _cache.run(call, self._options, users, shortcuts)


def compile_cluster(options: Options, fun: Callable[..., Any], **jit_options: Any) -> Any:
    """A part of a best-effort function with these ``options``, as a must-compile callable."""
    jit = {**jit_options, "compiler_options": options.jit.get("compiler_options")}
    whole = Options(
        scatter=options.scatter, interpreted=options.interpreted, session_id=options.session_id, jit=jit
    )
    return Compiler(fun, whole).dispatcher()
