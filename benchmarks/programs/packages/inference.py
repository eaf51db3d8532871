"""Probabilistic programming: samplers, hidden Markov models and Gaussian processes."""

import itertools

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.programs import Program, normal
from benchmarks.programs.packages import random_keys


def blackjax_nuts():
    import blackjax

    nuts = blackjax.nuts(lambda x: -(x**2 * jnp.arange(1, 129)).sum() / 256, 0.1, jnp.ones(128))
    return Program(
        jax.vmap(lambda x, key: nuts.step(key, nuts.init(x))[0].position), (normal(16, 128), random_keys(16))
    )


def blackjax_chain():
    import blackjax

    mala = blackjax.mala(lambda x: -(x**2).sum() / 2, 0.05)

    def sample(start, keys):
        def step(state, key):
            state = mala.step(key, state)[0]
            return state, state.position

        return lax.scan(step, mala.init(start), keys)[1]

    return Program(sample, (normal(50), random_keys(1000)))


def dynamax_smoother():
    from dynamax.hidden_markov_model import hmm_smoother

    start, transitions = jnp.ones(16) / 16, jax.nn.softmax(normal(16, 16))
    return Program(
        lambda evidence: hmm_smoother(start, transitions, evidence).smoothed_probs, (normal(2000, 16),)
    )


def dynamax_viterbi():
    from dynamax.hidden_markov_model import hmm_posterior_mode

    start, transitions = jnp.ones(24) / 24, jax.nn.softmax(normal(24, 24))
    return Program(lambda evidence: hmm_posterior_mode(start, transitions, evidence), (normal(2000, 24),))


def numpyro_nuts():
    from numpyro.infer.hmc import hmc

    start, sample = hmc(lambda x: (x**2 * jnp.arange(1, 129)).sum() / 256)
    states = jax.jit(jax.vmap(lambda x, key: start(x, 0, step_size=0.1, rng_key=key)))(
        normal(16, 128), random_keys(16)
    )
    return Program(jax.vmap(lambda state: sample(state).z), (states,))


def tfp_nuts():
    from tensorflow_probability.substrates import jax as tfp

    kernel = tfp.mcmc.NoUTurnSampler(lambda x: -(x**2).sum(-1) / 2, 0.2)

    def sample(start, key):
        return tfp.mcmc.sample_chain(2, start, kernel=kernel, trace_fn=None, seed=key)

    return Program(sample, (normal(64, 100), random_keys(1)[0]))


def tfp_viterbi():
    from tensorflow_probability.substrates.jax import distributions

    start, transitions = distributions.Categorical(jnp.zeros(8)), distributions.Categorical(normal(8, 8))
    model = distributions.HiddenMarkovModel(start, transitions, distributions.Normal(normal(8), 1.0), 500)
    return Program(model.posterior_mode, (normal(32, 500),))


def thrml_ising():
    import thrml
    from thrml import models

    spins = [thrml.SpinNode() for _ in range(1000)]
    model = models.IsingEBM(spins, list(itertools.pairwise(spins)), normal(1000), normal(999), jnp.array(1.0))
    blocks = [thrml.Block(spins[::2]), thrml.Block(spins[1::2])]
    gibbs, schedule = models.IsingSamplingProgram(model, blocks, []), thrml.SamplingSchedule(100, 200, 2)

    def sample(key):
        start = models.hinton_init(key, model, blocks, ())
        return thrml.sample_states(key, gibbs, schedule, start, [], [thrml.Block(spins)])

    return Program(sample, (random_keys(1)[0],))


def tinygp_likelihood():
    import tinygp
    from tinygp.kernels import quasisep

    def likelihood(scale, times, values):
        kernel = quasisep.Matern52(scale) + quasisep.SHO(1 / scale, 2.0)
        return tinygp.GaussianProcess(kernel, times, diag=0.1, assume_sorted=True).log_probability(values)

    return Program(jax.grad(likelihood), (1.5, jnp.linspace(0, 100, 2000), normal(2000)))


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
