"""How far to pad, and when to stop. The estimates use no clock, so that every run decides alike."""

import collections
import math
from typing import Any

from jax_clusterjit._compat import evaluate_dimension, symbols_in
from jax_clusterjit._ir.bodies import bodies

# Rough seconds on a CPU.
_PER_ELEMENT = 0.5e-9
_PER_MULTIPLY_ADD = _PER_ELEMENT / 32
_PER_PADDED_CALL = 80e-6
# Masks add to the work, and keep XLA from some of its rewrites.
_MASKING = 1.25
_PER_COMPILE, _PER_COMPILED_EQUATION = 20e-3, 2e-3

# Padding that costs less than this is not worth another executable.
_NEGLIGIBLE = 100e-6
_FIRST_BUCKETS = (64, 32, 16, 8)
_MIN_PADDED_CALLS = 16
# A function that has seen only one size by now will most likely keep it. The bet is one compilation.
CALLS_OF_A_SOLE_SIZE = 32


class Cost:
    """The seconds that a jaxpr takes, as a polynomial in its dimensions."""

    def __init__(self, jaxpr: Any) -> None:
        self._terms: dict[tuple[Any, ...], float] = collections.defaultdict(float)
        self._equations = 0
        self._add(jaxpr, ())
        shapes = [getattr(aval, "shape", ()) for aval in (*jaxpr.in_avals, *jaxpr.out_avals)]
        self._copied = [shape for shape in shapes if any(map(symbols_in, shape))]

    def __call__(self, sizes: dict[str, int]) -> float:
        return sum(weight * _product(dimensions, sizes) for dimensions, weight in self._terms.items())

    def padded_calls(self, sizes: dict[str, int], capacities: dict[str, int]) -> int:
        """After so many calls, padding has cost as much as an executable for the exact sizes would."""
        copied = sum(_product(shape, capacities) for shape in self._copied)
        waste = _PER_PADDED_CALL + _PER_ELEMENT * copied + max(0.0, _MASKING * self(capacities) - self(sizes))
        return max(_MIN_PADDED_CALLS, int((_PER_COMPILE + _PER_COMPILED_EQUATION * self._equations) / waste))

    def _add(self, jaxpr: Any, steps: tuple[Any, ...]) -> None:
        for eqn in jaxpr.eqns:
            for body in (inner := bodies(eqn)):
                self._add(
                    body.jaxpr, (*steps, eqn.params["length"]) if eqn.primitive.name == "scan" else steps
                )
            if inner or not eqn.outvars:
                continue
            self._equations += 1
            shapes = [getattr(atom.aval, "shape", ()) for atom in (eqn.outvars[0], *eqn.invars)]
            self._add_term((*steps, *shapes[0]), _PER_ELEMENT)
            if eqn.primitive.name == "dot_general":
                summed = [shapes[1][axis] for axis in eqn.params["dimension_numbers"][0][0]]
                self._add_term((*steps, *shapes[0], *summed), _PER_MULTIPLY_ADD)
            elif eqn.primitive.name == "conv_general_dilated":
                outputs = eqn.params["dimension_numbers"].rhs_spec[0]
                summed = [size for axis, size in enumerate(shapes[2]) if axis != outputs]
                self._add_term((*steps, *shapes[0], *summed), _PER_MULTIPLY_ADD)

    def _add_term(self, dimensions: tuple[Any, ...], weight: float) -> None:
        fixed = math.prod(size for size in dimensions if isinstance(size, int))
        self._terms[tuple(size for size in dimensions if not isinstance(size, int))] += weight * fixed


def _product(dimensions: tuple[Any, ...], sizes: dict[str, int]) -> int:
    return math.prod([evaluate_dimension(dimension, sizes) for dimension in dimensions])


def buckets(sizes: dict[str, int], cost: Cost) -> dict[str, int]:
    """The size to pad each symbol to: a power of two, or a finer step where that would be dear."""
    powers = {name: max(_FIRST_BUCKETS[-1], 1 << (size - 1).bit_length()) for name, size in sizes.items()}

    def bucket(name: str, size: int) -> int:
        def seconds(capacity: int) -> float:
            return cost({**powers, name: capacity})

        power = powers[name]
        for first in _FIRST_BUCKETS:
            if size <= first and (first == _FIRST_BUCKETS[-1] or seconds(first) <= _NEGLIGIBLE):
                return first
        if seconds(power) - seconds(power // 2) <= _NEGLIGIBLE or power <= 32:
            return power
        step = power // (4 if power <= 1024 else 8)
        return -(-size // step) * step

    return {name: bucket(name, size) for name, size in sizes.items()}
