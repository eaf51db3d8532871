"""Programs from PyPI packages, unchanged, whose profiles shaped the rules. See ``requirements.txt``."""

import contextlib
import functools
import importlib.resources

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.programs import Program, integers, normal


def _keys(count):
    return jax.random.split(jax.random.PRNGKey(0), count)


def _pgx(name, games):
    import pgx

    game = pgx.make(name)
    states = jax.jit(jax.vmap(game.init))(_keys(games))
    return Program(jax.vmap(game.step), (states, states.legal_action_mask.argmax(-1), _keys(games)))


def pgx_go():
    return _pgx("go_9x9", 256)


def pgx_space_invaders():
    return _pgx("minatar-space_invaders", 256)


def pgx_freeway():
    return _pgx("minatar-freeway", 256)


def _jumanji(name, games):
    import jumanji

    game = jumanji.make(name)
    states, _ = jax.jit(jax.vmap(game.reset))(_keys(games))
    action = game.action_spec.generate_value()
    return Program(jax.vmap(game.step), (states, jnp.broadcast_to(action, (games, *action.shape))))


def jumanji_rubiks_cube():
    return _jumanji("RubiksCube-partly-scrambled-v0", 256)


def jumanji_2048():
    return _jumanji("Game2048-v1", 256)


def gymnax_breakout():
    import gymnax

    game, params = gymnax.make("Breakout-MinAtar")
    _, states = jax.jit(jax.vmap(game.reset, (0, None)))(_keys(512), params)
    return Program(jax.vmap(lambda *a: game.step(*a, params)), (_keys(512), states, integers(0, 3, 512)))


def xlb_collision():
    import xlb
    from xlb.operator.collision import KBC
    from xlb.operator.equilibrium import QuadraticEquilibrium
    from xlb.operator.macroscopic import Macroscopic

    backend, precision = xlb.ComputeBackend.JAX, xlb.PrecisionPolicy.FP32FP32
    xlb.init(xlb.velocity_set.D3Q27(precision, backend), backend, precision)
    moments, equilibrium, collide = Macroscopic(), QuadraticEquilibrium(), KBC()

    def step(f):
        density, velocity = moments(f)
        return collide(f, equilibrium(density, velocity), density, velocity, 1.5)

    return Program(step, (0.04 + 0.001 * normal(27, 32, 32, 32),))


@functools.cache
def _ocean():
    import veros

    veros.runtime_settings.update(backend="jax", float_type="float32", diskless_mode=True)
    veros.logger.remove()
    from veros.setups.acc import ACCSetup

    simulation = ACCSetup(override={"nx": 120})
    simulation.setup()
    return simulation.state


def _veros(module, name):
    leaves, state = jax.tree.flatten(_ocean())
    kernel = getattr(importlib.import_module(f"veros.core.{module}"), name)
    return Program(lambda *leaves: kernel(state.unflatten(leaves)), tuple(leaves))


def veros_isoneutral_mixing():
    return _veros("isoneutral", "isoneutral_diffusion_pre")


def veros_turbulent_energy():
    return _veros("tke", "integrate_tke_kernel")


def veros_friction():
    return _veros("friction", "harmonic_friction")


def jaxley_cell():
    import jaxley
    from jaxley.channels import HH

    branch = jaxley.Branch(jaxley.Compartment(), ncomp=4)
    cell = jaxley.Cell(branch, parents=[-1, *(n // 2 for n in range(14))])
    cell.insert(HH())
    cell.branch(0).loc(0.0).record(verbose=False)

    def simulate(current):
        return jaxley.integrate(cell, data_stimuli=cell.branch(0).loc(0.0).data_stimulate(current))

    return Program(jax.vmap(simulate), (0.1 * jnp.abs(normal(16, 100)),))


def jax_md_neighbors():
    from jax_md import partition, space

    positions = jax.random.uniform(_keys(1)[0], (4000, 3), maxval=20.0)
    neighbors = partition.neighbor_list(space.periodic(20.0)[0], 20.0, 1.5).allocate(positions)
    return Program(lambda moved: neighbors.update(moved).idx, ((positions + 0.3) % 20.0,))


def mjx_humanoid():
    import mujoco
    from mujoco import mjx

    path = importlib.resources.files("mujoco.mjx") / "test_data/humanoid/humanoid.xml"
    model = mjx.put_model(mujoco.MjModel.from_xml_path(str(path)))
    data = mjx.make_data(model)
    return Program(
        jax.vmap(lambda u: mjx.step(model, data.replace(ctrl=u)).qpos), (0.1 * normal(16, model.nu),)
    )


def flashbax_priorities():
    from flashbax.buffers import sum_tree

    tree = sum_tree.init(100_000)

    def prioritise(slots, priorities):
        return lax.scan(lambda t, s: (sum_tree.set_batch_scan(t, *s), None), tree, (slots, priorities))[
            0
        ].nodes

    return Program(
        lambda p, slots: prioritise(slots, p), (jnp.abs(normal(4, 32)), integers(0, 100_000, 4, 32))
    )


def mctx_search():
    import mctx

    def model(weights, key, action, state):
        state = jnp.tanh(state @ weights + action[:, None])
        value = state.mean(-1)
        return mctx.RecurrentFnOutput(
            reward=value, discount=jnp.ones_like(value), prior_logits=state[:, :16], value=value
        ), state

    def search(weights, state):
        root = mctx.RootFnOutput(prior_logits=state[:, :16], value=state.mean(-1), embedding=state)
        return mctx.muzero_policy(weights, _keys(1)[0], root, model, num_simulations=64).action_weights

    return Program(search, (normal(32, 32) / 6, normal(32, 32)))


def diffrax_ensemble():
    import diffrax

    def solve(start):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, _: jnp.roll(y, 1) - y**3),
            diffrax.Tsit5(),
            0.0,
            5.0,
            0.1,
            start,
            saveat=diffrax.SaveAt(ts=jnp.linspace(0, 5, 200)),
            stepsize_controller=diffrax.PIDController(1e-4, 1e-4),
        ).ys

    return Program(jax.vmap(solve), (normal(64, 8),))


def numpyro_nuts():
    from numpyro.infer.hmc import hmc

    start, sample = hmc(lambda x: (x**2 * jnp.arange(1, 129)).sum() / 256)
    states = jax.jit(jax.vmap(lambda x, key: start(x, 0, step_size=0.1, rng_key=key)))(
        normal(16, 128), _keys(16)
    )
    return Program(jax.vmap(lambda state: sample(state).z), (states,))


def optimistix_lbfgs():
    import optimistix

    def rosenbrock(x, _):
        return (10 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()

    def minimise(start):
        return optimistix.minimise(
            rosenbrock, optimistix.LBFGS(1e-5, 1e-5), start, max_steps=10, throw=False
        ).value

    return Program(jax.vmap(minimise), (0.1 * normal(16, 256),))


def interpax_spline():
    import interpax

    knots = jnp.linspace(0, 1, 256)
    return Program(
        lambda f, x: interpax.interp1d(x, knots, f, "cubic2"), (normal(256, 512), jnp.abs(normal(64)) % 1)
    )


def s2fft_wigner():
    from s2fft.recursions import trapani

    def plane(start):
        return lax.fori_loop(1, 32, lambda degree, d: trapani.compute_full_jax(d, 64, degree), start)

    return Program(plane, (trapani.init_jax(jnp.zeros((127, 127)), 64),))


def _astronomix(cells, rank, **options):
    import astronomix
    from astronomix.option_classes.simulation_config import FINITE_VOLUME

    config = astronomix.SimulationConfig(
        num_cells=cells,
        dimensionality=rank,
        solver_mode=FINITE_VOLUME,
        fixed_timestep=True,
        num_timesteps=4,
        **options,
    )
    variables, shape = astronomix.get_registered_variables(config), (cells,) * rank
    fields = {name: 1 + 0.05 * normal(*shape) for name in ("density", "gas_pressure")}
    fields |= {f"velocity_{axis}": 0.05 * normal(*shape) for axis in "xyz"[:rank]}
    state = astronomix.construct_primitive_state(config, variables, **fields)
    with contextlib.redirect_stdout(None):
        config = astronomix.finalize_config(config, state.shape)
    params = astronomix.SimulationParams(t_end=1e-3)
    return Program(lambda state: astronomix.time_integration(state, config, params, variables), (state,))


def astronomix_euler():
    return _astronomix(256, 2)


def veros_coriolis():
    return _veros("momentum", "tend_coriolisf")


def s2fft_risbo():
    from s2fft.recursions import risbo_jax

    return Program(lambda plane: risbo_jax.compute_full(plane, 0.3, 128, 100), (normal(255, 255),))


def _tridiagonal(method, systems):
    import tridiax

    lower, upper = 0.1 * normal(2, systems, 255)
    diagonal = 2 + 0.1 * normal(systems, 256)
    return Program(jax.vmap(getattr(tridiax, method)), (lower, diagonal, upper, normal(systems, 256)))


def tridiax_thomas():
    return _tridiagonal("thomas_solve", 256)


def tridiax_stone():
    return _tridiagonal("stone_solve", 64)


def tridiax_divide():
    return _tridiagonal("divide_conquer_solve", 256)


def lineax_gmres():
    import lineax

    def solve(b):
        operator = lineax.FunctionLinearOperator(lambda x: 3 * x - jnp.roll(x, 1) - jnp.roll(x, -1), b)
        return lineax.linear_solve(operator, b, lineax.GMRES(1e-4, 1e-4), throw=False).value

    return Program(jax.vmap(solve), (normal(8, 2048),))


def jaxopt_anderson():
    import jaxopt

    solver = jaxopt.AndersonAcceleration(lambda y: 0.9 * jnp.cos(jnp.roll(y, 1)), maxiter=20)
    return Program(jax.vmap(lambda start: solver.run(start).params), (0.1 * normal(16, 2048),))


def blackjax_nuts():
    import blackjax

    nuts = blackjax.nuts(lambda x: -(x**2 * jnp.arange(1, 129)).sum() / 256, 0.1, jnp.ones(128))
    return Program(
        jax.vmap(lambda x, key: nuts.step(key, nuts.init(x))[0].position), (normal(16, 128), _keys(16))
    )


def dynamax_smoother():
    from dynamax.hidden_markov_model import hmm_smoother

    start, transitions = jnp.ones(16) / 16, jax.nn.softmax(normal(16, 16))
    return Program(
        lambda evidence: hmm_smoother(start, transitions, evidence).smoothed_probs, (normal(2000, 16),)
    )


def flashbax_replay():
    import flashbax

    buffer = flashbax.make_flat_buffer(20_000, 16, 32, add_batch_size=16)

    def fill(state, steps):
        return lax.scan(lambda state, step: (buffer.add(state, step), None), state, steps)[0]

    return Program(fill, (buffer.init(jnp.zeros(64)), normal(200, 16, 64)))


def xminigrid_door_key():
    import xminigrid

    game, params = xminigrid.make("MiniGrid-DoorKey-16x16")
    states = jax.jit(jax.vmap(game.reset, (None, 0)))(params, _keys(512))
    return Program(jax.vmap(lambda *a: game.step(params, *a)), (states, integers(0, 6, 512)))


def flax_embedding():
    import optax
    from flax import linen

    layer, pairs, optimizer = linen.Embed(50_000, 64), integers(0, 50_000, 2, 1024), optax.sgd(0.1)

    def step(params, pairs):
        gradient = jax.grad(lambda p: jax.nn.softplus(layer.apply(p, pairs).prod(0).sum(-1)).mean())(params)
        return optax.apply_updates(params, optimizer.update(gradient, optimizer.init(params))[0])

    return Program(step, (layer.init(_keys(1)[0], pairs), pairs))


def _graph(nodes, edges, features):
    import jraph

    receivers, senders = integers(0, nodes, 2, edges)
    return jraph.GraphsTuple(
        normal(nodes, features), None, receivers, senders, None, jnp.array([nodes]), jnp.array([edges])
    )


def jraph_convolution():
    import jraph

    def layer(weights, graph):
        return jraph.GraphConvolution(lambda nodes: nodes @ weights, add_self_edges=True)(graph).nodes

    return Program(layer, (normal(64, 64), _graph(30_000, 300_000, 64)))
