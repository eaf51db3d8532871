"""Programs from PyPI packages, unchanged, whose profiles shaped the rules. See ``requirements.txt``."""

import jax


def random_keys(count):
    return jax.random.split(jax.random.PRNGKey(0), count)
