"""The three transfer primitives, which share their rules.

The operands of each are ``live``, the dynamic key and the leaves that it sends. ``live`` has one
axis for each enclosing ``vmap`` and says which lanes take part. The others have those axes in front.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive
from jax.interpreters import ad, mlir

from jax_clusterjit import _compat
from jax_clusterjit._host import directory
from jax_clusterjit._host.callback import EFFECT, Arrays, ArrayType, call_host
from jax_clusterjit._host.devices import own_ordinal, replicated
from jax_clusterjit._host.run import OFF, Run
from jax_clusterjit._host.transfer import Transfer


def has_transfers(jaxpr: ClosedJaxpr | Jaxpr) -> bool:
    return EFFECT in jaxpr.effects


def await_earlier_calls() -> None:
    """Waits for the records of the calls before, which return without waiting if they only send."""
    if mailbox := directory.peek(directory.innermost()):
        mailbox.await_outputs()


def perform(
    transfer: Transfer, live: Any, dynamic_key: Any, *leaves: Any, device: tuple[int, int] | None = None
) -> list[np.ndarray]:
    """Does the work of a transfer's equation now, on NumPy arrays, with the calling context's Host.

    Under ``shard_map``, ``device`` is the ordinal of this device and the number of devices.
    """
    sizes = (len(leaf.sharding.device_set) for leaf in leaves if isinstance(leaf, jax.Array))
    ordinal, device_count = device or (0, max(sizes, default=1))
    transfer.check_device(device_count)
    if device and transfer.device_ordinal not in (None, ordinal):
        live = np.zeros_like(live)
    await_earlier_calls()
    arrays = list(map(np.asarray, leaves, transfer.sent.dtypes if transfer.sent else ()))
    keys = np.where(live, np.asarray(dynamic_key).astype(np.int32), OFF)
    run = Run(directory.innermost())
    # Copies, since a feed may reuse its arrays.
    return list(map(np.array, run.perform(transfer, ordinal, keys.shape, keys.ravel().tolist(), arrays)))


def lane_keys(live: Any, dynamic_key: Any) -> Any:
    """On the device: what `Run.perform` takes as ``keys``."""
    return jnp.where(live, dynamic_key.astype(np.int32), np.int32(OFF))


def result_types(transfer: Transfer, lanes: tuple[int, ...]) -> list[ArrayType]:
    layout = transfer.received
    pairs = zip(layout.shapes, layout.dtypes, strict=True) if layout else ()
    return [ArrayType((*lanes, *shape), dtype) for shape, dtype in pairs]


def on_chosen_device(transfer: Transfer, live: Any) -> Any:
    """``live``, switched off on the devices of a ``shard_map`` that ``device_ordinal`` leaves out."""
    if not _compat.device_axes() or transfer.device_ordinal is None:
        return live
    return live & (own_ordinal() == transfer.device_ordinal)


@dataclasses.dataclass(frozen=True)
class _Perform:
    transfers: tuple[Transfer]
    lanes: tuple[int, ...]

    def __call__(self, run: Run, ordinal: int, words: list[int], arrays: Arrays) -> Arrays:
        return tuple(run.perform(self.transfers[0], ordinal, self.lanes, words, arrays))


def _lower(ctx: Any, *args: Any, transfer: Transfer) -> Sequence[Any]:
    def call(*operands: Any) -> list[Any]:
        live, keys, *leaves = map(replicated, operands)
        first_key = keys.reshape(-1)[0] if keys.size else np.uint32(directory.NO_KEY)
        handler, results = _Perform((transfer,), live.shape), result_types(transfer, live.shape)
        words = [lane_keys(on_chosen_device(transfer, live), keys)]
        return call_host(handler, first_key, words, leaves, results, ordered=True)

    with _compat.neutral_tracing([*ctx.avals_in, *ctx.avals_out]):
        return mlir.lower_fun(call)(ctx, *args)


def _run_now(*operands: Any, transfer: Transfer) -> list[jax.Array]:
    return [jax.device_put(result) for result in perform(transfer, *operands)]


def _abstract_eval(live: Any, *_: Any, transfer: Transfer) -> Any:
    return [_compat.per_device_type(*result) for result in result_types(transfer, live.shape)], {EFFECT}


def _jvp(primitive: Primitive, primals: Any, _: Any, transfer: Transfer) -> Any:
    results = primitive.bind(*primals, transfer=transfer)
    return results, [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]


def _batch(primitive: Primitive, axis_data: Any, operands: Any, axes: Any, transfer: Transfer) -> Any:
    operands = [_compat.lanes_first(axis_data, x, axis) for x, axis in zip(operands, axes, strict=True)]
    results = primitive.bind(*operands, transfer=transfer)
    if (mesh_axis := axis_data.explicit_mesh_axis) and not jax.sharding.get_abstract_mesh().empty:
        results = [jax.reshard(result, jax.P(mesh_axis)) for result in results]
    return results, [0] * len(results)


def _define(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(_run_now)
    primitive.def_effectful_abstract_eval(_abstract_eval)
    mlir.register_lowering(primitive, _lower, cacheable=False)
    ad.primitive_jvps[primitive] = functools.partial(_jvp, primitive)
    _compat.batchers[primitive] = functools.partial(_batch, primitive)
    return primitive


send_p = _define("send_to_host")
recv_p = _define("recv_from_host")
compute_p = _define("host_compute")

TRANSFERS = frozenset(primitive.name for primitive in (send_p, recv_p, compute_p))
