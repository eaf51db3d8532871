"""Programs that spend their time in XLA's general routines: windows, sorts, random bits and fixed graphs."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.programs import Program, integers, normal, side

_NHWC = ("NHWC", "HWIO", "NHWC")


def _images(n, channels):
    edge = side(n / channels / 8, 2)
    return normal(8, edge, edge, channels)


def _convolve(x, w):
    groups = x.shape[-1] // w.shape[2]
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=_NHWC, feature_group_count=groups)


def heat_by_convolution(n):
    laplacian = np.float32([[0, 1, 0], [1, -4, 1], [0, 1, 0]])

    def step(_, u):
        return u + 0.1 * jax.scipy.signal.convolve2d(u, laplacian, mode="same")

    return Program(lambda u: lax.fori_loop(0, 4, step, u), (normal(side(n, 2), side(n, 2)),))


def separable_block(n):
    def block(x, depthwise, pointwise):
        return x + jax.nn.gelu(_convolve(x, depthwise)) @ pointwise

    return Program(block, (_images(n, 32), normal(3, 3, 1, 32) / 3, normal(32, 32) / 6))


def pooled_layer_gradient(n):
    def loss(w, x):
        pooled = lax.reduce_window(_convolve(x, w), -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        return jnp.tanh(pooled).mean()

    return Program(
        jax.grad(loss), (jnp.round(4 * normal(3, 3, 3, 32)) / 16, jnp.round(_images(3 * n // 32, 3)))
    )


def convolutional_training_loop(n):
    def loss(weights, x):
        return jnp.tanh(_convolve(jnp.tanh(_convolve(x, weights[0])), weights[1])).var()

    def train(weights, batches):
        def step(weights, x):
            return jax.tree.map(lambda w, g: w - 0.1 * g, weights, jax.grad(loss)(weights, x)), None

        return lax.scan(step, weights, batches)[0]

    batches = jnp.stack([_images(n / 32, 4) for _ in range(4)])
    return Program(
        lambda *args: train(args[:2], args[2]), (normal(3, 3, 4, 32) / 6, normal(3, 3, 32, 32) / 17, batches)
    )


def brownian_paths(n):
    def simulate(start):
        def step(x, key):
            return 0.99 * x + 0.1 * jax.random.normal(key, x.shape), None

        return lax.scan(step, start, jax.random.split(jax.random.key(0), 50))[0]

    return Program(simulate, (normal(max(1, n // 50)),))


def token_sampling(n):
    def sample(logits):
        return jnp.take_along_axis(logits, jax.random.categorical(jax.random.key(0), logits)[:, None], 1)

    return Program(sample, (normal(8, max(1, n // 8)),))


def ranks(n):
    def centred(x):
        order = jnp.argsort(x)
        return x * jnp.zeros(len(x)).at[order].set(jnp.linspace(-1, 1, len(x)))

    return Program(jax.vmap(centred), (normal(8, max(1, n // 8)),))


def compaction(n):
    return Program(lambda x: x[jnp.nonzero(x[:, 0] > 0, size=len(x) // 2)[0]], (normal(max(2, n // 3), 3),))


def kernel_matrix(n):
    return Program(lambda x: jnp.exp(-((x[:, None] - x) ** 2).sum(-1)), (normal(side(n, 2), 3),))


def pair_features(n):
    return Program(lambda m: jnp.tanh(m[jnp.triu_indices(len(m), 1)]), (normal(side(n, 2), side(n, 2)),))


def fixed_graph_layer(n):
    nodes = max(2, n // 256)
    senders, receivers = np.asarray(integers(0, nodes, 2, 8 * nodes))

    def layer(x, w):
        return jnp.tanh(jax.ops.segment_sum((x @ w)[senders], receivers, nodes))

    return Program(layer, (normal(nodes, 32), normal(32, 32) / 16))
