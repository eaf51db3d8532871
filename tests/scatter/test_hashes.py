"""Random bits and keys without JAX's loop over the rounds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from tests.scatter.support import rules

KEY = random.PRNGKey(7)
KEYS = np.asarray(random.split(KEY, 128))
DRAWS = {
    "uniform": (lambda key: random.uniform(key, (31, 71)), KEY),
    "bytes": (lambda key: random.bits(key, (2000,), jnp.uint8), KEY),
    "a few for each lane": (jax.vmap(lambda key: random.randint(key, (3,), 0, 9)), KEYS),
    "one for each lane": (jax.vmap(jax.vmap(random.bits)), KEYS.reshape(8, 16, 2)),
    "many for each lane": (jax.vmap(lambda key: random.bits(key, (5, 8))), KEYS),
    "split": (lambda key: random.split(key, (20, 30)), KEY),
    "split in each lane": (jax.vmap(random.split), KEYS),
    "fold in numbers": (lambda key: jax.vmap(random.fold_in, (None, 0))(key, jnp.arange(-99, 99)), KEY),
    "fold into keys": (lambda keys: jax.vmap(random.fold_in, (0, None))(keys, 3), KEYS),
    "fold into all pairs": (
        lambda keys: jax.vmap(lambda key: jax.vmap(random.fold_in, (None, 0))(key, jnp.arange(3)))(keys),
        KEYS,
    ),
}


@pytest.mark.parametrize("name", DRAWS)
def test_the_bits_are_those_of_jax(name, every_legal_rewrite):
    assert "unroll_hash" in rules(*DRAWS[name])


def test_bits_of_64(every_legal_rewrite):
    with jax.enable_x64(True):
        assert "unroll_hash" in rules(lambda key: random.bits(key, (2000,), jnp.uint64), KEY)


def test_under_shard_map(every_legal_rewrite):
    def draw(key):
        return random.bits(random.fold_in(key, jax.lax.axis_index("i")), (2000,))

    mesh = Mesh(jax.devices()[:2], ["i"])
    assert "unroll_hash" in rules(jax.shard_map(draw, mesh=mesh, in_specs=P(), out_specs=P("i")), KEY)


def test_other_generators_are_left_alone(every_legal_rewrite):
    def older(key):
        with jax.threefry_partitionable(False):
            return random.bits(key, (2000,))

    assert not rules(older, KEY)
    assert not rules(lambda key: random.bits(key, (2000,)), random.key(7, impl="rbg"))


def test_a_large_draw_is_unrolled_and_a_lone_key_is_not():
    assert rules(lambda key: random.normal(key, (100_000,)), KEY) == {"unroll_hash"}
    assert not rules(random.split, KEY)
