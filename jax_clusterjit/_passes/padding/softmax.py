"""Recognises a softmax as it is traced, so that one mask does the work of three.

If the scores are masked with ``-inf`` before their maximum is subtracted, the padding of the weights
is zero, or else every real weight is NaN as well. Either way a sum over it needs no mask.
"""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jax_clusterjit._ir.bodies import CALLS

_HAVE_INFINITY = {"bfloat16", "float16", "float32", "float64"}


class _Stage(enum.Enum):
    MAXIMUM, SHIFTED, WEIGHTS, TOTAL = range(4)


class _Note(NamedTuple):
    stage: _Stage
    axis: int
    # For a maximum or a total: what was reduced, and whether the axis has been put back since.
    source: Any = None
    is_aligned: bool = False


class Softmaxes:
    """What is known of the traced values so far."""

    def __init__(self) -> None:
        self._notes: dict[int, tuple[Any, _Note]] = {}

    def shifted_axis(self, x: Any, y: Any) -> int | None:
        """The axis along which ``y`` is the maximum of ``x``."""
        return self._reduced_axis(x, y, _Stage.MAXIMUM)

    def weighted_axis(self, x: Any) -> int | None:
        """The axis along which the padding of ``x`` cannot change a sum."""
        note = self._note(x)
        return note.axis if note and note.stage is _Stage.WEIGHTS else None

    def observe(self, eqn: JaxprEqn, operands: Sequence[Any], results: Sequence[Any]) -> None:
        if operands and (note := self._derive(eqn, operands)):
            self._notes[id(results[0])] = results[0], note
        elif eqn.primitive.name not in CALLS:
            # A slice can hand back its operand, of which more is then padding.
            for value in results:
                self._notes.pop(id(value), None)

    def _derive(self, eqn: JaxprEqn, operands: Sequence[Any]) -> _Note | None:
        first, last, note = operands[0], operands[-1], self._note(operands[-1])
        match eqn.primitive.name:
            case "reduce_max" if len(eqn.params["axes"]) == 1 and first.dtype.name in _HAVE_INFINITY:
                return _Note(_Stage.MAXIMUM, eqn.params["axes"][0], first)
            case "reduce_sum" if tuple(eqn.params["axes"]) == (self.weighted_axis(first),):
                return _Note(_Stage.TOTAL, eqn.params["axes"][0], first)
            case "stop_gradient":
                return note
            case "max" if isinstance(eqn.invars[0], Literal) and np.all(eqn.invars[0].val == -np.inf):
                return note
            case "broadcast_in_dim" if note and note.source is not None and not note.is_aligned:
                others = tuple(axis for axis in range(np.ndim(note.source)) if axis != note.axis)
                is_undone = eqn.params["broadcast_dimensions"] == others
                return (
                    note._replace(is_aligned=True)
                    if is_undone and len(eqn.params["shape"]) == len(others) + 1
                    else None
                )
            case "sub" if (axis := self.shifted_axis(first, last)) is not None:
                return _Note(_Stage.SHIFTED, axis)
            case "exp" if note and note.stage is _Stage.SHIFTED:
                return _Note(_Stage.WEIGHTS, note.axis)
            case "div" if (axis := self._reduced_axis(first, last, _Stage.TOTAL)) is not None:
                return _Note(_Stage.WEIGHTS, axis)
        return None

    def _reduced_axis(self, x: Any, y: Any, stage: _Stage) -> int | None:
        note = self._note(y)
        return note.axis if note and note.stage is stage and note.source is x and note.is_aligned else None

    def _note(self, value: Any) -> _Note | None:
        return self._notes.get(id(value), (None, None))[1]
