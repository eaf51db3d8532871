"""`BestEffort`: the callable behind ``must_compile=False``."""

import time
from collections.abc import Callable
from typing import Any

from jax_clusterjit._clustering.deferral.plans import Plans
from jax_clusterjit._clustering.deferral.session import Layers, Session, thread
from jax_clusterjit._clustering.deferral.tape import contexts
from jax_clusterjit._clustering.observer import Cluster, Notes, Observer
from jax_clusterjit._clustering.placement import with_placement
from jax_clusterjit._clustering.referee import Referee
from jax_clusterjit._clustering.rewriting.calls import callee
from jax_clusterjit._options import Options


class BestEffort:
    """Runs a function as it is, with its JAX operations deferred and run in compiled clusters."""

    def __init__(
        self,
        fun: Callable[..., Any],
        options: Options,
        compile_function: Callable[..., Any],
        layers: Layers = Layers(),  # noqa: B008
    ) -> None:
        """``compile_function(f, **jit_options)`` gives ``f`` as a must-compile callable."""
        self._fun = fun
        self._new_plans = lambda: Plans(compile_function, always_compile=options.interpreted)
        self._layers = layers._replace(loops=False) if options.interpreted else layers
        self._is_refereed = layers.referee and not options.interpreted
        self._call = with_placement(self._run, fun, options.jit)
        self.clear()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def clear(self) -> None:
        """Forgets the clusters, and how often each has run."""
        self._plans = self._new_plans()
        self._referee = Referee()

    def observe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[Cluster, Any]]:
        """Runs the function once, and lists its distinct clusters, each with its ``ClosedJaxpr``."""
        context = contexts.current()
        if context is None:
            self(*args, **kwargs)
            return []
        notes = Notes()
        outer, thread.session = thread.session, Observer(self._plans, self._layers, context, notes)
        try:
            self(*args, **kwargs)
        finally:
            thread.session = outer
        return list(notes.found.values())

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        context = contexts.current()
        if context is None:
            return self._fun(*args, **kwargs)
        outer, referee = thread.session, self._referee
        is_timed = self._is_refereed and not (context.is_transformed or (outer and outer.is_observing))
        start = time.perf_counter()
        if is_timed and referee.prefers_plain:
            result = self._fun(*args, **kwargs)
            referee.note_plain(time.perf_counter() - start)
            return result
        session = (outer.nested if outer else Session)(self._plans, self._layers, context)
        result = session.call(callee, self._fun, args, kwargs)
        if is_timed and not session.is_learning:
            referee.note_clustered(time.perf_counter() - start, session.saving)
        return result
