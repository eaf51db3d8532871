"""Cases that the random nestings do not draw."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_clusterjit as cj


def report(key, x):
    cj.send_to_host(key, x)
    return x


def test_lanes_arrive_in_order(wrap, host):
    host.feed("n", itertools.count())
    grid = jnp.arange(6).reshape(2, 3)
    nested = jax.vmap(jax.vmap(lambda x: report("x", x) + cj.recv_from_host("n", x)), in_axes=1)
    assert wrap(nested)(grid).tolist() == [[0, 4], [3, 7], [6, 10]]
    wrap(nested)(grid[:0])
    assert host.drain("x") == [0, 3, 1, 4, 2, 5]


def test_switch_reports_each_lane_once(wrap, host):
    branches = [lambda x, key=key: report(key, x) for key in "abc"]
    wrap(jax.vmap(lambda x: lax.switch(x - 1, branches, x)))(jnp.arange(6))
    assert [host.drain(key) for key in "abc"] == [[0, 1], [2], [3, 4, 5]]


def test_a_lane_that_is_off_does_not_loop_on_made_up_values(wrap, host):
    def wait_for_stop():
        return lax.while_loop(lambda n: ~cj.recv_from_host("stop", False), lambda n: n + 1, 0)

    host.feed("stop", [False, False, True])
    assert wrap(jax.vmap(lambda on: lax.cond(on, wait_for_stop, lambda: -1)))(
        jnp.array([False, True])
    ).tolist() == [-1, 2]


@jax.custom_vjp
def watch_gradient(x):
    return report("value", x)


watch_gradient.defvjp(lambda x: (report("value", x), None), lambda _, g: (report("gradient", g),))


@pytest.mark.parametrize("around", [lambda f: f, jax.checkpoint, cj.jit])
def test_a_backward_rule_may_send(wrap, host, around):
    def loss(x):
        return lax.scan(around(lambda x, _: (3 * watch_gradient(x), None)), x, length=2)[0]

    assert wrap(jax.grad(loss))(1.0) == 9
    assert (host.drain("value"), host.drain("gradient")) == ([1, 3], [3, 9])


@pytest.mark.parametrize("order", ["grad of vmap", "vmap of grad"])
def test_a_backward_rule_skips_the_lanes_that_are_off(wrap, host, order):
    def loss(x):
        return lax.cond(x > 0, lambda x: x * watch_gradient(x), jnp.negative, x)

    both = (
        jax.vmap(jax.grad(loss)) if order == "vmap of grad" else jax.grad(lambda x: jax.vmap(loss)(x).sum())
    )
    assert wrap(both)(jnp.array([-1.0, 2.0])).tolist() == [-1, 4]
    assert (host.drain("value"), host.drain("gradient")) == ([2], [2])


class Probe:
    def __init__(self, send):
        self.send = send

    def backward(self, _, gradient):
        return (self.note(gradient),)

    def note(self, x):
        self.send("rule", x)
        return x


def only_in_a_rule(kind):
    if kind == "jvp":
        identity = jax.custom_jvp(lambda x: x)
        identity.defjvp(lambda primals, tangents: (report("rule", primals[0]), tangents[0]))
        return identity
    identity = jax.custom_vjp(lambda x: x)
    forward, backward = {
        "forward": (lambda x: (jax.jit(lambda: report("rule", x))(), None), lambda _, g: (g,)),
        "backward": (lambda x: (x, None), lambda _, g: (cj.send_to_host("rule", g), g)[1:]),
        "method": (lambda x: (x, None), Probe(cj.send_to_host).backward),
    }[kind]
    identity.defvjp(forward, backward)
    return identity


@pytest.mark.parametrize("kind", ["jvp", "forward", "backward", "method"])
def test_a_transfer_that_is_only_in_a_rule_skips_the_lanes_that_are_off(jit, host, kind):
    identity = jax.jit(jax.vmap(only_in_a_rule(kind)))

    def loss(x):
        return lax.cond(x > 0, lambda x: x * identity(x[None])[0], jnp.negative, x)

    assert jit(jax.grad(lambda x: jax.vmap(loss)(x).sum()))(jnp.array([-1.0, 2.0])).tolist() == [-1, 4]
    assert host.drain("rule") == [2]


def test_a_transfer_that_is_only_in_a_rule_skips_finished_lanes_and_finds_its_host(host):
    identity = only_in_a_rule("jvp")
    double = cj.jit(jax.vmap(lambda x: lax.while_loop(lambda x: x < 4, lambda x: 2 * identity(x), x)))
    with cj.Host() as inner:
        assert jax.jvp(double, [jnp.array([1.0, 3.0])], [jnp.ones(2)])[1].tolist() == [4, 2]
    assert (host.drain("rule"), inner.drain("rule")) == ([], [1, 3, 2])


def test_a_rule_without_transfers_is_neither_run_nor_edited():
    refuses = jax.custom_jvp(lambda x: x)
    refuses.defjvp(lambda *_: pytest.fail(f"{np.pi}"))
    jaxpr = jax.make_jaxpr(jax.vmap(lambda x: lax.cond(x > 0, refuses, jax.nn.relu, x)))(jnp.ones(2))
    assert [len(eqn.invars) for eqn in jaxpr.eqns if eqn.primitive.name == "custom_jvp_call"] == [1, 1]


def test_a_received_value_is_a_constant_in_every_step(wrap, host):
    def product(x):
        return lax.scan(lambda x, _: (x * cj.recv_from_host("factor", 0.0), None), x, length=3)[0] ** 2

    host.feed("factor", [2, 3, 5] * 2)
    assert wrap(jax.grad(product))(1.0) == wrap(jax.grad(jax.grad(product)))(1.0) == 2 * 30**2


def doubling(x, factor=lambda: 2):
    return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, factor() * report("x", c[1])), (0, x))[1]


@pytest.mark.parametrize("around", [lambda f: f, jax.checkpoint, cj.jit])
def test_a_linearized_while_loop_is_silent(host, around):
    value, linear = jax.linearize(around(doubling), 1.0)
    assert (value, linear(1.0), linear(2.0)) == (8, 8, 16)
    assert host.drain("x") == [1, 2, 4]


def test_a_while_loop_cannot_replay_what_it_received(host):
    host.feed("factor", itertools.repeat(2))

    def program(x):
        return doubling(x, lambda: cj.recv_from_host("factor", 0.0))

    assert jax.jvp(program, (1.0,), (1.0,)) == (8, 8)
    assert jax.grad(jax.checkpoint(lambda x: x * lax.stop_gradient(program(x))))(1.0) == 8
    assert host.drain("x") == [1, 2, 4] * 2
    with pytest.raises(NotImplementedError, match=r'recv_from_host\("factor"\).*only once'):
        jax.linearize(program, 1.0)[1](1.0)


def test_scan_options(jit, host):
    def program(xs):
        return lax.scan(lambda total, x: (total + report("x", x), total), 0, xs, reverse=True, unroll=3)

    total, partial = jit(program)(jnp.arange(7))
    assert (total, partial.tolist(), host.drain("x")) == (
        21,
        [21, 20, 18, 15, 11, 6, 0],
        [6, 5, 4, 3, 2, 1, 0],
    )
    jit(program)(jnp.arange(0))
    assert host.drain("x") == []


@pytest.mark.parametrize("looped", [False, True])
def test_the_options_of_jit_still_hold(host, looped):
    def update(x, n, *, scale):
        report("n", n) if not looped else lax.fori_loop(0, 1, lambda _, c: (report("n", n), c)[1], 0)
        return {"x": x.at[1:3].add(scale), "weak": 1.0, "key": jax.random.key(n)}

    options = {"static_argnums": 1, "donate_argnums": 0}
    compiled = cj.jit(update, **options)
    for n in (1, 2, 1):
        x = jnp.zeros(4)
        result = compiled(x, n, scale=2.0)
        assert x.is_deleted() and result["x"].tolist() == [0, 2, 2, 0]
        assert result["weak"].weak_type and result["key"] == jax.random.key(n)
    assert host.drain("n") == [1, 2, 1]


def test_shardings_of_nested_and_outer_jits(host):
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "d"), jax.P("d"))
    inner = jax.jit(lambda x: report("x", x), out_shardings=sharding)
    for program in (cj.jit(inner), cj.jit(lambda x: report("x", x), in_shardings=sharding)):
        for _ in range(2):
            assert program(np.arange(8)).sharding == sharding
            assert host.recv("x").tolist() == list(range(8))


def test_refs(jit, host):
    def count(ref):
        def step(i, _):
            ref[...] += report("i", i)

        lax.fori_loop(0, 3, step, None)

    ref = jax.new_ref(0)
    jit(count)(ref)
    jit(lambda: count(ref))()
    assert (ref[...], host.drain("i")) == (6, [0, 1, 2] * 2)


def test_a_solver_may_report(jit, host):
    def solve(report, b):
        return jax.scipy.sparse.linalg.cg(lambda x: (report(x), 2 * x)[1], b)[0]

    expected = []
    solve(lambda x: jax.debug.callback(expected.append, x), jnp.ones(2)).block_until_ready()
    assert jit(lambda b: solve(lambda x: report("x", x), b))(jnp.ones(2)).tolist() == [0.5, 0.5]
    np.testing.assert_array_equal(host.drain("x"), expected)


def test_other_ways_to_call(host):
    program = cj.jit(lambda x: lax.fori_loop(0, 2, lambda _, x: report("x", x) + 1, x))
    assert program.eval_shape(0).shape == ()
    assert program.lower(0).compile()(0) == 2
    with jax.disable_jit():
        program(2)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"), jax.enable_checks(True):
        jax.vmap(program)(program(jnp.int32(4))[None])
    assert host.drain("x") == list(range(8))


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "interpreter"},
        {"must_compile": False},
        {"guaranteed_const_argnums": 0},
        {"dynamic_shapes": (None, "n")},
        {"scatter": "all"},
    ],
    ids=lambda options: next(iter(options)),
)
@pytest.mark.parametrize("steps", [0, 2])
def test_with_the_other_features(host, options, steps, always_hoist):
    def program(weight, x):
        report("weight", 2 * weight)
        if steps:
            x = lax.fori_loop(0, steps, lambda _, x: x + cj.recv_from_host("zero", 0.0), x)
        return report("x", x.at[jnp.array([0, 0])].add(weight))

    host.feed("zero", itertools.repeat(0))
    compiled, weight = cj.jit(program, **options), jnp.float32(1)
    for size in (3, 3, 5):
        assert compiled(weight, jnp.zeros(size)).tolist() == host.recv("x").tolist() == [2] + [0] * (size - 1)
    assert host.drain("weight") == [2] * 3


def test_a_shard_map_over_some_axes_only(jit, host):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu"), (2, 4)), ("a", "b"))

    def body(x):
        return lax.fori_loop(0, 1, lambda _, x: report("x", x) + cj.recv_from_host("y", x), x)

    for device in (0, 4):
        host.send("y", np.full(2, device), device_ordinal=device)
    mapped = jax.shard_map(body, mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P("a"), axis_names={"a"})
    if jit is jax.jit and jax.__version_info__ < (0, 11):
        with pytest.raises(NotImplementedError, match=r'send_to_host\("x"\).*\n.*cj.jit the outermost'):
            jit(mapped)(jnp.arange(4))
        return
    assert jit(mapped)(jnp.arange(4)).tolist() == [0, 1, 6, 7]
    records = [[x.tolist() for x in host.drain("x", device_ordinal=device)] for device in range(8)]
    assert records == [[[0, 1]], [], [], [], [[2, 3]], [], [], []]


def test_pmap(host):
    jax.pmap(lambda x: report("x", x), backend="cpu")(np.arange(3))
    assert [host.drain("x", device_ordinal=device) for device in range(3)] == [[0], [1], [2]]
