"""Programs from PyPI packages, chosen by their source and their profile under ``jax.jit`` alone."""
