"""A chain of elementwise operations as one primitive, which only the interpreter sees."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Literal, Primitive

from jax_clusterjit._numpy import arrays
from jax_clusterjit._numpy.table import Kernel, Op, Trait, kernel, register

# The elements of a block. A few such arrays fit in the processor's cache.
BLOCK = 1 << 18

blocked_p = Primitive("blocked")
blocked_p.multiple_results = True
blocked_p.def_abstract_eval(lambda *_, chain: chain.out_avals)


def _blocked(op: Op, *, chain: Any) -> Kernel:
    run = _on_one_block(chain.jaxpr, is_in_place=op.into is not None)

    def each_block(*xs: Any) -> list[np.ndarray]:
        full = [x for x in xs if x.shape == op.shape]
        is_transposed = full and len(op.shape) > 1 and all(x.flags.f_contiguous for x in full)
        flip, shape = (np.transpose, op.shape[::-1]) if is_transposed else (np.asarray, op.shape)
        results = [
            arrays.empty(shape, result.dtype) if number or op.into is None else flip(xs[op.into])
            for number, result in enumerate(op.results)
        ]
        xs = tuple(x if x.shape in ((), shape) else np.broadcast_to(x, shape) for x in map(flip, xs))
        for block in arrays.blocks(shape, BLOCK):
            run([x[block] if x.ndim else x for x in xs], [result[block] for result in results])
        return list(map(flip, results))

    return each_block


def _on_one_block(chain: Any, is_in_place: bool) -> Callable[[list[Any], Sequence[Any]], None]:
    """A function that fills blocks of the results from blocks of the operands."""
    literals = [atom for eqn in chain.eqns for atom in eqn.invars if isinstance(atom, Literal)]
    constants = [np.asarray(atom.val, atom.aval.dtype) for atom in literals]  # pyright: ignore[reportAttributeAccessIssue]
    # The values of a run are in one list: the blocks of the results come first, and new values last.
    named = (*chain.invars, *literals, *(eqn.outvars[0] for eqn in chain.eqns))
    slots = {id(atom): slot for slot, atom in enumerate(named, len(chain.outvars))}
    last_readers = {id(atom): eqn for eqn in chain.eqns for atom in eqn.invars}
    temporaries = {id(eqn.outvars[0]) for eqn in chain.eqns} - set(map(id, chain.outvars))
    steps, outputs = [], [slots[id(var)] for var in chain.outvars]
    for eqn in chain.eqns:
        step, (result,), target = kernel(eqn, shape=(2,)), eqn.outvars, None
        spent = [atom for atom in eqn.invars if id(atom) in temporaries and last_readers[id(atom)] is eqn]
        # Another kernel that takes ``out`` is free to ignore it.
        if isinstance(step, np.ufunc) or "out" in (getattr(step, "__kwdefaults__", None) or ()):
            target = next((slots[id(atom)] for atom in spent if atom.aval.dtype == result.aval.dtype), None)
            # The first result may lie where an operand does, so nothing may be read after it is written.
            if result in chain.outvars and not (
                is_in_place and result is chain.outvars[0] and eqn is not chain.eqns[-1]
            ):
                target = chain.outvars.index(result)
        steps.append(
            (step, [slots[id(atom)] for atom in eqn.invars], target, [slots[id(atom)] for atom in spent])
        )

    def run(operands: list[Any], results: Sequence[Any]) -> None:
        values = [*results, *operands, *constants]
        for step, read, target, spent in steps:
            given = [values[slot] for slot in read]
            values.append(step(*given) if target is None else step(*given, out=values[target]))
            for slot in spent:
                values[slot] = None
        for result, slot in zip(results, outputs, strict=True):
            if values[slot] is not result:
                result[...] = values[slot]

    return run


register({"blocked": _blocked}, Trait.ALLOCATES | Trait.NARROW)
