"""Arrays, their types, and moving them to devices."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.backend import backends

from jax_clusterjit._compat.private import (
    _jax,
    array_methods,
    config,
    core,
    dispatch,
    dtypes,
    lax,
    mlir,
    prng,
    pxla,
    sharding_impls,
)

type_of: Any = core.shaped_abstractify
SingleDeviceSharding = sharding_impls.SingleDeviceSharding
ArrayImpl = pxla.xc.ArrayImpl
KeyArray: Any = prng.PRNGKeyArray
IndexUpdateRef: Any = array_methods._IndexUpdateRef
Tracer: Any = core.Tracer


def kind_of(operand: Any) -> Hashable:
    """Tells apart operands of different types or placements, in a fraction of the time of `type_of`."""
    if type(operand) is ArrayImpl:
        return operand.aval, operand._committed and operand._sharding
    if type(operand) is np.ndarray:
        return operand.shape, operand.dtype
    return type_of(operand), getattr(operand, "committed", False) and operand.sharding


def cast(value: Any, dtype: Any, *, weak_type: bool) -> Any:
    return lax._convert_element_type(value, dtype, weak_type)


def register_stand_in(kind: type, resolve: Callable[[Any], Any]) -> None:
    """Lets JAX take a ``kind`` wherever it takes an array, as the array that ``resolve`` gives."""
    core.pytype_aval_mappings[kind] = lambda value: value.aval
    dtypes.register_canonicalize_value_handler(kind, resolve)
    mlir.register_constant_handler(kind, lambda val, aval: mlir.ir_constant(resolve(val), aval=aval))
    pxla.shard_arg_handlers[kind] = lambda values, *how: pxla.shard_args(*how, list(map(resolve, values)))


def token() -> Any:
    return core.Token(jax.device_put(np.zeros(0, bool)))


def default_device() -> Any:
    return pxla.get_default_device()


def platform_of(device: Any) -> str:
    """The name that a lowering sees: ``"cuda"``, where the device itself says ``"gpu"``."""
    return next((name for name, client in backends().items() if client is device.client), device.platform)


def cpu_devices() -> list[Any]:
    """Those of this process. There are none if ``jax_platforms`` leaves the CPU out."""
    return cpu.local_devices() if (cpu := backends().get("cpu")) else []


def to_host(array: jax.Array) -> np.ndarray:
    """As explicit a transfer as ``jax.device_get``, which a transfer guard allows, and quicker."""
    if config.transfer_guard_device_to_host.value in (None, "allow"):
        return np.asarray(array)
    return jax.device_get(array)


def to_device(value: np.ndarray, aval: Any, sharding: Any, committed: bool) -> jax.Array:
    """An array of type ``aval`` on one device, far quicker than by ``device_put``. It may share memory."""
    return _jax.batched_device_put(aval, sharding, [value], [sharding._device], committed, enable_x64=True)


def with_weak_type(array: jax.Array) -> jax.Array:
    """``array`` as weakly typed, without the compilation that a cast would need."""
    typed: Any = array
    return type(typed)(typed.aval.update(weak_type=True), typed.sharding, typed._arrays, typed._committed)


def key_data(keys: Any) -> Any:
    return keys._base_array


def wrap_keys(words: jax.Array, aval: Any) -> Any:
    return prng.PRNGKeyArray(aval.dtype._impl, words)


def physical_type(aval: Any) -> Any:
    """The type of the data of random keys. Any other type is its own."""
    return core.physical_aval(aval)


def contents(value: Any) -> Any:
    """The array that a ref holds now. Any other value is itself."""
    return value._refs._buf if isinstance(value, core.Ref) else value


def overwrite(ref: Any, array: jax.Array) -> None:
    contents(ref)._replace_with(array)


check_argument = dispatch.check_arg
