"""The cost model: how long XLA takes for an update, before and after each rewrite.

Times are nanoseconds, fitted to ``benchmarks/sweep.py``. Only their ratios matter. `gpu` and `gpu_loops`
are for an H100, and the other modules for two x86 cores.
"""

from jax_clusterjit._passes.scatter.cost import (
    chains,
    gpu,
    gpu_loops,
    holding,
    lanes,
    libraries,
    loops,
    marks,
    prefix_sums,
    sorts,
    stencils,
    updates,
    windows,
)
from jax_clusterjit._passes.scatter.cost.machine import Estimate, even_length, is_tiny, trips

MARGIN = 1.2  # The speed-up that an estimate must promise.
MEMORY_SLACK = 0.1  # The share of the memory in use that a rewrite may add.
HANDOFF = 5000.0  # To wake another thread, which XLA does for all but the smallest programs.

__all__ = [
    "HANDOFF",
    "MARGIN",
    "MEMORY_SLACK",
    "Estimate",
    "chains",
    "even_length",
    "gpu",
    "gpu_loops",
    "holding",
    "is_tiny",
    "lanes",
    "libraries",
    "loops",
    "marks",
    "prefix_sums",
    "sorts",
    "stencils",
    "trips",
    "updates",
    "windows",
]
