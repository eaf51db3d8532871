"""The ways through a loop's statements, and how two of them become one."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import lax

from jax_clusterjit._clustering.deferral.plans import bits
from jax_clusterjit._clustering.loops import scalars
from jax_clusterjit._clustering.loops.scalars import Scalar, number_of
from jax_clusterjit._clustering.memo.copies import Traced
from jax_clusterjit._clustering.memo.description import Description
from jax_clusterjit._clustering.memo.parts import Opaque, rebuild

Variables = dict[str, Any]
Flag = Any  # A Python bool, or a traced one.


class Path(NamedTuple):
    """A way through the statements so far: when it is taken, and the variables that it leaves."""

    is_taken: Flag
    variables: Variables


def both(a: Flag, b: Flag) -> Flag:
    return False if a is False or b is False else b if a is True else a if b is True else a & b


def either(a: Flag, b: Flag) -> Flag:
    return True if a is True or b is True else b if a is False else a if b is False else a | b


def negate(a: Flag) -> Flag:
    return not a if type(a) is bool else ~a


def join(paths: Sequence[Path], hazards: list[Any]) -> Path | None:
    """Paths that exclude each other, as one. A variable that they cannot agree on is left out."""
    if not paths:
        return None
    *others, joined = paths
    for other in others:
        variables = {}
        for name in sorted(other.variables.keys() & joined.variables.keys()):
            with contextlib.suppress(Opaque):
                variables[name] = _select(
                    other.is_taken, other.variables[name], joined.variables[name], hazards
                )
        joined = Path(either(other.is_taken, joined.is_taken), variables)
    return joined


def _select(condition: Flag, yes: Any, no: Any, hazards: list[Any]) -> Any:
    if yes is no:
        return yes
    a, b = flatten([yes], hazards), flatten([no], hazards)
    # A copy of a list would not be the list that other names refer to.
    if a.key != b.key or a.mutable:
        raise Opaque
    arrays = [x if x is y else lax.select(condition, x, y) for x, y in zip(a.arrays, b.arrays, strict=True)]
    pairs = zip(a.scalars, b.scalars, strict=True)
    chosen = [x if _is_same(x, y) else scalars.select(condition, x, y, hazards) for x, y in pairs]
    return rebuild(a.key, arrays, chosen)[0]


def flatten(values: Sequence[Any], hazards: list[Any]) -> Description:
    lifted = [Scalar(number_of(x), bool, hazards) if type(x) is bool else x for x in values]
    description = Traced().add(lifted)
    if description.has_closure or description.has_numpy:
        raise Opaque
    return description


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (Scalar not in (type(a), type(b)) and bits(a) == bits(b))
