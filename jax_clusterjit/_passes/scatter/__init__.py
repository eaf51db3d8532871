"""Strength reduction of scatters, ``dynamic_update_slice`` and the slow routines around them."""

from jax_clusterjit._passes.scatter.log import Log, Rewrite, Skipped
from jax_clusterjit._passes.scatter.schedule import POOLING, SUBJECTS, Pass, has_subject, passes, subjects
from jax_clusterjit._passes.scatter.update import SCATTERS, UPDATES

__all__ = [
    "POOLING",
    "SCATTERS",
    "SUBJECTS",
    "UPDATES",
    "Log",
    "Pass",
    "Rewrite",
    "Skipped",
    "has_subject",
    "passes",
    "subjects",
]
