"""A sharded stencil and a data-parallel training loop, checked on all devices of all processes.

python -m tests.scale PROCESS_NUMBER COORDINATOR_ADDRESS
"""

import collections
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun

import jax_clusterjit as cj
from jax_clusterjit._passes.transfers import buffer_transfers

ROWS = jax.P("rows")


def mesh():
    return jax.sharding.Mesh(jax.devices("cpu"), ("rows",))


def sharded(array):
    return jax.make_array_from_callback(array.shape, jax.NamedSharding(mesh(), ROWS), array.__getitem__)


def relax(u):
    return u.at[1:-1, 1:-1].set((u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4)


def relax_with_halos(u):
    ring = [(device, (device + 1) % jax.device_count("cpu")) for device in range(jax.device_count("cpu"))]
    above, below = lax.ppermute(u[-1:], "rows", ring), lax.ppermute(u[:1], "rows", [p[::-1] for p in ring])
    return relax(jnp.concatenate([above, u, below]))[1:-1]


def training(log):
    def train(table, rows):
        def step(table, _):
            loss, gradient = jax.value_and_grad(lambda t: ((t[rows] - 1) ** 2).mean())(table)
            log(loss)
            return table - 8 * gradient, loss

        return lax.scan(step, table, length=3)

    return train


def collectives(jitted, *args):
    text = jitted.lower(*args).compile().as_text()
    return collections.Counter(re.findall(r" (all-\w+|all-to-all|collective-permute|reduce-scatter)\(", text))


def as_called(function, *args):
    """The program that a call runs. `lower` gives the one that does not buffer its transfers."""
    return jax.jit(jaxpr_as_fun(buffer_transfers(jax.make_jaxpr(function)(*args)).jaxpr))


def assert_agree(ours, theirs, *args):
    results = ours(*args)
    for actual, expected in zip(jax.tree.leaves(results), jax.tree.leaves(theirs(*args)), strict=True):
        assert actual.sharding.is_equivalent_to(expected.sharding, actual.ndim)
        for got, want in zip(actual.addressable_shards, expected.addressable_shards, strict=True):
            np.testing.assert_allclose(got.data, want.data, atol=1e-5)
    assert collections.Counter() < collectives(ours, *args) <= collectives(theirs, *args)
    return results


def check_stencils():
    u = sharded(np.random.default_rng(0).random((2048, 256), np.float32))
    mapped = jax.shard_map(relax_with_halos, mesh=mesh(), in_specs=ROWS, out_specs=ROWS)
    assert "stablehlo.scatter" not in cj.jit(mapped).lower(u).as_text()
    for stencil in (relax, mapped):
        assert_agree(cj.jit(stencil), jax.jit(stencil), u)


def check_training():
    args = np.zeros((100, 4), np.float32), sharded(np.random.default_rng(0).integers(0, 100, 64))
    with cj.Host() as host:
        logged, silent = training(lambda loss: cj.send_to_host("loss", loss)), training(lambda loss: None)
        _, losses = assert_agree(cj.jit(logged), jax.jit(silent), *args)
    assert collectives(as_called(logged, *args), np.uint32(0), *args) == collectives(jax.jit(silent), *args)
    due = losses.addressable_data(0).tolist() if jax.process_index() == 0 else []
    assert host.drain("loss") == due


if __name__ == "__main__":
    number, address = int(sys.argv[1]), sys.argv[2]
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, 2, number, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    check_stencils()
    check_training()
