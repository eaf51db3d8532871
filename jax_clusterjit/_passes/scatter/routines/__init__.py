"""Operations for which XLA's CPU back end has a slow, general routine, and what replaces each."""

from collections.abc import Callable, Mapping

from jax.extend.core import JaxprEqn

from jax_clusterjit._ir import Context, Replacement
from jax_clusterjit._passes.scatter.judge import Judge
from jax_clusterjit._passes.scatter.routines import (
    convolutions,
    extremes,
    hashes,
    pooling,
    prefix_sums,
    sorts,
)
from jax_clusterjit._passes.scatter.update import has_static_shape, size_of

Table = Mapping[str, Callable[[JaxprEqn, Context, Judge], Replacement | None]]

# What replaces these may go into a loop that becomes one kernel.
ANYWHERE: Table = {
    **dict.fromkeys(("random_bits", "random_fold_in", "random_split"), hashes.unroll_hash),
    **dict.fromkeys(("argmax", "argmin"), extremes.hold_scores),
    "conv_general_dilated": convolutions.replace_convolution,
    "select_and_scatter_add": pooling.select_the_winners,
    **dict.fromkeys(pooling.REDUCTIONS, pooling.window_to_shifts),
}
# These are left as they are in a loop that has become one kernel.
OUTSIDE_KERNELS: Table = {"cumsum": prefix_sums.cumsum_in_blocks, "sort": sorts.sort_plainly}
SUBJECTS = frozenset({*ANYWHERE, *OUTSIDE_KERNELS})

_MIN_ELEMENTS = 64


def is_subject(eqn: JaxprEqn) -> bool:
    """Whether ``eqn`` is reason enough to run the passes."""
    return eqn.primitive.name in SUBJECTS and max(_sizes(eqn)) >= _MIN_ELEMENTS


def replace(table: Table, eqn: JaxprEqn, context: Context, judge: Judge) -> Replacement | None:
    rule = table.get(eqn.primitive.name)
    return rule(eqn, context, judge) if rule and min(_sizes(eqn)) and not eqn.ctx.xla_metadata else None


def _sizes(eqn: JaxprEqn) -> list[int]:
    return [size_of(atom) if has_static_shape(atom) else 0 for atom in (*eqn.invars, *eqn.outvars)]
