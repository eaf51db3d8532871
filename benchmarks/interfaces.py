"""Each feature through each interface, as speed over the same call without it, on a small and a large input.

python -m benchmarks.interfaces
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

import jax_clusterjit as cj
from benchmarks.programs import normal
from benchmarks.timing import check, race

jax.config.update("jax_num_cpu_devices", 2)
MESH = jax.sharding.Mesh(jax.devices(), ("rows",))
ROWS = jax.P("rows")


def relax(u):
    return u.at[1:-1, 1:-1].set((u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4)


def gradient(function):
    return jax.grad(lambda u: (function(u) ** 2).sum())


def pair(u):
    return jnp.stack([u, u])


def sharded(u):
    return jax.device_put(u, jax.NamedSharding(MESH, ROWS))


def branching(u):
    for _ in range(4):
        u = relax(u) if u[1, 1] < 1e3 else -u
    return u


def logged(log):
    def step(u):
        log(u[1, 1])
        return relax(u)

    return step


def both(build, prepare=lambda u: u):
    return build(jax.jit), build(cj.jit), prepare


def interfaces():
    """For each row, the baseline, our form, and what is done to the input first."""
    plain, dynamic = jax.jit(relax), cj.jit(relax, dynamic_shapes=("n, _",))

    def until_exact(u):
        """A size is padded for a while at first. `benchmarks.cache` times those."""
        for _ in range(1000):
            dynamic(u).block_until_ready()
        return u

    return {
        "decorator": both(lambda jit: jit(relax)),
        "NumPy input": both(lambda jit: jit(relax), np.asarray),
        "rewrite_scatters": (plain, jax.jit(cj.rewrite_scatters(relax)), jnp.asarray),
        "grad inside": both(lambda jit: jit(gradient(relax))),
        "grad outside": both(lambda jit: gradient(jit(relax))),
        "vmap inside": both(lambda jit: jit(jax.vmap(relax)), pair),
        "vmap outside": both(lambda jit: jax.vmap(jit(relax)), pair),
        "sharded": both(lambda jit: jit(relax), sharded),
        "shard_map": both(
            lambda jit: jit(jax.shard_map(relax, mesh=MESH, out_specs=ROWS, in_specs=ROWS)), sharded
        ),
        "dynamic_shapes, warm": (plain, dynamic, until_exact),
        "guaranteed constant": (plain, cj.jit(relax, guaranteed_const_argnums=0), jnp.asarray),
        "send, over io_callback": (
            jax.jit(logged(lambda x: io_callback(lambda x: None, None, x, ordered=True))),
            cj.jit(logged(lambda x: cj.send_to_host("probe", x))),
            jnp.asarray,
        ),
        "best effort, over eager": (branching, cj.jit(branching, must_compile=False), jnp.asarray),
        "interpreter, over eager": (relax, cj.jit(relax, backend="interpreter"), jnp.asarray),
    }


def main():
    grids = [normal(16, 16), normal(1000, 1000)]
    print(f"JAX {jax.__version__:22}{'16 x 16':>12}{'1000 x 1000':>12}")
    with cj.Host() as host:
        for name, (theirs, ours, prepare) in interfaces().items():
            print(f"{name:26}", end="")
            for u in map(prepare, grids):
                for _ in range(3):  # Best-effort mode compiles on a later call.
                    check(ours(u), theirs(u))
                before, after = race([theirs, ours], (u,), seconds=0.4)
                host.drain("probe")
                print(f"{before / after:12.2f}", end="", flush=True)
            print()


if __name__ == "__main__":
    main()
