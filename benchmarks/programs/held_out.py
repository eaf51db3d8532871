"""Programs from PyPI packages, chosen by their source and their profile under ``jax.jit`` alone.

Of the candidates in each field, those with the largest share of their time in updates were preferred.
Only NumPyro is also the subject of programs in ``packages``, which use other parts of it.
"""

import jax
import jax.numpy as jnp

from benchmarks.programs import Program, integers, normal
from benchmarks.programs.packages import random_keys

# Simulation


def dynamiqs_kets():
    precision = jax.config.jax_default_matmul_precision
    import dynamiqs

    jax.config.update("jax_default_matmul_precision", precision)  # The import sets it for every program.
    cavity, mirror = dynamiqs.destroy(32, 16)
    starts, times = dynamiqs.fock((32, 16), [(n, 0) for n in range(16)]), jnp.linspace(0, 1, 11)

    def evolve(coupling):
        hamiltonian = cavity.dag() @ cavity + coupling * (cavity + cavity.dag()) @ (mirror + mirror.dag())
        return dynamiqs.sesolve(hamiltonian, starts, times, progress_meter=False).states.to_jax()

    return Program(evolve, (jnp.array(0.1),))


def jaxpm_density():
    from jaxpm import painting

    particles = jnp.moveaxis(jnp.indices((64, 64, 64)), 0, -1) + normal(64, 64, 64, 3)
    return Program(lambda x: painting.cic_paint(jnp.zeros((64, 64, 64)), x), (particles,))


def _atmosphere(surface=(96, 48), levels=8):
    """The air and the radiation on SPEEDY's T31 grid, and the arguments that its routines share."""
    from jcm.forcing import ForcingData
    from jcm.physics.speedy import params, physics_data, speedy_coords
    from jcm.physics_interface import PhysicsState
    from jcm.terrain import TerrainData

    coords = speedy_coords.get_speedy_coords(layers=levels, nodal_shape=surface)
    column = speedy_coords.SpeedyCoords.from_coordinate_system(coords)
    air = PhysicsState.ones((levels, *surface), temperature=260 + 10 * normal(levels, *surface))
    passed = jax.nn.sigmoid(normal(levels, *surface, 4))
    optics = physics_data.ModRadConData.ones(surface, levels).copy(tau2=passed, emis2=1 - passed)
    data = physics_data.PhysicsData.ones(surface, levels, mod_radcon=optics, speedy_coords=column)
    return (air, data), (
        params.Parameters.default(),
        ForcingData.ones(surface),
        TerrainData.aquaplanet(coords),
    )


def jcm_longwave():
    from jcm.physics.radiation import speedy_longwave

    state, shared = _atmosphere()

    def heating(air, data):
        _, data = speedy_longwave.get_downward_longwave_rad_fluxes(air, data, *shared)
        tendency, data = speedy_longwave.get_upward_longwave_rad_fluxes(air, data, *shared)
        return tendency.temperature, data.longwave_rad

    return Program(heating, state)


def jcm_shortwave():
    from jcm.physics.radiation import speedy_shortwave

    state, shared = _atmosphere()

    def heating(air, data):
        tendency, data = speedy_shortwave.get_shortwave_rad_fluxes(air, data, *shared)
        return tendency.temperature, data.shortwave_rad, data.mod_radcon.tau2

    return Program(heating, state)


def photonfdtd_dipole():
    import photonfdtd
    from photonfdtd import jaxbackend

    pulse = photonfdtd.GaussianPulse(freq0=photonfdtd.C_0 / 1e-6, fwhm=1e-15)
    setup = photonfdtd.Simulation(
        photonfdtd.Grid(size=(2.4e-6,) * 3, cell_size=5e-8, pml_layers=(8, 8, 8)),
        sources=[photonfdtd.PointDipole(position=(0.0, 0.0, 0.0), component="Ez", waveform=pulse)],
        monitors=[photonfdtd.FieldMonitor(name="field", components=("Ez",), interval=5)],
        run_time=2e-15,
        precision="float32",
    )
    static, monitors = jaxbackend._build_static(setup), jaxbackend._monitor_plan(setup)

    def run(permittivity):  # What `Simulation.run` compiles. That method returns NumPy arrays.
        rates = dict.fromkeys(("Ex", "Ey", "Ez"), setup.dt / photonfdtd.EPS_0 / permittivity)
        return jaxbackend._device_simulate(setup, static, monitors, rates)[0]

    return Program(run, (jnp.asarray(setup.eps_r, jnp.float32),))


def triangulax_flips():
    from scipy.spatial import Delaunay
    from triangulax import topology
    from triangulax.mesh import HeMesh

    mesh = HeMesh.from_triangles(10_000, jnp.asarray(Delaunay(normal(10_000, 2)).simplices))
    edges = jnp.flatnonzero(topology.can_flip_edges(mesh) & mesh.is_unique)[::250][:100]
    return Program(topology.flip_by_id, (mesh, edges, jnp.ones(len(edges), bool)))


# RL environments


def _jaxmarl(name, games):
    import jaxmarl

    game, keys = jaxmarl.make(name), random_keys(games)
    _, states = jax.jit(jax.vmap(game.reset))(keys)
    actions = {agent: integers(0, game.action_space(agent).n, games) for agent in game.agents}
    return Program(jax.vmap(game.step), (keys, states, actions))


def jaxmarl_overcooked():
    return _jaxmarl("overcooked", 1024)


def jaxmarl_coins():
    return _jaxmarl("coin_game", 4096)


def octax_brix():
    from octax.environments import create_environment

    game, _ = create_environment("brix")
    states = jax.jit(jax.vmap(game.reset))(random_keys(256))[0]
    return Program(jax.vmap(game.step), (states, integers(0, game.num_actions, 256)))


# Probabilistic programming


def numpyro_wishart():
    from numpyro import distributions

    def sample(key, scale):
        return distributions.Wishart(40.0, scale_tril=scale).sample(key, (1000,))

    return Program(sample, (jax.random.key(0), jnp.eye(32)))


# Solvers


def matfree_cholesky():
    from matfree import low_rank

    factor = normal(2000, 200)
    factorise = low_rank.cholesky_partial_pivot(lambda i, j, matrix: matrix[i, j], nrows=2000, rank=100)
    return Program(factorise, (factor @ factor.T,))


def linrax_simplex():
    import linrax

    solve = jax.vmap(lambda costs, matrix, limits: linrax.linprog(costs, matrix, limits)[0].x)
    return Program(solve, (normal(256, 20), jnp.abs(normal(256, 15, 20)), 1 + jnp.abs(normal(256, 15))))


# Neural networks


def attnax_decode():
    import attnax
    from flax import nnx

    graph, weights = nnx.split(attnax.MultiHeadAttention(nnx.Rngs(0), num_heads=8, in_features=512))

    def decode(weights, keys, values, token):
        past = attnax.KVLayerCache(keys, values, 512)
        output, past = nnx.merge(graph, weights)(token, kv_cache=past, deterministic=True)
        return output, past.keys, past.values

    return Program(decode, (weights, *normal(2, 4, 8, 1024, 64), normal(4, 1, 512)))


def attnax_prefill():
    from attnax import cache

    def write(keys, values, new_keys, new_values):
        past = cache.update_kv_layer_cache(cache.KVLayerCache(keys, values, 256), new_keys, new_values, 256)
        return past.keys, past.values

    return Program(write, (*normal(2, 4, 8, 1024, 64), *normal(2, 4, 8, 128, 64)))


def ion_sage():
    from ion import gnn

    layer = gnn.SAGEConv(64, 64, aggregate="max", key=jax.random.key(0))
    graph = normal(10_000, 64), *integers(0, 10_000, 2, 100_000)
    return Program(lambda layer, *graph: layer(*graph), (layer, *graph))


def ion_readout():
    from ion import gnn

    return Program(
        lambda nodes, graphs: gnn.mean_pool(nodes, graphs, 512),
        (normal(15_000, 256), jnp.sort(integers(0, 512, 15_000))),
    )
