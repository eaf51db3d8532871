"""Running sums in blocks agree with ``jax.jit``."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jax_clusterjit as cj
from tests.scatter.support import awkward, ramp, rules

RULE = "cumsum_in_blocks"


@pytest.mark.usefixtures("every_legal_rewrite")
class TestWithoutTheCostModel:
    @pytest.mark.parametrize("reverse", [False, True])
    @pytest.mark.parametrize(
        ("shape", "axis", "dtype"),
        [
            ((40, 3), 1, "f4"),
            ((20, 30), 0, "f8"),
            ((9, 17, 2), 1, "f4"),
            ((257,), 0, "u1"),
            ((2, 64), 1, "i4"),
        ],
    )
    def test_any_axis_length_and_direction(self, shape, axis, dtype, reverse):
        x = awkward(np.random.default_rng(0), shape, np.dtype(dtype))
        with jax.enable_x64(dtype == "f8"):
            assert RULE in rules(lambda x: lax.cumsum(x, axis, reverse), x)

    @pytest.mark.parametrize("length", [4, 32])
    def test_negative_zeros_add_up_to_zero(self, length):
        assert RULE in rules(lambda x: jnp.cumsum(x, 1), np.full((16, length), -0.0, np.float32))

    def test_under_grad_vmap_and_shard_map(self):
        gradients = jax.vmap(jax.grad(lambda x: (jnp.cumsum(x) ** 2).sum()))
        mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
        assert RULE in rules(
            jax.shard_map(gradients, mesh=mesh, in_specs=P("x"), out_specs=P("x")), ramp(4, 40)
        )

    def test_narrow_floats_are_left(self):
        assert RULE not in rules(lambda x: jnp.cumsum(x), ramp(100, dtype=jnp.bfloat16))


def test_the_error_does_not_grow_with_the_length():
    x = np.full(1_000_000, 0.1, np.float32)
    assert RULE in {rewrite.rule for rewrite in cj.explain(jnp.cumsum, x).rewrites}
    np.testing.assert_allclose(cj.jit(jnp.cumsum)(x), np.cumsum(x, dtype=np.float64), rtol=1e-6)


@pytest.mark.parametrize("shape", [(500,), (8, 5000)])
def test_small_sums_and_short_columns_are_left(shape):
    assert RULE not in rules(lambda x: jnp.cumsum(x, 0), ramp(*shape))
