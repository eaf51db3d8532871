"""What the options of ``jax.jit`` mean for a best-effort function.

Those that place values are carried out around the call. The others permit or promise something that is
not needed here: every Python value is as good as static, and no argument is ever donated.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jax_clusterjit import _compat

_PLACING = ("in_shardings", "out_shardings", "device", "backend")


def with_placement(
    call: Callable[..., Any], fun: Callable[..., Any], options: Mapping[str, Any]
) -> Callable[..., Any]:
    """``call``, which runs ``fun``, with its arguments and results where ``options`` want them."""
    inputs, outputs, device, backend = map(options.get, _PLACING)
    if all(options.get(name) is None for name in _PLACING):
        return call
    static_argnums = _compat.jit_info(jax.jit(fun, **options)).static_argnums
    inputs = tuple(inputs) if isinstance(inputs, list) else inputs

    def placed(*args: Any, **kwargs: Any) -> Any:
        target = device or (backend and jax.local_devices(backend=backend)[0])
        static = {number % len(args) for number in static_argnums if -len(args) <= number < len(args)}
        dynamic = tuple(arg for number, arg in enumerate(args) if number not in static)
        moved = iter(_place(target or inputs, dynamic))
        result = call(*(arg if n in static else next(moved) for n, arg in enumerate(args)), **kwargs)
        return _place(target or outputs, result)

    return placed


def _place(places: Any, tree: Any) -> Any:
    """``tree``, with its arrays placed as the prefix ``places`` says. None leaves a part where it is."""

    def put(place: Any, part: Any) -> Any:
        if place is None:
            return part
        return jax.tree.map(
            lambda x: jax.device_put(x, place) if isinstance(x, jax.Array | np.ndarray) else x, part
        )

    return jax.tree.map(put, places, tree, is_leaf=lambda place: place is None)
