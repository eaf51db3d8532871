"""Best-effort execution: compiles the stretches of a function that can be compiled.

The user's Python runs on every call. Its JAX operations give stand-ins (`lazy`) and go on a `tape`, which
a `session` runs as one cluster when Python needs a value; `plans` says whether it is compiled. Over that
base lie the layers that record more, or faster:

- `rewriter` (or `bytecode`, without source) routes a function's work through `calls` and `operators`.
- `memo` records a pure function as one operation, keyed by a `description` of all that it can reach.
- `blocks` hands `memo` each straight run of statements as such a function.
- `masks` keeps ``x[mask]`` at a static size.
- `loops` runs whole iterations of a pure loop inside XLA.
"""

from jax_clusterjit._clustering.best_effort import BestEffort
from jax_clusterjit._clustering.deferral.session import Layers
from jax_clusterjit._clustering.observer import Cluster

__all__ = ["BestEffort", "Cluster", "Layers"]
