"""Best-effort execution: compiles the stretches of a function that can be compiled.

The user's Python runs on every call. From the base up:

- `deferral`: operations give stand-ins and go on a tape, which runs as one cluster when a value is needed.
- `memo` records a pure call as one operation, keyed by a description of all that it can reach.
- `masks` keeps ``x[mask]`` at a static size, and `operators` has the forms of array operators that record.
- `loops` runs whole iterations of a loop inside XLA.
- `rewriting` routes the user's code through those layers, with `source` and `variables` to read it.
"""

from jax_clusterjit._clustering.best_effort import BestEffort
from jax_clusterjit._clustering.deferral.session import Layers
from jax_clusterjit._clustering.observer import Cluster

__all__ = ["BestEffort", "Cluster", "Layers"]
