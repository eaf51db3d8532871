"""Programs from PyPI packages, chosen by their source and their profile under ``jax.jit`` alone.

In each field the last is a package's most typical use, and the others were chosen for their updates.
Only NumPyro is also the subject of a program in ``packages``, which uses other parts of it.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.programs import Program, integers, normal
from benchmarks.programs.packages import random_keys

# Simulation


def cax_langton():
    from cax.cs.langton_ant import LangtonAnt, LangtonAntState
    from flax import nnx

    ant = nnx.split(LangtonAnt(turns=LangtonAnt.turns_from_rule_string("RL")))
    start = LangtonAntState(grid=jnp.zeros((64, 64, 1)), position=jnp.array([32, 32]), direction=jnp.array(0))
    return Program(
        lambda state: nnx.merge(*ant, copy=True)(state, num_steps=1000, return_states=True), (start,)
    )


def jaxpme_charges():
    from jaxpme import mesh

    weights, spread, _ = mesh.lagrange()

    def density(charges, positions, inverse_cell):
        return spread(charges, weights(inverse_cell, positions, jnp.ones((64, 64, 64))))

    return Program(density, (normal(10_000), 30 * normal(10_000, 3) % 30, jnp.eye(3) / 30))


def hj_reachability_tube():
    import hj_reachability as hj

    box = hj.sets.Box(np.array([-6.0, -10.0, 0.0]), np.array([20.0, 10.0, 2 * np.pi]))
    grid = hj.Grid.from_lattice_parameters_and_boundary_conditions(box, (51, 40, 50), periodic_dims=2)
    settings = hj.SolverSettings.with_accuracy(
        "very_high", hamiltonian_postprocessor=hj.solver.backwards_reachable_tube
    )

    def step(grid, values):
        return hj.step(settings, hj.systems.Air3d(), grid, 0.0, values, -0.02, progress_bar=False)

    return Program(step, (grid, jnp.linalg.norm(grid.states[..., :2], axis=-1) - 5))


# RL environments


def rejax_replay():
    from gymnax.environments import spaces
    from rejax.buffers import Minibatch, ReplayBuffer

    empty = ReplayBuffer.empty(131_072, spaces.Box(-1, 1, (17,)), spaces.Box(-1, 1, (6,)))
    seen, following = normal(2, 256, 64, 17)
    steps = Minibatch(
        obs=seen,
        action=normal(256, 64, 6),
        reward=normal(256, 64),
        done=normal(256, 64) > 2,
        next_obs=following,
    )

    def fill(buffer, steps):
        return lax.scan(lambda buffer, step: (buffer.extend(step), None), buffer, steps)[0]

    return Program(fill, (empty, steps))


def gymnasium_blackjack():
    from gymnasium.envs.tabular.blackjack import BlackjackFunctional

    game, keys = BlackjackFunctional(), random_keys(4096)
    states = jax.jit(jax.vmap(game.initial))(keys)
    return Program(jax.vmap(game.transition), (states, integers(0, 2, 4096), keys))


def mapox_find_return():
    import mapox

    game, _ = mapox.EnvironmentFactory().create_env(mapox.FindReturnConfig(num_agents=2), length=512)
    states, _ = jax.jit(jax.vmap(game.reset))(random_keys(512))
    return Program(jax.vmap(game.step), (states, integers(0, 4, 512, 2), random_keys(512)))


def ludax_hex():
    import ludax
    from ludax import games

    game = ludax.LudaxEnvironment(game_str=games.hex)
    states = jax.jit(jax.vmap(game.init))(random_keys(2048))
    return Program(jax.vmap(game.step), (states, integers(0, states.legal_action_mask.shape[1], 2048)))


# Probabilistic programming


def numpyro_ensemble():
    from numpyro.infer import AIES

    kernel = AIES(potential_fn=lambda x: (x**2).sum() / 2)

    def sample(state):
        return lax.scan(lambda state, _: (kernel.sample(state, (), {}), state.z), state, length=20)[1]

    return Program(sample, (kernel.init(random_keys(256), 0, normal(256, 64), (), {}),))


def numpyro_covariances():
    from numpyro import distributions

    constrain = distributions.biject_to(distributions.constraints.positive_definite)
    return Program(lambda draws: constrain(draws), (0.1 * normal(1000, 528),))


def hyperiax_ancestors():
    import hyperiax

    @hyperiax.up(reads_children=("value",), writes=("value",))
    def average(node, children, params):
        return {"value": children.value.mean(0)}

    topology = hyperiax.symmetric_topology(depth=14, degree=2)
    tree = hyperiax.Tree.empty(topology, {"value": (32,)}).at[topology.is_leaf].set(value=normal(2**14, 32))
    return Program(lambda tree: average(tree).value, (tree,))


def flowjax_sample():
    import equinox
    from flowjax import distributions, flows

    base = distributions.Normal(jnp.zeros(16))
    flow = flows.masked_autoregressive_flow(jax.random.key(0), base_dist=base, flow_layers=4)
    weights, rest = equinox.partition(flow, equinox.is_array)
    return Program(
        lambda weights, key: equinox.combine(weights, rest).sample(key, (1000,)), (weights, jax.random.key(1))
    )


# Solvers


def orthax_product():
    from orthax import legendre

    return Program(jax.vmap(legendre.legmul), (normal(1024, 32), normal(1024, 32)))


def ott_north_west():
    from ott.geometry.pointcloud import PointCloud
    from ott.problems.linear.linear_problem import LinearProblem
    from ott.solvers.linear import univariate

    def costs(x, y):
        return univariate.north_west_solver(LinearProblem(PointCloud(x, y))).ot_costs

    return Program(costs, (normal(512, 16), normal(400, 16)))


def ott_sinkhorn():
    from ott.geometry.pointcloud import PointCloud
    from ott.solvers import linear

    return Program(
        lambda x, y: linear.solve(PointCloud(x, y)).reg_ot_cost, (normal(500, 3), 1 + normal(500, 3))
    )


# Neural networks


def e3x_reflection():
    import e3x

    return Program(lambda features: e3x.nn.reflect(features), (normal(4000, 1, 16, 32),))


def e3x_neighbor_sum():
    import e3x

    return Program(
        lambda messages, atoms: e3x.ops.indexed_sum(messages, dst_idx=atoms, num_segments=1000),
        (normal(20_000, 1, 9, 32), jnp.sort(integers(0, 1000, 20_000))),
    )


def cax_sample_pool():
    from cax.nn.pool import Pool

    def refresh(pool, key):
        slots, batch = pool.sample(key, batch_size=8)
        return pool.update(slots, jnp.tanh(batch))

    return Program(refresh, (Pool.create(normal(256, 32, 32, 16)), random_keys(1)[0]))


def haiku_classifier():
    import haiku
    import optax

    network = haiku.without_apply_rng(haiku.transform(lambda x: haiku.nets.MLP([300, 100, 10])(x)))

    def loss(weights, images, labels):
        return optax.softmax_cross_entropy_with_integer_labels(network.apply(weights, images), labels).mean()

    images = normal(512, 784)
    return Program(jax.grad(loss), (network.init(random_keys(1)[0], images), images, integers(0, 10, 512)))
