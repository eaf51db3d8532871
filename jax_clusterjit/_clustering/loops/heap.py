"""The lists, dictionaries and objects that a compiled loop changes.

Each place that it stores to is carried like a variable, and the user's own object gets the last value.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jax_clusterjit._clustering.memo import parts
from jax_clusterjit._clustering.memo.copies import Traced
from jax_clusterjit._clustering.memo.parts import Opaque


class Place(NamedTuple):
    owner: int  # Its position among the copied parts of the loop's description.
    key: Any  # An index, a key or the name of an attribute.


def contents(owner: Any) -> dict[Any, Any]:
    if type(owner) is list:
        return dict(enumerate(owner))
    return dict(owner if type(owner) is dict else parts.fields_of(owner))


def store(owner: Any, key: Any, value: Any) -> None:
    if type(owner) in (list, dict):
        owner[key] = value
    else:
        parts.set_field(owner, key, value)


class Heap:
    """The copies on which one trace of a loop works. A place that is new to it is added to ``places``."""

    def __init__(self, values: Sequence[Any], places: dict[str, Place]) -> None:
        description = Traced().add(values)
        self._owners = description.copied_parts()
        self._numbers = {id(owner): number for number, owner in enumerate(self._owners)}
        self._mutable = {id(owner): owner for owner in description.mutable}
        self._found = places
        self._places = dict(places)
        self.is_spoilt = False  # By a change that cannot be carried, such as a list that grows.

    def variables(self) -> dict[str, Any]:
        return {name: contents(self._owners[owner])[key] for name, (owner, key) in self._places.items()}

    def check_owner(self, owner: Any) -> Any:
        """Anything but a copy is the user's own, and must not be stored to."""
        if id(owner) not in self._mutable:
            raise Opaque
        return owner

    def is_stored_to(self, values: Iterable[Any]) -> bool:
        return not {id(self._owners[place.owner]) for place in self._places.values()}.isdisjoint(
            map(id, values)
        )

    @contextlib.contextmanager
    def holding(self, variables: dict[str, Any]) -> Iterator[None]:
        """Gives each place its value among ``variables``, and notes the changes to any other."""
        for name, (owner, key) in self._places.items():
            store(self._owners[owner], key, variables[name])
        owners = dict(self._mutable)
        for value in variables.values():
            with contextlib.suppress(Opaque):
                owners |= {id(owner): owner for owner in Traced().add([value]).mutable}
        before = [(owner, contents(owner)) for owner in owners.values()]
        try:
            yield
        finally:
            for owner, old in before:
                self._compare(owner, old, contents(owner))

    def _compare(self, owner: Any, old: dict[Any, Any], new: dict[Any, Any]) -> None:
        if [*old] != [*new]:
            self.is_spoilt = True
            return
        for key in [key for key in old if new[key] is not old[key]]:
            if id(owner) not in self._mutable:
                self.is_spoilt = True
            elif (place := Place(self._numbers[id(owner)], key)) not in self._places.values():
                self._found[f".place {place}"] = place
                store(owner, key, old[key])
