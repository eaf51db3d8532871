"""An identity that XLA neither fuses across nor reorders.

On JAX 0.10 it gives a buffer a second name, and XLA checks only the later name before it lets a loop
overwrite it. So no loop may read a fence's result elementwise and its operand in another order.
"""

import functools
from typing import Any

from jax import Array
from jax.extend.core import JaxprEqn, Primitive

from jax_clusterjit import _compat
from jax_clusterjit._ir import Replacement

fence_p = Primitive("fence")
fence_p.multiple_results = True
fence_p.def_impl(lambda *arrays: arrays)
fence_p.def_abstract_eval(lambda *avals: avals)
_compat.lower_as_fusion_barrier(fence_p)


def fence(array: Array) -> Array:
    """``array``, held in memory."""
    return fence_p.bind(array)[0]


def hidden(constant: Any, beside: Array) -> Array:
    """``constant``, unknown to XLA, which would drop an addition to 0.0 and so keep a -0.0.

    It folds a fence of constants alone, so this one also takes the array ``beside``.
    """
    return fence_p.bind(constant, beside)[0]


def fenced(replacement: Replacement) -> Replacement:
    """``replacement``, with its result held in memory."""
    compute: Any = replacement.compute
    return Replacement(lambda *operands: fence(compute(*operands)), replacement.operands)


def unchanged(eqn: JaxprEqn) -> Replacement:
    """An equation without bodies, as its own replacement."""
    return Replacement(functools.partial(eqn.primitive.bind, **eqn.params), eqn.invars)
