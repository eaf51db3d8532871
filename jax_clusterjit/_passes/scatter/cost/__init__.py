"""The cost model: how long XLA's CPU back end takes for an update, before and after each rewrite.

Times are nanoseconds, fitted to ``benchmarks/sweep.py`` on two x86 cores. Only their ratios matter.
No other platform has been measured, so there only `portable` estimates count.
"""

from jax_clusterjit._passes.scatter.cost import chains, loops, updates
from jax_clusterjit._passes.scatter.cost.machine import Estimate, is_tiny, trips

MARGIN = 1.2  # The speed-up that an estimate must promise.
MEMORY_SLACK = 0.1  # The share of the memory in use that a rewrite may add.
HANDOFF = 5000.0  # To wake another thread, which XLA does for all but the smallest programs.

__all__ = ["HANDOFF", "MARGIN", "MEMORY_SLACK", "Estimate", "chains", "is_tiny", "loops", "trips", "updates"]
