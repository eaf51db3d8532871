"""What best-effort execution must know of JAX's private modules and of its transformations."""

from typing import Any

from jax_clusterjit._compat.private import ad, batching, core

# Where the functions of ``jax.numpy``, ``jax.lax`` and the like are defined.
ARRAY_MODULES = tuple(
    f"jax._src.{name}"
    for name in ("image", "lax", "nn", "numpy", "ops", "random", "scipy", "third_party.scipy")
)

# Their functions act only on and through their arguments.
PURE_MODULES = (
    *(f"jax._src.{name}" for name in ("ad_checkpoint", "custom_derivatives", "flatten_util")),
    *(f"jax._src.{name}" for name in ("source_info_util", "traceback_util", "tree", "tree_util")),
)

TRANSFORMING_TRACERS = frozenset({ad.JVPTracer, ad.LinearizeTracer, batching.BatchTracer})


def is_transforming() -> bool:
    """Whether operations run at once, but through derivatives or ``vmap``."""
    trace: Any = core.trace_ctx.trace
    while type(trace) in (ad.JVPTrace, ad.LinearizeTrace, batching.BatchTrace):
        trace = trace.parent_trace
    return trace is core.eval_trace and trace is not core.trace_ctx.trace
