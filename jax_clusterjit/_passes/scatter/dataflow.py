"""How values flow around an update, as far as that decides what XLA can fuse or do in place."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Literal

from jax_clusterjit import _compat, _numpy
from jax_clusterjit._compat import Atom
from jax_clusterjit._ir import Context
from jax_clusterjit._ir.bodies import LOOPS, bodies
from jax_clusterjit._passes.scatter.update import UPDATES, dtype_of, has_static_shape, shape_of, size_of

ELEMENTWISE = _numpy.names_with(_numpy.Trait.ELEMENTWISE) | {"pvary"}
RESHAPES = frozenset({"broadcast_in_dim", "reshape", "squeeze"})
ALIASES = frozenset({"fence", "reshape"})  # The result has the buffer of the operand.
READS = frozenset({"slice", "dynamic_slice", "gather"})
FUSIBLE = (
    ELEMENTWISE
    | RESHAPES
    | READS
    | {"concatenate", "empty", "iota", "pad", "rev", "stack", "threefry_rounds", "transpose"}
)

REDUCTIONS = frozenset(
    {"argmax", "argmin", "reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_prod", "reduce_sum"}
)
# On CPU, JAX lowers each of these to a loop over the rounds of a hash function.
HASHES = frozenset({"random_bits", "random_fold_in", "random_split", "threefry2x32"})

# A loop is not vectorised if it has irregular reads and a branch or a transcendental function.
IRREGULAR = frozenset({"gather", "transpose"})
TRANSCENDENTAL = frozenset(
    {
        "atan2",
        "cbrt",
        "cos",
        "erf",
        "exp",
        "exp2",
        "expm1",
        "log",
        "log1p",
        "logistic",
        "pow",
        "sin",
        "tan",
        "tanh",
    }
)

# Searches stop after this many equations, which keeps the passes linear in the program's size.
HORIZON = 96


class Expression(NamedTuple):
    """The equations that XLA would fuse into the computation of a value."""

    # Those that make more than one element.
    eqns: list[JaxprEqn]
    arithmetic: int
    # Those that read the array which the value is then written into.
    self_reads: list[JaxprEqn]


def expression(atom: Atom, target: Atom | None, context: Context) -> Expression:
    """The expression behind ``atom``, which is written into ``target``."""
    eqns = list(_fused_producers(atom, target, context))
    full = [eqn for eqn in eqns if has_static_shape(eqn.outvars[0]) and size_of(eqn.outvars[0]) > 1]
    arithmetic = sum(eqn.primitive.name in ELEMENTWISE for eqn in full)
    self_reads = [eqn for eqn in eqns if any(a is target for a in eqn.invars)]
    return Expression(full, arithmetic, self_reads)


def _fused_producers(atom: Atom, stop: Atom | None, context: Context) -> Iterator[JaxprEqn]:
    pending, seen = [atom], {id(atom), id(stop)}
    while pending and len(seen) < HORIZON:
        eqn = context.producer(pending.pop(0))
        if eqn and eqn.primitive.name in FUSIBLE:
            yield eqn
            unseen = {id(a): a for a in eqn.invars if id(a) not in seen and not isinstance(a, Literal)}
            pending += unseen.values()
            seen.update(unseen)


def fuses_badly(atom: Atom, context: Context, outputs_may_fuse: bool) -> bool:
    """Whether XLA, fusing ``atom`` into its readers, might compute it twice or stop vectorising them."""
    for _ in range(HORIZON):
        readers = context.consumers(atom)
        if len({id(eqn) for eqn in readers}) + context.is_output(atom) > 1:
            return True
        if context.is_output(atom):
            return outputs_may_fuse
        if not readers or readers[0].primitive.name not in FUSIBLE:
            return False
        result = readers[0].outvars[0]
        if not has_static_shape(result) or size_of(result) > size_of(atom):
            return True
        if readers[0].primitive.name in IRREGULAR | TRANSCENDENTAL:
            return True
        atom = result
    return False


def touched(eqn: JaxprEqn) -> int:
    """The most elements of one array that an equation without bodies reads or writes, if in place."""
    if eqn.primitive.name in UPDATES:
        return max(map(size_of, eqn.invars[1:]))
    if eqn.primitive.name == "dot_general":  # The terms of its sums.
        (contracted, _), _ = eqn.params["dimension_numbers"]
        return size_of(eqn.outvars[0]) * math.prod(shape_of(eqn.invars[0])[axis] for axis in contracted)
    if eqn.primitive.name == "sort":  # Its pairs.
        return size_of(eqn.invars[0]) * shape_of(eqn.invars[0])[eqn.params["dimension"]]
    return max(map(size_of, eqn.outvars if eqn.primitive.name in READS else (*eqn.invars, *eqn.outvars)))


def is_fused_away(eqn: JaxprEqn, context: Context) -> bool:
    """Whether XLA is likely to compute ``eqn`` within the kernels of its readers."""
    if eqn.primitive.name not in FUSIBLE or context.is_output(result := eqn.outvars[0]):
        return False
    readers = context.consumers(result)
    if eqn.primitive.name in TRANSCENDENTAL | {"div"} and len(readers) > 1:
        return False
    return not any(_is_written_by(result, reader) for reader in readers)


def keeps_order(eqn: JaxprEqn) -> bool:
    """Whether ``eqn`` only changes a shape. A reshape or a broadcast can transpose as well."""
    axes = list(eqn.params.get("dimensions") or eqn.params.get("broadcast_dimensions", ()))
    return eqn.primitive.name in RESHAPES and axes == sorted(axes)


def weight(eqn: JaxprEqn) -> int:
    """The time of an equation within a fused loop, in additions."""
    name = eqn.primitive.name
    if name in RESHAPES or name == "slice":
        return 0
    return 12 if name in TRANSCENDENTAL else 4 if name in ("div", "rem", "rsqrt", "sqrt") else 1


def kernel_count(atom: Atom, context: Context) -> int:
    """In how many kernels XLA would compute ``atom``, if it repeats that for each reader."""
    pending, seen, kernels = list(context.consumers(atom)), set(), int(context.is_output(atom))
    while pending and len(seen) < HORIZON:
        if id(eqn := pending.pop()) not in seen:
            seen.add(id(eqn))
            is_fused = is_fused_away(eqn, context)
            kernels += not is_fused
            pending += context.consumers(eqn.outvars[0]) if is_fused else ()
    return kernels


def ends_in_costly_step(atom: Atom, context: Context) -> bool:
    """Whether ``atom`` goes only into a division or the like, which XLA computes before any broadcast."""
    size = size_of(atom)
    for _ in range(HORIZON):
        if not (context.is_used_once(atom) and has_one_reader(atom, ELEMENTWISE | RESHAPES, context)):
            break
        (reader,) = context.consumers(atom)
        if reader.primitive.name == "div" and reader.invars[1] is atom:  # It takes the reciprocal first.
            return True
        if size_of(reader.outvars[0]) > size and reader.primitive.name not in RESHAPES:
            break
        if weight(reader) > 1:
            return True
        atom = reader.outvars[0]
    return False


def last_updated(atom: Atom, context: Context) -> Atom:
    """What ``atom`` becomes after the updates, if any, of which each is the only use of its operand."""
    for _ in range(HORIZON):
        readers = context.consumers(atom)
        if not (readers and context.is_used_once(atom) and _is_written_by(atom, readers[0])):
            break
        atom = readers[0].outvars[0]
    return atom


def is_fused_into_reader(atom: Atom, context: Context) -> bool:
    """Whether ``atom``, after any further updates, goes only into a loop that passes over it anyway."""
    return has_one_reader(last_updated(atom, context), FUSIBLE | REDUCTIONS, context)


def has_one_reader(atom: Atom, names: frozenset[str], context: Context) -> bool:
    """Whether the one use of ``atom`` is by an equation with one of these names."""
    return len(set(map(id, context.consumers(atom)))) == 1 and has_only_readers(atom, names, context)


def has_only_readers(atom: Atom, names: frozenset[str], context: Context) -> bool:
    """Whether every use of ``atom`` is by an equation with one of these names."""
    return not context.is_output(atom) and all(eqn.primitive.name in names for eqn in context.consumers(atom))


def _is_written_by(atom: Atom, eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in UPDATES and eqn.invars[0] is atom


def is_small_reader(eqn: JaxprEqn, array: Atom) -> bool:
    """Whether holding the results of ``eqn`` costs much less than copying the array that it reads."""
    results = eqn.outvars
    if eqn.effects or not all(map(has_static_shape, results)) or eqn.primitive.name in UPDATES:
        return False
    return bool(results) and 4 * sum(map(size_of, results)) <= size_of(array)


def carry_number(atom: Atom, context: Context) -> int | None:
    """Which of its loop's carried values the input ``atom`` is."""
    loop, number = context.caller, context.input_number(atom)
    if loop is None or number is None or loop.primitive.name not in LOOPS:
        return None
    number -= len(context.invariants)
    return number if 0 <= number < len(first_carries(loop)) else None


def inputs_behind(atom: Atom, context: Context) -> set[int | None]:
    """The program's inputs that ``atom`` comes from, element by element. None stands for anything else."""
    found: set[int | None] = set()
    pending, seen = [(atom, context)], set()
    while pending and None not in found:
        atom, context = pending.pop()
        if id(atom) in seen or size_of(strip(atom, RESHAPES, context)) == 1:
            continue
        seen.add(id(atom))
        eqn, carry = context.producer(atom), carry_number(atom, context)
        if eqn:
            operands = [a for a in _aligned_operands(eqn, atom) if shape_of(a)]
            if len(seen) > 4 * HORIZON or {*map(shape_of, operands)} != {shape_of(atom)}:
                found.add(None)
            pending += [(operand, context) for operand in operands]
        elif context.parent is None:
            found.add(context.input_number(atom))
        elif context.caller and carry is not None:
            pending.append((first_carries(context.caller)[carry], context.parent))
        elif (outer := context.outer(atom)) is not None:
            pending.append((outer, context.parent))
        else:
            found.add(None)
    return found


def _aligned_operands(eqn: JaxprEqn, result: Atom) -> Sequence[Atom]:
    name = eqn.primitive.name
    if name in LOOPS:
        return [first for first, last in zip(first_carries(eqn), eqn.outvars, strict=False) if last is result]
    return eqn.invars[:1] if name in UPDATES else eqn.invars if name in ELEMENTWISE else ()


def carries(loop: JaxprEqn) -> list[tuple[Atom, Atom]]:
    """Each carried value, before and after a step."""
    body = bodies(loop)[-1]
    inputs = body.jaxpr.jaxpr.invars[len(body.invariants) :][: len(first_carries(loop))]
    return list(zip(inputs, body.jaxpr.jaxpr.outvars, strict=False))


def buffers_in_turn(carried: Sequence[tuple[Atom, Atom]]) -> int:
    """Two serve a stencil, and three a scheme that hands one carry on to another, such as leapfrog."""
    olds = {id(old) for old, _ in carried}
    return 3 if any(new is not old and id(new) in olds and shape_of(new) for old, new in carried) else 2


def first_carries(loop: JaxprEqn) -> Sequence[Atom]:
    if loop.primitive.name == "while":
        return loop.invars[len(loop.invars) - len(loop.outvars) :]
    consts, carried = _compat.scan_arity(loop)
    return loop.invars[consts : consts + carried]


def enclosing(context: Context | None) -> Iterator[JaxprEqn]:
    """The equations around a jaxpr, from the inside out."""
    while context and context.caller:
        yield context.caller
        context = context.parent


def strip(atom: Atom, names: frozenset[str], context: Context) -> Atom:
    """The value from which ``atom`` is made by primitives with these names alone."""
    while (eqn := context.producer(atom)) and eqn.primitive.name in names:
        atom = eqn.invars[eqn.outvars.index(atom)]  # pyright: ignore[reportArgumentType]
    return atom


def unbroadcast(atom: Atom, context: Context) -> tuple[Atom, dict[int, int]]:
    """The array before any broadcast, and for each axis along which ``atom`` varies, its own axis."""
    axes = {axis: axis for axis in _long_axes(atom)}
    while (eqn := context.producer(atom)) and eqn.primitive.name in RESHAPES | {"pvary"}:
        source, inners = eqn.invars[0], _long_axes(eqn.invars[0])
        if eqn.primitive.name == "broadcast_in_dim":
            outers = [int(eqn.params["broadcast_dimensions"][inner]) for inner in inners]
        elif (eqn.primitive.name == "pvary" or keeps_order(eqn)) and extents(source) == extents(atom):
            outers = _long_axes(atom)
        else:
            break
        kept = dict(zip(outers, inners, strict=True))
        atom, axes = source, {axis: kept[own] for axis, own in axes.items() if own in kept}
    return atom, axes


def _long_axes(atom: Atom) -> list[int]:
    return [axis for axis, size in enumerate(shape_of(atom)) if size != 1]


def extents(atom: Atom) -> list[int]:
    """The shape without its axes of size one."""
    return [size for size in shape_of(atom) if size != 1]


def is_float_table(atom: Atom, context: Context) -> bool:
    """Whether ``atom`` is a constant of floats that are not one broadcast scalar."""
    is_floats = context.is_constant(atom) and dtype_of(atom).kind == "f"
    return is_floats and uniform_value(atom, context) is None


def uniform_value(atom: Atom, context: Context) -> complex | None:
    """The constant that every element of ``atom`` equals, where it is a broadcast scalar."""
    scalar = strip(atom, RESHAPES | {"pvary"}, context)
    if (outer := context.outer(scalar)) is not None and context.parent:
        return uniform_value(outer, context.parent)
    if not has_static_shape(scalar) or size_of(scalar) != 1:
        return None
    value = context.constant(scalar)
    return None if value is None else complex(value.item())
