"""What a compiled ``for`` can run over: a range, an array, and ``zip`` or ``enumerate`` of those."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jax import lax

from jax_clusterjit._clustering.deferral.lazy import Lazy
from jax_clusterjit._compat import ArrayImpl, KeyArray


class Rows:
    """An iterable whose items can be computed from their positions, which are ``span``.

    ``source`` says how: it is an array, a number to add to the position, or a tuple of sources.
    """

    def __init__(self, iterable: Iterable[Any], span: range, source: Any) -> None:
        self._iterator, self._position = iter(iterable), 0
        self.span, self.source = span, source

    @staticmethod
    def of(value: Any) -> Rows | None:
        if type(value) is range:
            return Rows(value, value, None)
        if type(value) in (Lazy, ArrayImpl, KeyArray) and value.ndim:
            return Rows(_lazily(value), range(len(value)), value)
        return value if type(value) is Rows else None

    def __iter__(self) -> Iterator[Any]:
        return self._iterator

    def take(self, position: int) -> Any:
        """Python's own item at ``position``, which is past all that were taken before."""
        if self.source is None:
            return position
        skipped, self._position = position - self._position, position + 1
        return next(itertools.islice(self._iterator, skipped, None))


def _lazily(array: Any) -> Iterator[Any]:
    yield from array


def combine(callee: Callable[[Any], Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """``function(*args, **kwargs)``, as `Rows` if it is ``zip`` or ``enumerate`` of such."""
    combined = callee(function)(*args, **kwargs)
    parts: list[Any] = [Rows.of(arg) for arg in (args[:1] if function is enumerate else args)]
    if not (parts and all(part and part.span.step == 1 and abs(part.span.stop) < 2**31 for part in parts)):
        return combined
    sources = tuple(part.span.start if part.source is None else part.source for part in parts)
    lengths = {len(part.span) for part in parts}
    if function is enumerate and type(start := (*args[1:], *kwargs.values(), 0)[0]) is int:
        return Rows(combined, range(min(lengths)), (start, *sources))
    if function is zip and (len(lengths) == 1 or not kwargs):
        return Rows(combined, range(min(lengths)), sources)
    return combined


def traced_item(source: Any, position: Any) -> Any:
    if type(source) is tuple:
        return tuple(traced_item(part, position) for part in source)
    if source is None or not getattr(source, "ndim", 0):
        return position if source is None else position + source
    return lax.dynamic_index_in_dim(source, position, keepdims=False, allow_negative_indices=False)
