"""The interpreter's answer for an untouched program, and how far rounding alone could move it.

No fixed tolerance suits every program: a sum that cancels, a chaotic loop or a tie in ``argmax`` turns
the last bit into a large difference. So where two answers differ, the program is run again with its
last bits disturbed, and a difference counts only if it is well beyond what that does.
"""

import collections
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_clusterjit import _numpy
from jax_clusterjit._interpreter import Evaluator, Function
from jax_clusterjit._interpreter.callbacks import EFFECTS
from jax_clusterjit._numpy import Kernel, Trait, flops_of
from jax_clusterjit._numpy.arrays import Type, widened
from jax_clusterjit._passes.layout_assignment import Step
from jax_clusterjit._reports.lineage import is_inexact
from jax_clusterjit._reports.program import Program

# Differences of up to this many units in the last place need no second look.
_ULPS = {8: 64, 4: 16}
# A difference may be this many times what disturbed rounding gives.
_MARGIN = 4
# Each seed is also run with the opposite signs, so a near tie falls both ways.
_DISTURBANCES = [(seed, sign) for seed in range(6) for sign in (1, -1)]

_EXACT = """
    abs ceil clamp complex conj convert_element_type cummax cummin floor imag iota max min neg nextafter
    real reduce_max reduce_min reduce_precision reduce_window_max reduce_window_min round scatter-max
    scatter-min sign sort top_k approx_top_k bitcast_convert_type
"""
_NEVER_ROUND = _numpy.structural.IDENTITIES.union(_EXACT.split())


class Reference:
    def __init__(self, program: Program) -> None:
        self._rounding = _Rounding()
        self._function, self._inputs = program.watched(self._rounding), program.values
        self.results = self._function(*program.values)
        self._disturbed: dict[tuple[int, int], Sequence[Any] | None] = {}

    def differences(self, number: int, actual: np.ndarray) -> np.ndarray:
        """Which elements of a result differ from ``actual`` by more than rounding."""
        expected = self.results[number]
        differs = ~_agree(actual, expected)
        for disturbance in _DISTURBANCES:
            if differs.any() and (others := self._disturb(disturbance)):
                differs = differs & ~_agree(actual, expected, _MARGIN * _distance(others[number], expected))
        return np.asarray(differs)

    def _disturb(self, disturbance: tuple[int, int]) -> Sequence[Any] | None:
        if disturbance not in self._disturbed:
            self._rounding.disturb(*disturbance)
            try:
                self._disturbed[disturbance] = self._function(*self._inputs)
            except _Astray:
                self._disturbed[disturbance] = None
        return self._disturbed[disturbance]


def _wide(x: Any) -> Any:
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def _distance(x: Any, y: Any) -> Any:
    """It is infinite between unequal integers, and between a number and a NaN."""
    if not is_inexact(y.dtype):
        return np.where(x == y, 0, np.inf)
    with np.errstate(all="ignore"):
        distance = np.nan_to_num(abs(_wide(x) - _wide(y)), nan=np.inf, posinf=np.inf)
    return np.where((x == y) | ((x != x) & (y != y)), 0, distance)


def _agree(actual: Any, expected: Any, slack: Any = 0) -> np.ndarray:
    if is_inexact(expected.dtype):
        info = jnp.finfo(expected.dtype)
        size = np.where(np.isfinite(expected), abs(_wide(expected)), 0)
        # XLA flushes subnormal numbers to zero.
        slack = slack + _ULPS.get(info.bits // 8, 1) * float(info.eps) * size + float(info.tiny)
    return np.asarray(_distance(actual, expected) <= slack)


class _Astray(Exception):
    """A disturbed run has left the path of the first: it needs more trips, or more answers from the host."""


class _Rounding(Evaluator):
    """At first it runs as usual. After `disturb` it rounds otherwise, and replays what callbacks answered."""

    def __init__(self) -> None:
        super().__init__()
        self._random: np.random.Generator | None = None
        self._sign = self._trips = self._trips_left = 0
        self._answers = collections.defaultdict[int, list[Any]](list)
        self._asked = collections.Counter[int]()

    def disturb(self, seed: int, sign: int) -> None:
        self._random, self._sign, self._trips_left = np.random.default_rng(seed), sign, 2 * self._trips + 100
        self._asked.clear()

    def operation(self, step: Step) -> Kernel:
        eqn, kernel = step.eqn, super().operation(step)
        if eqn.primitive.name in EFFECTS:
            return lambda *operands: self._answer(id(eqn), kernel, operands)
        results = [Type.of(var.aval) for var in eqn.outvars]
        if (
            eqn.primitive.name in _NEVER_ROUND
            or _numpy.has(eqn, Trait.MOVES)
            or not any(is_inexact(t.dtype) for t in results)
        ):
            return kernel
        # The error of a long sum grows with the root of its length. A scatter may sum all into one place.
        terms = flops_of(eqn) / (1 if _numpy.has(eqn, Trait.UPDATES) else max(results[0].size, 1))
        growth = math.sqrt(results[0].shape[eqn.params["axis"]] if "reverse" in eqn.params else terms)
        is_sum = not _numpy.has(eqn, Trait.ELEMENTWISE)

        def disturbed(*operands: Any) -> Any:
            if self._random is None:
                return kernel(*operands)
            result = kernel(*(self._nudge(x, 1) for x in operands) if is_sum else operands)
            return (
                [self._nudge(x, 1) for x in result]
                if eqn.primitive.multiple_results
                else self._nudge(result, growth)
            )

        return disturbed

    def body(self, step: Step, number: int) -> Function:
        function = super().body(step, number)

        def bounded(*operands: Any) -> Sequence[Any]:
            if self._random is None:
                self._trips += 1
            elif (left := self._trips_left) > 0:
                self._trips_left = left - 1
            else:
                raise _Astray
            return function(*operands)

        return bounded

    def _answer(self, key: int, kernel: Kernel, operands: Sequence[Any]) -> Any:
        answers = self._answers[key]
        if self._random is None:
            answers.append(kernel(*operands))
            return answers[-1]
        self._asked[key] += 1
        if self._asked[key] > len(answers):
            raise _Astray
        return answers[self._asked[key] - 1]

    def _nudge(self, x: Any, growth: float) -> Any:
        if self._random is None or not is_inexact(x.dtype):
            return x
        size = max(float(jnp.finfo(x.dtype).eps), float(np.finfo(widened(x.dtype)).eps) * max(growth / 2, 4))
        steps = self._random.uniform(-0.5, 0.5, x.shape)
        return (x * (1 + self._sign * size * (steps + np.copysign(0.5, steps)))).astype(x.dtype)
