"""The callback through which compiled code reaches the host."""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_clusterjit import _compat
from jax_clusterjit._host import devices, faults, wire
from jax_clusterjit._host.program import Program, after_call, before_call
from jax_clusterjit._host.run import Run, running
from jax_clusterjit._host.transfer import Transfer


class TransferEffect(_compat.Effect):
    def __repr__(self) -> str:
        return "HostTransfer"


EFFECT = TransferEffect()
_compat.register_ordered_effect(TransferEffect)
_compat.around_ordered_calls(EFFECT, before_call, after_call)

Arrays = tuple[np.ndarray, ...]


class Handler(Protocol):
    """What a callback does. It is a parameter of an equation, so it is immutable.

    A device for which another transfers has a negative ordinal, and no channels.
    """

    @property
    def transfers(self) -> Sequence[Transfer]: ...

    def __call__(self, run: Run, ordinal: int, words: list[int], arrays: Arrays) -> Arrays: ...


class _OnFault(enum.Enum):
    # Raise once the other devices can too, and until then go on with made-up values.
    GATHER = enum.auto()
    # Say so in the last result.
    REPORT = enum.auto()
    # All devices are known to be here.
    RAISE = enum.auto()


class ArrayType(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype

    def carrier(self) -> "ArrayType":
        trailing, dtype = wire.carrier(self.dtype)
        return ArrayType((*self.shape, *trailing), dtype)


def call_host(
    handler: Handler,
    ticket: Any,
    words: Sequence[Any],
    operands: Sequence[Any],
    results: Sequence[ArrayType],
    *,
    ordered: bool,
) -> list[Any]:
    """Calls ``handler`` on the host, with one list of the integers in ``words``, and arrays of any dtype.

    If ``ordered``, the call has an effect, and ``ticket`` is a dynamic key. If not, only its operands
    and results order it and keep it alive, and ``ticket`` names a run.
    """
    # Each operand costs a microsecond, so the integers share one.
    integers = ticket, devices.own_ordinal(), *words
    header = jnp.concatenate([jnp.ravel(part).astype(np.int32) for part in integers])
    outputs = callback_p.bind(
        header,
        *map(wire.encode, operands),
        handler=handler,
        dtypes=tuple(operand.dtype for operand in operands),
        results=tuple(results),
        ordered=ordered,
        on_fault=_OnFault.GATHER,
    )
    return [wire.decode(output, dtype) for output, (_, dtype) in zip(outputs, results, strict=True)]


def _lower_on_each_device(
    ctx: Any,
    *operands: Any,
    handler: Handler,
    dtypes: Sequence[np.dtype],
    results: Sequence[ArrayType],
    ordered: bool,
    on_fault: _OnFault,
) -> Sequence[Any]:
    program = Program.of(ctx)
    for transfer in handler.transfers:
        transfer.check_device(program.device_count)
        program.keys.add(transfer)
    find_run: Callable[[int], Run] = program.shared_run if ordered else running.__getitem__
    is_encoded = any(wire.carrier(dtype)[1] != dtype for dtype in (*dtypes, *(r.dtype for r in results)))
    status = (np.zeros((), np.int32),) if on_fault is _OnFault.REPORT else ()

    def decoding(run: Run, ordinal: int, words: list[int], arrays: Arrays) -> Arrays:
        arrays = tuple(map(wire.from_carrier, arrays, dtypes))
        return tuple(map(wire.to_carrier, handler(run, ordinal, words, arrays)))

    serve = decoding if is_encoded else handler.__call__

    def callback(header: np.ndarray, *arrays: np.ndarray) -> Arrays:
        ticket, ordinal, *words = header.tolist()
        run = find_run(ticket)
        if not run.has_made_up_values:
            try:
                return serve(run, ordinal, words, arrays) + status
            except BaseException as error:
                run.fault = faults.detach(error) if run.fault is None else run.fault
        assert run.fault is not None
        if ordered:
            program.keep_failed(ticket, run)
        if on_fault is _OnFault.RAISE or (on_fault is _OnFault.GATHER and program.may_raise(run, callback)):
            raise faults.stand_in(run.fault)
        run.has_made_up_values = True
        zeros = [np.zeros(*result.carrier()) for result in results]
        return (*zeros[:-1], np.ones((), np.int32)) if status else tuple(zeros)

    return _compat.emit_callback(ctx, callback, operands, EFFECT if ordered else None)


class _Abort:
    """Stops the devices that were waiting for a value which another failed to get."""

    transfers = ()

    def __call__(self, run: Run, ordinal: int, words: list[int], arrays: Arrays) -> Arrays:
        raise RuntimeError("A host transfer failed in another process.")


def _send_for_all(mesh: Any, axes: Any, header: Any, *arrays: Any, **params: Any) -> list[Any]:
    """The other devices call back too, and so learn of faults and of their pace without a collective."""
    rank = lax.axis_index(axes)
    ordinal = jnp.where(rank == 0, header[1], -(rank * mesh.size + header[1]))
    return callback_p.bind(jnp.where(np.arange(len(header)) == 1, ordinal, header), *arrays, **params)


def _receive_for_all(mesh: Any, axes: Any, header: Any, *arrays: Any, **params: Any) -> list[Any]:
    """One collective gives the other devices the value, and tells them whether it is real."""
    results = (*params["results"], ArrayType((), np.dtype(np.int32)))
    reporting = {**params, "results": results, "on_fault": _OnFault.REPORT}
    on_fault = _OnFault.GATHER if mesh.manual_axes else _OnFault.RAISE
    aborting = {**params, "handler": _Abort(), "dtypes": (), "results": (), "on_fault": on_fault}
    outputs = lax.cond(
        lax.axis_index(axes) == 0,
        lambda: callback_p.bind(header, *arrays, **reporting),
        lambda: [jnp.zeros(shape, dtype) for shape, dtype in map(ArrayType.carrier, results)],
    )
    *outputs, has_failed = devices.broadcast(outputs, axes)
    lax.cond(has_failed != 0, lambda: callback_p.bind(header, **aborting), lambda: [])
    return outputs


def _lower(ctx: Any, *operands: Any, **params: Any) -> Sequence[Any]:
    """Along the axes that no ``shard_map`` maps, the first device transfers for all."""
    with _compat.neutral_tracing(ctx.avals_in):
        mesh = devices.whole_mesh(ctx)
        unmapped = tuple(name for name in mesh.axis_names if name not in mesh.manual_axes)
        if not unmapped or (mesh.size == 1 and not mesh.manual_axes):
            return _lower_on_each_device(ctx, *operands, **params)
        transfers = params["handler"].transfers
        if mesh.manual_axes and params["ordered"] and not _compat.TOKENS_CROSS_PARTIAL_MAPS:
            raise NotImplementedError(
                f"{transfers[0]} is in a shard_map that leaves the mesh axes {unmapped} unmapped. JAX "
                f"{jax.__version__} cannot order effects there.\nMake cj.jit the outermost transformation, "
                "map all mesh axes, or use JAX 0.11 or later."
            )

        is_receive = any(one.received and one.received.shapes for one in transfers)
        call = functools.partial(_receive_for_all if is_receive else _send_for_all, mesh, unmapped, **params)
        specs = {"in_specs": jax.P(), "out_specs": jax.P()}
        mapped = jax.shard_map(call, mesh=mesh, axis_names=set(unmapped), check_vma=False, **specs)
        return mlir.lower_fun(mapped)(ctx, *operands)


callback_p = Primitive("host_callback")
callback_p.multiple_results = True
callback_p.def_effectful_abstract_eval(
    lambda *_, results, ordered, **__: (
        [_compat.per_device_type(*result.carrier()) for result in results],
        {EFFECT} if ordered else set(),
    )
)
mlir.register_lowering(callback_p, _lower, cacheable=False)
