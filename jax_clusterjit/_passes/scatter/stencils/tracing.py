"""Follows an array back through its equations, and decides which of them go into its stencil."""

import heapq
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from jax_clusterjit._compat import Atom
from jax_clusterjit._ir import Context
from jax_clusterjit._ir.context import is_plain_array
from jax_clusterjit._passes.scatter import dataflow, regions
from jax_clusterjit._passes.scatter.regions import Box
from jax_clusterjit._passes.scatter.stencils.terms import LAYERED, Place, Stencil, Term, View, is_thin
from jax_clusterjit._passes.scatter.update import UPDATES, Update, dtype_of, shape_of, size_of

_MAX_TERMS = 512
_MAX_PARTS = 3
_MAX_ELEMENTS = 1 << 30  # The indices have 32 bits.
_MAX_REPEATED = 20  # Operations for each element, which cost about as much as a pass over memory.


class _Layer(NamedTuple):
    """An operand that fills ``box`` of a result, whose axes ``axes`` gives for its own."""

    atom: Atom
    box: Box
    axes: Sequence[int | None]


def trace(root: Atom, held: Container[int], context: Context) -> Stencil:
    """The stencil that ends in ``root``. ``held`` identifies arrays in memory."""
    grid = tuple(map(range, shape_of(root)))
    terms: dict[int, dict[View, Term]] = {}
    pending: list[tuple[int, int, Atom]] = []

    def request(atom: Atom, view: Sequence[Place], needed: Box) -> Term:
        view = tuple(p if n > 1 else Place(None, 0) for p, n in zip(view, shape_of(atom), strict=True))
        if id(atom) not in terms:
            eqn = context.producer(atom)
            heapq.heappush(pending, (-context.position(eqn) if eqn else 1, len(terms), atom))
        term = terms.setdefault(id(atom), {}).setdefault(view, Term(atom, view, needed))
        term.needed = regions.hull(term.needed, needed)
        return term

    request(root, [Place(axis, 0) for axis in range(len(grid))], grid)
    found: list[Term] = []
    private: set[int] = set()  # The equations that serve this stencil alone.
    while pending:  # The latest first, so that all of its views are known.
        *_, atom = heapq.heappop(pending)
        eqn, views = context.producer(atom), terms[id(atom)].values()
        found += views
        if len(found) > _MAX_TERMS or not (eqn and is_liftable(eqn, context)) or _skips_elements(eqn, views):
            continue
        is_shared = atom is not root and (
            context.is_output(atom) or not private.issuperset(map(id, context.consumers(atom)))
        )
        if atom is not root and id(atom) in held:
            continue
        operands = {term: _parts(eqn, term, context) for term in views}
        # A view of a write that misses its box, as one colour of a checkerboard does, computes nothing.
        misses = sum(len(parts) == 1 and parts[0][0] is eqn.invars[0] for parts in operands.values())
        repeats = max(1, len(views) - misses * (eqn.primitive.name in UPDATES))
        if atom is not root and not _is_inlined(eqn, repeats, is_shared, root, context):
            continue
        if not is_shared:
            private.add(id(eqn))
        for term, parts in operands.items():
            term.eqn, term.operands = eqn, [request(*part) for part in parts]
            term.boxes = [box for *_, box in parts[1:]] if eqn.primitive.name in LAYERED else []
    return Stencil(found[::-1])


def is_liftable(eqn: JaxprEqn, context: Context) -> bool:
    """Whether each element of the result comes from those at fixed offsets in the operands."""
    return context.remember((is_liftable, eqn), lambda: _is_liftable(eqn, context))


def _is_liftable(eqn: JaxprEqn, context: Context) -> bool:
    atoms, name = (*eqn.invars, *eqn.outvars), eqn.primitive.name
    if eqn.ctx.xla_metadata or not all(map(_is_vectorised, atoms)) or not size_of(atoms[-1]):
        return False
    # XLA multiplies by the reciprocal of a constant, but would divide by one behind a fence.
    if name == "div" and dataflow.is_float_table(dataflow.unbroadcast(eqn.invars[1], context)[0], context):
        return False
    if name in LAYERED:
        return _layers(eqn, context) is not None
    return name in dataflow.ELEMENTWISE or name == "slice" or _reshaped(eqn) is not None


def _is_vectorised(atom: Atom) -> bool:
    if not is_plain_array(atom.aval) or size_of(atom) >= _MAX_ELEMENTS:
        return False
    return dtype_of(atom).kind in "biu" or dtype_of(atom).name in ("float32", "float64")


def _skips_elements(eqn: JaxprEqn, terms: Iterable[Term]) -> bool:
    """Whether ``eqn`` is a slice whose operand is finer than the grid."""
    box = regions.box_read(eqn) or ()
    pairs = (pair for term in terms for pair in zip(term.view, box, strict=False))
    return any(place.axis is not None and place.step % span.step for place, span in pairs)


def _is_inlined(eqn: JaxprEqn, views: int, is_shared: bool, root: Atom, context: Context) -> bool:
    """Whether to compute ``eqn`` at each of its views, or else once, into memory."""
    name, result = eqn.primitive.name, eqn.outvars[0]
    if name not in LAYERED | dataflow.ELEMENTWISE:
        return True
    if is_thin(result, root):
        return False
    if views == 1 and not is_shared:
        return True
    behind = {id(e): e for atom in eqn.invars for e in dataflow.expression(atom, None, context).eqns}
    eqns = [eqn, *behind.values()]
    # XLA holds these for their other readers anyway.
    if is_shared and (
        not dataflow.has_only_readers(result, dataflow.FUSIBLE | UPDATES, context)
        or any(other.primitive.name in LAYERED for other in eqns)
    ):
        return False
    return (views - 1 + is_shared) * sum(map(dataflow.weight, eqns)) <= _MAX_REPEATED


def _parts(eqn: JaxprEqn, term: Term, context: Context) -> list[tuple[Atom, Sequence[Place], Box]]:
    """The operands that ``term`` needs, each with its view and where it is needed."""
    if eqn.primitive.name in dataflow.ELEMENTWISE:
        return [(atom, term.view if shape_of(atom) else (), term.needed) for atom in eqn.invars]
    if box := regions.box_read(eqn):
        return [(eqn.invars[0], list(map(Place.out_of, term.view, box)), term.needed)]
    update, parts = Update.of(eqn), []
    for atom, box, axes in _layers(eqn, context) or filter(None, [_reshaped(eqn)]):
        view = [Place(None, 0) if axis is None else term.view[axis].into(box[axis]) for axis in axes]
        needed = _within(box, term)
        if needed == term.needed and (update is None or update.is_set):
            parts.clear()
        if needed is not None:
            parts.append((atom, view, needed))
    return parts


def _within(box: Box, term: Term) -> Box | None:
    """The part of the grid, if any, where ``term`` is needed and its index lies in ``box``."""
    spans = list(term.needed)
    for (axis, offset, step), span in zip(term.view, box, strict=True):
        if axis is not None:
            on_grid = range(span[0] * step - offset, span[-1] * step - offset + 1, span.step * step)
            spans[axis] = regions.overlap(spans[axis], on_grid)
        elif offset not in span:
            return None
    return tuple(spans) if all(spans) else None


def _reshaped(eqn: JaxprEqn) -> _Layer | None:
    """The operand of an equation that adds or drops axes, and keeps the others as they are."""
    name = eqn.primitive.name
    if name not in dataflow.RESHAPES or not dataflow.keeps_order(eqn):
        return None
    whole = tuple(map(range, shape_of(eqn.outvars[0])))
    if name == "broadcast_in_dim":
        return _Layer(eqn.invars[0], whole, list(map(int, eqn.params["broadcast_dimensions"])))
    return _aligned(eqn.invars[0], whole)


def _aligned(atom: Atom, box: Box) -> _Layer | None:
    """``atom`` in ``box``, if their shapes differ only by axes of length one."""
    if [size for size in shape_of(atom) if size > 1] != [size for size in regions.sizes(box) if size > 1]:
        return None
    axes = (axis for axis, span in enumerate(box) if len(span) > 1)
    return _Layer(atom, box, [next(axes) if size > 1 else None for size in shape_of(atom)])


def _layers(eqn: JaxprEqn, context: Context) -> list[_Layer] | None:
    """The operands of a layered equation, of which a later one covers or updates an earlier one."""
    name, whole = eqn.primitive.name, tuple(map(range, shape_of(eqn.outvars[0])))
    axes = range(len(whole))
    if name == "pad" and size_of(eqn.invars[0]):
        pairs = zip(eqn.params["padding_config"], shape_of(eqn.invars[0]), strict=True)
        box = tuple(range(low, low + size * (gap + 1), gap + 1) for (low, _, gap), size in pairs)
        return [_Layer(eqn.invars[1], whole, ()), _Layer(eqn.invars[0], box, axes)]
    if name == "concatenate" and len(parts := list(filter(size_of, eqn.invars))) <= _MAX_PARTS:
        layers, axis, start = [], eqn.params["dimension"], 0
        for atom in parts:
            span = range(start, start := start + shape_of(atom)[axis])
            layers.append(_Layer(atom, (*whole[:axis], span, *whole[axis + 1 :]), axes))
        return layers
    update = Update.of(eqn)
    if not update or (name == "scatter" and not update.is_set):
        return None
    write = regions.locate(update, context)
    values = _aligned(update.values, write.box) if write and write.is_in_order else None
    return values and [_Layer(update.operand, whole, axes), values]
