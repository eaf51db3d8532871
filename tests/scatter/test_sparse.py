"""The updates within the primitives of ``jax.experimental.sparse``."""

import jax
import numpy as np
import pytest
from jax.experimental import sparse

import jax_clusterjit as cj
from tests.scatter.support import assert_same, awkward, ramp, rules
from tests.seeds import seeds


def banded(size):
    rows = np.repeat(np.arange(size), 3)
    columns = (rows + np.tile([-1, 0, 1], size)) % size
    return sparse.BCOO((ramp(3 * size) % 5, np.stack([rows, columns], 1)), shape=(size, size))


def test_a_constant_matrix_gathers_its_rows():
    matrix = banded(20_000)
    assert "pull_values" in rules(lambda x: matrix @ x, ramp(20_000, 16))


def test_a_product_with_many_terms_is_streamed():
    assert "stream_values" in rules(lambda matrix, x: matrix @ x, banded(60_000), ramp(60_000, 64))


@pytest.mark.usefixtures("every_legal_rewrite")
@pytest.mark.parametrize("seed", seeds(3))
def test_generated_products(seed):
    rng = np.random.default_rng(seed)
    batch = (2,) * int(rng.integers(2))
    # Some entries repeat, and some are the padding that lies out of bounds.
    indices = rng.integers(0, 7, (*batch, 14, 2)).astype(np.int32)
    matrix = sparse.BCOO((ramp(*batch, 14) % 5 - 2, indices), shape=(*batch, 6, 6))

    def function(moving, x):
        return matrix @ x, x.T @ moving, moving.sum(-1).todense(), (matrix * 2).todense() @ x

    x = np.nan_to_num(awkward(rng, (6, 3)), posinf=1, neginf=-1)
    assert_same(cj.jit(function)(matrix, x), jax.jit(function)(matrix, x), signed_zeros=False)
