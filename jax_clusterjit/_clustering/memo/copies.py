"""Describes the copies on which a call is traced, and what it makes of them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jax_clusterjit._clustering.deferral.lazy import real
from jax_clusterjit._clustering.memo import parts
from jax_clusterjit._clustering.memo.description import Description
from jax_clusterjit._clustering.memo.parts import Same


class StandsForScalar:
    """A traced value that plays the part of a Python scalar of type ``kind``."""

    __slots__ = ()
    kind: type


class Traced(Description):
    """Describes copies and results. What their classes can do was checked when the originals were described.

    Any of the ``arguments`` that it meets stands for the original, which only the caller has.
    """

    def __init__(self, arguments: Sequence[Any] = ()) -> None:
        super().__init__()
        self._arguments = {id(value): number for number, value in enumerate(arguments)}
        self.has_argument = False

    def texts(self) -> list[str]:
        """The strings among the values, and the keys of their dictionaries."""
        return [
            str(token[2])
            for token in self.key
            if type(token) is tuple and token[0] in (parts.join_itself, parts.join_dict)
        ]

    def is_flat_tuple(self) -> bool:
        return (
            self.key[0] == (parts.join_tuple, len(self.arrays), None)
            and len(self.key) == len(self.arrays) + 1
        )

    def _other_array(self, value: Any, mode: int) -> None:
        if isinstance(value, StandsForScalar):
            self.key.append(value.kind)
            self.scalars.append(value)
        else:
            self._array(real(value), jax.typeof(value), mode)

    def _class(self, value: type) -> None:
        self.key.append((parts.join_same, 0, Same(value)))

    def _node(
        self, value: Any, join: Callable[..., Any], data: Any, children: Sequence[Any], mode: int
    ) -> None:
        if id(value) in self._arguments:
            self.has_argument = True
            self.key.append((parts.join_argument, 0, self._arguments[id(value)]))
        else:
            super()._node(value, join, data, () if join is parts.join_same else children, mode)


def is_unchanged(before: Description, values: Sequence[Any]) -> bool:
    """Whether ``values`` are still what ``before`` says."""
    after = Traced().add(values)
    pairs = zip((*before.arrays, *before.scalars), (*after.arrays, *after.scalars), strict=False)
    return before.key == after.key and all(old is new for old, new in pairs)
