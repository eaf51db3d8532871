"""Dispatches the calls of a function with guaranteed constants: first by their contents, then in C++."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from jax_clusterjit import _compat
from jax_clusterjit._cache.constants import GuaranteedConstants, Specialized
from jax_clusterjit._cache.contents import contents_of
from jax_clusterjit._cache.key import placement
from jax_clusterjit._cache.store import STORE, User
from jax_clusterjit._compat import Call, Outcome

# How many different contents of one function's constants stay on the C++ path.
_MAX_DISPATCHERS = 128


class ByContents:
    """It looks only at the ``watched`` operands: those for which some call so far had early work."""

    def __init__(
        self,
        constants: GuaranteedConstants,
        trace: Callable[[tuple[Any, ...], dict[str, Any]], Call],
        execute: Callable[[Call, Sequence[User]], Outcome],
    ) -> None:
        self.constants, self.trace, self.execute = constants, trace, execute
        self.watched: tuple[int, ...] = ()
        owner: Any = weakref.proxy(self)
        self._dispatchers = functools.lru_cache(_MAX_DISPATCHERS)(
            lambda watched, *contents: _ForContents(owner, watched).dispatcher
        )

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outcome | None:
        """Runs an eager call, unless nothing has been worth running early."""
        if not (watched := self.watched or self.watch(self.trace(args, kwargs))):
            return None
        operands = _compat.parse_arguments(self.constants.jitted, args, kwargs)[1]
        contents = [contents_of(operands[number]) for number in watched if number < len(operands)]
        return self._dispatchers(watched, *contents)(*args, **kwargs), None, False

    def watch(self, call: Call) -> tuple[int, ...]:
        self.watched = tuple(sorted(self.constants.reads(call).union(self.watched)))
        return self.watched

    def forget(self) -> None:
        self._dispatchers.cache_clear()


class _ForContents:
    """Runs the calls whose ``watched`` operands have one particular content."""

    def __init__(self, owner: ByContents, watched: tuple[int, ...]) -> None:
        self._owner, self._watched = owner, watched
        self._known: weakref.WeakKeyDictionary[ClosedJaxpr, dict[Any, Specialized]] = (
            weakref.WeakKeyDictionary()
        )
        self.dispatcher = _compat.dispatcher(_compat.stand_in(owner.constants.jitted), self._run, None)

    def forget(self) -> None:
        self._known.clear()
        self.dispatcher._clear_cache()

    def _run(self, /, *args: Any, **kwargs: Any) -> Outcome:
        owner = self._owner
        call = owner.trace(args, kwargs)
        if not (reads := owner.constants.reads(call)):
            return owner.execute(call, [self])
        if not reads.issubset(self._watched):
            owner.watch(call)
            outcome = owner.run(args, kwargs)
            assert outcome
            return outcome
        # These checks would also look at the stored values, which are not results.
        if jax.debug_nans.value or jax.debug_infs.value:
            return owner.execute(call, [self])[0], None, True
        known = self._known.setdefault(call.jaxpr, {})
        placements = call.mesh, *(placement(call.operands[number]) for number in sorted(reads))
        special = known.get(placements) or owner.constants.specialize(call)
        outcome = owner.execute(_compat.with_leading_operands(call, special.jaxpr, special.values), [self])
        known[placements] = special
        if special.entry:
            STORE.lend(special.entry, [self])
        return _compat.remember_leading_operands(outcome, special.values)
