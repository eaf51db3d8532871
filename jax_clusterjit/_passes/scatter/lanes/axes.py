"""Follows an axis through an equation, to show that no position along it meets another."""

import collections
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from jax.extend.core import JaxprEqn, Var

from jax_clusterjit import _compat
from jax_clusterjit._compat import Atom
from jax_clusterjit._ir.bodies import bodies
from jax_clusterjit._ir.retracing import while_operands
from jax_clusterjit._passes.scatter import cost, dataflow
from jax_clusterjit._passes.scatter.routines import short_axes
from jax_clusterjit._passes.scatter.update import UPDATES, VECTORISED, Update, dtype_of, shape_of, size_of

Lanes = Mapping[Var, int]
"""For each array that has lanes, their axis."""

# As in an einsum, axes with one label run together. An axis without one is not kept apart.
_Labelled = tuple[Atom, Iterable[Hashable | None]]

SAME_AXES = dataflow.ELEMENTWISE | {"copy", "stop_gradient", "threefry2x32"}
# These work along the axes that a parameter names, by its name.
ALONG = {
    **dict.fromkeys(dataflow.REDUCTIONS, "axes"),
    **dict.fromkeys(("cummax", "cummin", "cumprod", "cumsum", "stack", "unstack"), "axis"),
    "concatenate": "dimension",
    "rev": "dimensions",
}
# These add axes at the end, or take them from there.
LEADING = frozenset(
    {*dataflow.HASHES - {"threefry2x32"}, "bitcast_convert_type", "random_unwrap", "random_wrap"}
)
# The call of a nested `cj.jit` is not among these, since it keeps a mode of its own.
_INLINED = frozenset({"closed_call", "custom_jvp_call", "custom_vjp_call", "jit", "remat2"})
_MAX_TERMS = 16


def follow(eqn: JaxprEqn, known: Lanes) -> Lanes | None:
    """The lanes of all arrays in and around ``eqn``, given those of some, unless it mixes them.

    `kernels.is_supported` must hold for it.
    """
    count = next(shape_of(var)[axis] for var, axis in known.items())
    groups: dict[Hashable, list[tuple[Atom, int]]] = collections.defaultdict(list)
    labels_of: dict[tuple[int, int], list[Hashable]] = collections.defaultdict(list)
    for number, arrays in enumerate(_links(eqn)):
        for atom, labels in arrays:
            for axis, label in enumerate(labels):
                if shape_of(atom)[axis] == count:
                    groups[key := None if label is None else (number, label)].append((atom, axis))
                    labels_of[id(atom), axis].append(key)
    found, pending = {}, list(known.items())
    while pending:
        atom, axis = pending.pop()
        if not isinstance(atom, Var) or found.setdefault(atom, axis) != axis:
            return None
        for key in labels_of.pop((id(atom), axis), ()):
            if key is None:
                return None
            pending += groups.pop(key, ())
    return found


def named_axes(eqn: JaxprEqn) -> Sequence[int]:
    """Those of an equation in `ALONG`."""
    axes = eqn.params[ALONG[eqn.primitive.name]]
    return axes if isinstance(axes, Sequence) else [axes]


def has_few_terms(eqn: JaxprEqn) -> bool:
    """Whether a reduction or a product may be written out term by term."""
    is_plain = dtype_of(eqn.invars[0]) in VECTORISED
    return is_plain and 0 < dataflow.touched(eqn) <= _MAX_TERMS * size_of(eqn.outvars[0])


def _links(eqn: JaxprEqn) -> Iterator[Sequence[_Labelled]]:
    """Sets of arrays, each with labels of its own."""
    atoms, inner = (*eqn.invars, *eqn.outvars), bodies(eqn)
    if not inner:
        labels = _labels(eqn) if all(map(size_of, atoms)) else None
        yield _mixed(atoms) if labels is None else list(zip(atoms, labels, strict=True))
        return
    yield from _passed_through(eqn)
    for body in inner:
        yield _mixed(body.jaxpr.jaxpr.constvars)
        for step in body.jaxpr.eqns:
            yield from _links(step)


def _passed_through(eqn: JaxprEqn) -> Iterator[Sequence[_Labelled]]:
    """The operands and results of ``eqn``, each with what its bodies know it as."""
    name, inner = eqn.primitive.name, [body.jaxpr.jaxpr for body in bodies(eqn)]
    if name == "scan":
        consts, carried = _compat.scan_arity(eqn)
        given = list(zip(eqn.invars, inner[0].invars, strict=True))
        made = list(zip(eqn.outvars, inner[0].outvars, strict=True))
        yield from map(_alike, (*given, *made))
        pairs = zip(given[consts:], made[:carried], strict=False)
        yield from (_alike((first, last)) for (first, _), (last, _) in pairs)
    elif name == "while":
        cond_consts, body_consts, first = while_operands(eqn, eqn.invars)
        # Under ``vmap`` the predicate has the leading axes of every carry. Only one of them may be lanes.
        running = inner[0].outvars[0]
        if len(shape_of(running)) > 1:
            yield _mixed([running])
        yield [(atom, range(len(shape_of(running)))) for atom in (running, *first)]
        yield from map(_alike, zip([*cond_consts, *first], inner[0].invars, strict=True))
        yield from map(_alike, zip([*body_consts, *first], inner[1].invars, strict=True))
        yield from map(_alike, zip(first, inner[1].outvars, eqn.outvars, strict=True))
    elif name == "cond" or name in _INLINED:
        for jaxpr in inner:
            yield from map(_alike, zip(eqn.invars[name == "cond" :], jaxpr.invars, strict=True))
            yield from map(_alike, zip(eqn.outvars, jaxpr.outvars, strict=True))
    else:
        yield _mixed((*eqn.invars, *eqn.outvars))


def _alike(atoms: Sequence[Atom]) -> list[_Labelled]:
    """Labels from the last axis backwards. A sequence has one axis more than its element."""
    rank = min(len(shape_of(atom)) for atom in atoms)
    return [(atom, [None] * (len(shape_of(atom)) - rank) + [*range(rank)]) for atom in atoms]


def _mixed(atoms: Sequence[Atom]) -> list[_Labelled]:
    return [(atom, [None] * len(shape_of(atom))) for atom in atoms]


def _labels(eqn: JaxprEqn) -> Sequence[Iterable[Hashable | None]] | None:
    """For each operand and then each result of an equation without bodies, if it is known here."""
    name, params = eqn.primitive.name, eqn.params
    shapes = [shape_of(atom) for atom in (*eqn.invars, *eqn.outvars)]
    first, result = shapes[0], shapes[-1]

    def without(along: Sequence[int]) -> list[Sequence[int | None]]:
        rank = max(map(len, shapes))
        labels = [None if axis in along else axis for axis in range(rank)]
        others = [label for label in labels if label is not None]
        return [labels if len(shape) == rank else others[: len(shape)] for shape in shapes]

    if name in SAME_AXES:
        return [range(len(shape)) for shape in shapes]
    # XLA's library picks another zero than its loops do, and on JAX 0.10 it loses a NaN.
    if (
        name in ("reduce_max", "reduce_min")
        and dtype_of(eqn.invars[0]).kind == "f"
        and math.prod(first) >= cost.libraries.LIBRARY_ELEMENTS
    ):
        return None
    if name in ALONG:
        return without(named_axes(eqn))
    if name in ("slice", "dynamic_slice"):
        return without([axis for axis, size in enumerate(first) if size != result[axis]])
    if name == "pad":
        return without([axis for axis, widths in enumerate(params["padding_config"]) if any(widths)])
    if name == "iota":
        return without([params["dimension"]])
    if name == "broadcast_in_dim" and dataflow.keeps_order(eqn):
        return [params["broadcast_dimensions"], range(len(result))]
    if name == "transpose":
        return [range(len(first)), params["permutation"]]
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return _reshape_labels(first, result)
    if name in LEADING:
        rank = len(result) if name == "random_fold_in" else min(len(first), len(result))
        return [[axis if axis < rank else None for axis in range(len(shape))] for shape in shapes]
    if name == "dot_general" and short_axes.is_plain_product(eqn) and has_few_terms(eqn):
        return _product_labels(eqn)
    if name == "gather":
        return _indexed_labels(Update.undoing(eqn), writes=False)
    if name in UPDATES and (update := Update.of(eqn)):
        operand, indices, values = _indexed_labels(update, writes=True)
        others = [indices, values] if update.is_scatter else [values, *[()] * len(first)]
        return [operand, *others, operand]
    return None


def _reshape_labels(*shapes: Sequence[int]) -> list[list[Hashable | None]]:
    """An axis survives if it keeps its size, and as many elements come before it."""
    spans = [[(math.prod(shape[:axis]), size) for axis, size in enumerate(shape)] for shape in shapes]
    return [[span if all(span in other for other in spans) else None for span in own] for own in spans]


def _product_labels(dot: JaxprEqn) -> list[list[Hashable | None]]:
    contracted, batch = dot.params["dimension_numbers"]
    sides, free = [], []
    for side, (atom, summed, shared) in enumerate(zip(dot.invars, contracted, batch, strict=True)):
        own = {axis: (side, axis) for axis in range(len(shape_of(atom))) if axis not in (*summed, *shared)}
        labels = own | {axis: number for number, axis in enumerate(shared)}
        sides.append([labels.get(axis) for axis in range(len(shape_of(atom)))])
        free += own.values()
    return [*sides, [*range(len(batch[0])), *free]]


def _indexed_labels(update: Update, writes: bool) -> list[list[Hashable | None]]:
    """Those of the array, the indices and the values. Lanes may read one table, but not write one."""
    whole = {axis: own for axis, own in update.window_axes.items() if axis not in update.moving_axes}
    in_operand = whole | {axis: update.batch_axes[lane] for axis, lane in update.lanes.items()}
    kept = {*in_operand.values(), *(() if writes else update.batch_axes)}
    return [
        [in_operand.get(axis) for axis in range(len(update.shape))],
        [*(own if own in kept else None for own in update.batch_axes), None],
        [own if own in kept else None for own in range(len(shape_of(update.values)))],
    ]
