"""Linear systems, optimisation, differential equations, quadrature and recurrences."""

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.programs import Program, normal


def amjax_poisson():
    import amjax
    import pyamg

    matrix = pyamg.gallery.poisson((100, 100), format="csr")
    solver = amjax.MultilevelSolver.from_pyamg(pyamg.ruge_stuben_solver(matrix))
    return Program(lambda right: solver.solve(right, tol=1e-10, maxiter=10, cycle="V"), (normal(10_000),))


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


def evosax_evolution():
    from evosax.algorithms import DifferentialEvolution

    search, key = DifferentialEvolution(population_size=256, solution=jnp.zeros(1000)), jax.random.key(0)
    state = search.init(key, normal(256, 1000), normal(256), search.default_params)
    return Program(lambda state: search.ask(key, state, search.default_params)[0], (state,))


def interpax_spline():
    import interpax

    knots = jnp.linspace(0, 1, 256)
    return Program(
        lambda f, x: interpax.interp1d(x, knots, f, "cubic2"), (normal(256, 512), jnp.abs(normal(64)) % 1)
    )


def jaxkd_neighbors():
    import jaxkd

    tree = jaxkd.build_tree(normal(5000, 3))
    return Program(lambda queries: jaxkd.query_neighbors(tree, queries, k=8)[1], (normal(256, 3),))


def jaxopt_anderson():
    import jaxopt

    solver = jaxopt.AndersonAcceleration(lambda y: 0.9 * jnp.cos(jnp.roll(y, 1)), maxiter=20)
    return Program(jax.vmap(lambda start: solver.run(start).params), (0.1 * normal(16, 2048),))


def lineax_gmres():
    import lineax

    def solve(b):
        operator = lineax.FunctionLinearOperator(lambda x: 3 * x - jnp.roll(x, 1) - jnp.roll(x, -1), b)
        return lineax.linear_solve(operator, b, lineax.GMRES(1e-4, 1e-4), throw=False).value

    return Program(jax.vmap(solve), (normal(8, 2048),))


def optax_hungarian():
    import optax

    return Program(jax.vmap(optax.assignment.hungarian_algorithm), (normal(16, 50, 50),))


def optimistix_lbfgs():
    import optimistix

    def rosenbrock(x, _):
        return (10 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()

    def minimise(start):
        return optimistix.minimise(
            rosenbrock, optimistix.LBFGS(1e-5, 1e-5), start, max_steps=10, throw=False
        ).value

    return Program(jax.vmap(minimise), (0.1 * normal(16, 256),))


def quadax_romberg():
    import quadax

    def integral(rate):
        return quadax.romberg(lambda x: jnp.sin(rate * x), jnp.array([0.0, 5.0]), epsabs=1e-4, divmax=10)[0]

    return Program(jax.vmap(integral), (3 + normal(64),))


def s2fft_wigner():
    from s2fft.recursions import trapani

    def plane(start):
        return lax.fori_loop(1, 32, lambda degree, d: trapani.compute_full_jax(d, 64, degree), start)

    return Program(plane, (trapani.init_jax(jnp.zeros((127, 127)), 64),))


def s2fft_risbo():
    from s2fft.recursions import risbo_jax

    return Program(lambda plane: risbo_jax.compute_full(plane, 0.3, 128, 100), (normal(255, 255),))


def s2fft_turok():
    from s2fft.recursions import turok_jax

    return Program(
        jax.vmap(lambda angle: turok_jax.compute_slice(angle, 100, 128, 3)), (1 + 0.1 * normal(128),)
    )


def s2fft_precomputes():
    from s2fft.recursions import price_mcewen

    def tables(angles):
        return price_mcewen.generate_precomputes_jax(128, 2, betas=angles)[2:4]

    return Program(tables, (1 + 0.1 * normal(128),))


def solvax_gmres():
    import solvax

    def solve(diagonal, right):
        return solvax.gmres(lambda x: diagonal * x - jnp.roll(x, 1) - jnp.roll(x, -1), right, rtol=1e-5).x

    return Program(solve, (2.1 + jnp.abs(normal(20_000)), normal(20_000)))


def solvax_periodic():
    import solvax

    lower, diagonal, upper, right = normal(4, 256, 256)
    return Program(solvax.cyclic_tridiagonal_solve, (lower, diagonal + 10, upper, right))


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
