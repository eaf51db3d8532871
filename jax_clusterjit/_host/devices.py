"""A device's place in the mesh, and values that all devices must share."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_clusterjit import _compat


def own_ordinal() -> Any:
    """The position of this device in the mesh. Along an axis that is not mapped, the first stands for all."""
    ordinal = np.int32(0)
    if axes := _compat.device_axes():
        for name, size in jax.sharding.get_abstract_mesh().shape.items():
            ordinal = ordinal * size + (lax.axis_index(name) if name in axes else 0)
    return ordinal


def whole_mesh(ctx: Any) -> Any:
    """A mesh of all devices of the program that is being lowered, which may have none of its own."""
    mesh = jax.sharding.get_abstract_mesh()
    return jax.sharding.AbstractMesh((_compat.device_count(ctx),), ("devices",)) if mesh.empty else mesh


def replicated(value: Any) -> Any:
    """``value`` as an array that is not split over devices, by its type or by XLA's choice."""
    value = jnp.asarray(value)
    if any((sharding := jax.typeof(value).sharding).spec):
        value = jax.reshard(value, sharding.update(spec=jax.P()))
    return _replicated_p.bind(value) if value.size > 1 else value


def _lower_replicated(ctx: Any, value: Any) -> Sequence[Any]:
    with _compat.neutral_tracing(ctx.avals_in):
        if not (_compat.is_partitioned(ctx) and (mesh := whole_mesh(ctx)).auto_axes):
            return [value]
        everywhere = jax.NamedSharding(mesh, jax.P())
        return mlir.lower_fun(lambda x: [lax.with_sharding_constraint(x, everywhere)])(ctx, value)


# Only a lowering rule knows the devices.
_replicated_p = Primitive("replicated")
_replicated_p.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(_replicated_p, _lower_replicated, cacheable=False)


def broadcast(arrays: Sequence[Any], axes: tuple[Any, ...]) -> list[Any]:
    """The arrays of the one device along ``axes`` that has more than zeros, exactly, by one collective."""
    unit = np.dtype(f"u{min(array.dtype.itemsize for array in arrays)}")
    parts = [array.ravel().view(unit) for array in arrays]
    ends = np.cumsum([part.size for part in parts])
    parts = jnp.split(lax.psum(jnp.concatenate(parts), axes), ends[:-1])
    return [part.view(like.dtype).reshape(like.shape) for part, like in zip(parts, arrays, strict=True)]
