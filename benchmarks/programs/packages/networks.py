"""Neural networks: embeddings, graph layers and losses."""

import os

import jax
import jax.numpy as jnp

from benchmarks.programs import Program, integers, normal
from benchmarks.programs.packages import random_keys


def _graph(nodes, edges, features):
    import jraph

    receivers, senders = integers(0, nodes, 2, edges)
    return jraph.GraphsTuple(
        normal(nodes, features), None, receivers, senders, None, jnp.array([nodes]), jnp.array([edges])
    )


def e3nn_messages():
    import e3nn_jax

    def layer(graph):
        return e3nn_jax.scatter_sum(
            graph.nodes[graph.senders], dst=graph.receivers, output_size=len(graph.nodes)
        )

    return Program(layer, (_graph(10_000, 200_000, 72),))


def flax_embedding():
    import optax
    from flax import linen

    layer, pairs, optimizer = linen.Embed(50_000, 64), integers(0, 50_000, 2, 1024), optax.sgd(0.1)

    def step(params, pairs):
        gradient = jax.grad(lambda p: jax.nn.softplus(layer.apply(p, pairs).prod(0).sum(-1)).mean())(params)
        return optax.apply_updates(params, optimizer.update(gradient, optimizer.init(params))[0])

    return Program(step, (layer.init(random_keys(1)[0], pairs), pairs))


def jaxkan_legendre():
    from jaxkan.models.KAN import KAN

    network = KAN([2, 32, 32, 1], "legendre", {"D": 5, "flavor": "default"})
    return Program(lambda points: network(points), (normal(4096, 2),))


def jraph_convolution():
    import jraph

    def layer(weights, graph):
        return jraph.GraphConvolution(lambda nodes: nodes @ weights, add_self_edges=True)(graph).nodes

    return Program(layer, (normal(64, 64), _graph(30_000, 300_000, 64)))


def jraphx_readout():
    from jraphx.nn import global_mean_pool

    nodes, graphs = normal(30_000, 128), jnp.sort(integers(0, 1024, 30_000))
    return Program(lambda nodes, graphs: global_mean_pool(nodes, graphs, 1024), (nodes, graphs))


def keras_classifier():
    os.environ["KERAS_BACKEND"] = "jax"
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [layers.Embedding(20_000, 128), layers.GlobalAveragePooling1D(), layers.Dense(1)]
    )
    model.build((None, 200))

    def loss(weights, texts, labels):
        logits, _ = model.stateless_call(weights, [], texts)
        return keras.losses.binary_crossentropy(labels, logits, from_logits=True).mean()

    weights = [variable.value for variable in model.trainable_variables]
    return Program(jax.grad(loss), (weights, integers(0, 20_000, 128, 200), integers(0, 2, 128, 1)))


def optax_ctc():
    import optax

    def loss(logits, labels):
        return optax.ctc_loss(logits, jnp.zeros(logits.shape[:2]), labels, jnp.zeros(labels.shape)).sum()

    return Program(jax.grad(loss), (normal(8, 200, 32), integers(1, 32, 8, 30)))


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
