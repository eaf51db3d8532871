"""Calls that XLA's CPU back end compiles into one kernel, where it would run many in turn."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Primitive

from jax_clusterjit._compat.lowering import lower_in_place
from jax_clusterjit._compat.private import JAX_VERSION, func, hlo, mlir

# From JAX 0.12, XLA does this itself for loops that touch more than a kilobyte.
SPLITS_SMALL_LOOPS = JAX_VERSION < (0, 12)


def lower_as_one_kernel(primitive: Primitive) -> None:
    """Lowers a primitive that calls its ``jaxpr`` as XLA's own pass for tiny loops would."""

    def lower(ctx: Any, *args: Any, jaxpr: ClosedJaxpr) -> Sequence[Any]:
        # XLA aborts on an unused parameter, so there is one, a tuple, and its last item is handed back.
        operands = hlo.tuple([*args, mlir.ir_constant(np.int32(0))])
        module = ctx.module_context
        kernel = func.FuncOp(primitive.name, ([operands.type], []), visibility="private", ip=module.ip)
        module.symbol_table.insert(kernel)
        with mlir.ir.InsertionPoint(kernel.add_entry_block()):
            *inputs, extra = (hlo.get_tuple_element(kernel.arguments[0], n) for n in range(len(args) + 1))
            outputs = [*lower_in_place(ctx.replace(const_lowering={}), jaxpr, *inputs), extra]
            func.ReturnOp(outputs)
        signature = mlir.ir.FunctionType.get([operands.type], [output.type for output in outputs])
        kernel.attributes["function_type"] = mlir.ir.TypeAttr.get(signature)
        return _call_without_inlining(kernel, [operands], xla_cpu_small_call="true")[:-1]

    mlir.register_lowering(primitive, lower, cacheable=False)


def lower_as_fusion_barrier(primitive: Primitive) -> None:
    """Lowers an identity on any number of arrays to something that XLA's fusion respects."""

    def opaque_call(ctx: Any, *args: Any) -> Sequence[Any]:
        types, module = [arg.type for arg in args], ctx.module_context
        identity = func.FuncOp(primitive.name, (types, types), visibility="private", ip=module.ip)
        module.symbol_table.insert(identity)
        with mlir.ir.InsertionPoint(identity.add_entry_block()):
            func.ReturnOp(identity.arguments)
        return _call_without_inlining(identity, args)

    def barrier(ctx: Any, *args: Any) -> Sequence[Any]:
        return hlo.OptimizationBarrierOp(args).results

    mlir.register_lowering(primitive, barrier)
    if JAX_VERSION < (0, 11):  # Its CPU back end removes barriers before it fuses.
        mlir.register_lowering(primitive, opaque_call, platform="cpu")


def _call_without_inlining(function: Any, args: Sequence[Any], **attributes: str) -> list[Any]:
    call = func.CallOp(function, list(args))
    texts: Any = {
        name: mlir.ir.StringAttr.get(text) for name, text in (attributes | {"inlineable": "false"}).items()
    }
    call.attributes["mhlo.frontend_attributes"] = mlir.ir.DictAttr.get(texts)
    return list(call.results)
