"""Pads a call's arguments, runs the bucket's executable, and cuts the results to size.

Both happen in NumPy: as operations of JAX, each would be compiled again for every size.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.core
import numpy as np

from jax_clusterjit._compat import (
    SingleDeviceSharding,
    default_device,
    evaluate_dimension,
    symbols_in,
    to_device,
)
from jax_clusterjit._dynamic.tracing import SymbolicTrace

_SIZE = jax.core.ShapedArray((), np.dtype(np.int32))


class Program(Protocol):
    """The compiler of one bucket's function."""

    def dispatcher(self) -> Any: ...
    def trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...
    def cache_key(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...
    def clear(self) -> None: ...


class Plan:
    """How the calls of one exact size use a bucket's program."""

    def __init__(
        self,
        trace: SymbolicTrace,
        program: Program,
        sizes: dict[str, int],
        capacities: dict[str, int],
        placements: Sequence[Any],
    ) -> None:
        self._program, self._dispatcher = program, program.dispatcher()
        self.calls_left = trace.cost.padded_calls(sizes, capacities)
        self._out_tree = trace.traced.out_tree
        device = next(filter(None, placements), None)
        with jax.transfer_guard_host_to_device("allow"):
            self._sizes = [_placed(np.array(size, np.int32), _SIZE, device) for size in sizes.values()]
        jaxpr: Any = trace.jaxpr
        inputs, outputs = (
            [(number, aval) for number, aval in enumerate(avals) if is_padded(aval)]
            for avals in (jaxpr.in_avals, jaxpr.out_avals)
        )
        # JAX consumes a donated array if some result could take its place.
        results = [(aval.shape, aval.dtype) for _, aval in outputs]
        donated = trace.traced.params["donated_invars"]
        self._consumed = [n for n, aval in inputs if donated[n] and (aval.shape, aval.dtype) in results]
        if sizes == capacities:
            inputs = outputs = []
        self._inputs = [
            (n, at_sizes(aval, capacities), _region(aval, sizes), placements[n]) for n, aval in inputs
        ]
        self._outputs = [(n, at_sizes(aval, sizes), _region(aval, sizes)) for n, aval in outputs]

    def cache_key(self, operands: Sequence[Any]) -> Any:
        """The key of the bucket. Operands may be ``jax.ShapeDtypeStruct``s."""
        unread = {number for number, *_ in self._inputs}
        stand_ins = [0 if number in unread else operand for number, operand in enumerate(operands)]
        return self._program.cache_key(tuple(self._pad(stand_ins)), {})

    def _pad(self, operands: Sequence[Any]) -> list[Any]:
        """The arguments of the bucket's program."""
        padded = list(operands)
        for number, aval, region, sharding in self._inputs:
            array = np.zeros(aval.shape, aval.dtype)
            array[region] = np.asarray(operands[number])
            padded[number] = _placed(array, aval, sharding) if sharding or aval.weak_type else array
        return [*self._sizes, *padded]

    def run(self, operands: Sequence[Any]) -> Any:
        results = self._dispatcher(*self._pad(operands))
        for number, aval, region in self._outputs:
            result = results[number]
            if type(sharding := result.sharding) is SingleDeviceSharding:
                results[number] = to_device(np.asarray(result)[region], aval, sharding, result.committed)
            else:  # The function itself spread it over a mesh.
                results[number] = result[region]
        for number in self._consumed:
            if isinstance(operands[number], jax.Array):
                operands[number].delete()
        return self._out_tree.unflatten(results)


def _placed(array: np.ndarray, aval: Any, sharding: Any) -> jax.Array:
    """``array`` committed to one device, or else free to move."""
    return to_device(array, aval, sharding or SingleDeviceSharding(default_device()), sharding is not None)


def is_padded(aval: Any) -> bool:
    return any(map(symbols_in, getattr(aval, "shape", ())))


def at_sizes(aval: Any, sizes: dict[str, int]) -> Any:
    return aval.update(shape=tuple(evaluate_dimension(size, sizes) for size in aval.shape))


def _region(aval: Any, sizes: dict[str, int]) -> tuple[slice, ...]:
    return tuple(slice(evaluate_dimension(size, sizes)) for size in aval.shape)
