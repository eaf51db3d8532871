"""Fluids, oceans, fields, cells, molecules and robots."""

import contextlib
import functools
import importlib.resources

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.programs import Program, normal
from benchmarks.programs.packages import random_keys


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


def astronomix_3d():
    return _astronomix(40, 3, riemann_solver=1)


def jax_md_neighbors():
    from jax_md import partition, space

    positions = jax.random.uniform(random_keys(1)[0], (4000, 3), maxval=20.0)
    neighbors = partition.neighbor_list(space.periodic(20.0)[0], 20.0, 1.5).allocate(positions)
    return Program(lambda moved: neighbors.update(moved).idx, ((positions + 0.3) % 20.0,))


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


def mjx_humanoid():
    import mujoco
    from mujoco import mjx

    path = importlib.resources.files("mujoco.mjx") / "test_data/humanoid/humanoid.xml"
    model = mjx.put_model(mujoco.MjModel.from_xml_path(str(path)))
    data = mjx.make_data(model)
    return Program(
        jax.vmap(lambda u: mjx.step(model, data.replace(ctrl=u)).qpos), (0.1 * normal(16, model.nu),)
    )


def rfx_pulse():
    import rfx
    from rfx import simulation
    from rfx.core.yee import init_materials

    grid = rfx.Grid(5e9, (0.14, 0.06, 0.05), dx=2e-3)
    vacuum = init_materials(grid.shape)
    source = simulation.make_source(grid, (0.03, 0.03, 0.025), "ez", rfx.GaussianPulse(f0=3e9), 10)

    def fields(permittivity):
        materials = vacuum._replace(eps_r=permittivity)
        return simulation.run(grid, materials, 10, boundary="cpml", sources=[source]).state

    return Program(fields, (1 + jnp.abs(normal(*grid.shape)),))


def rfx_implicit():
    from rfx import adi

    def fields(electric, permittivity):
        zero = jnp.zeros_like(electric)
        return adi.run_adi_2d(electric, zero, zero, permittivity, zero, 5e-12, 1e-3, 1e-3, 20)[:3]

    return Program(fields, (normal(256, 256), 1 + jnp.abs(normal(256, 256))))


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


def veros_coriolis():
    return _veros("momentum", "tend_coriolisf")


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
