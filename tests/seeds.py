"""Seeds for generated programs. Each JAX version gets its own, so CI tries three times as many."""

import os

import jax


def seeds(usual):
    """With ``SEEDS=10``, ten times the ``usual`` number."""
    first = 1200 * (jax.__version_info__[1] - 10)
    return range(first, first + usual * int(os.environ.get("SEEDS", 1)))
