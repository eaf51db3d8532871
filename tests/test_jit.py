"""``cj.jit`` as a stand-in for ``jax.jit``."""

import copy
import functools
import gc
import inspect
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify, jet, layout, sparse

import jax_clusterjit as cj
from tests.scatter.support import assert_same, ramp


def poke(x, i=1, *, scale=2.0):
    """Scales one element."""
    return x.at[i].set(x[i] * scale)


def test_keeps_the_name_docstring_and_signature():
    jitted = cj.jit(poke)
    assert (jitted.__name__, jitted.__doc__) == ("poke", "Scales one element.")
    assert inspect.signature(jitted) == inspect.signature(poke)
    assert isinstance(jitted, jax.stages.Wrapped)


def test_decorator_forms_and_methods():
    class Poker:
        @functools.partial(cj.jit, static_argnums=0)
        def first(self, x):
            return poke(x)

        @cj.jit(static_argnames="self", scope="second")
        def second(self, x):
            return poke(x)

    assert Poker().first(jnp.ones(2)).tolist() == Poker().second(jnp.ones(2)).tolist() == [1, 2]


@pytest.mark.parametrize("value", [2.0, 3, True, np.float16(1), np.ones(2), {"a": (jnp.ones(1), None)}])
def test_types_of_results(value):
    def function(value):
        return jax.tree.map(lambda x: (x * 2, jnp.stack([x, x]).at[0].set(x)), value)

    ours, theirs = (jax.tree.map(jax.typeof, jit(function)(value)) for jit in (cj.jit, jax.jit))
    assert ours == theirs


def test_traces_once_for_each_kind_of_call():
    traces = []
    jitted = cj.jit(lambda x, n: traces.append(n) or poke(x, n), static_argnums=1)
    for n in (0, 1, 0, 1):
        jitted(jnp.ones(2), n)
    jitted.clear_cache()
    jitted(jnp.ones(2), 0)
    assert traces == [0, 1, 0]


def test_options_do_not_leak_between_wrappers_of_one_function():
    kept, donated = jnp.ones(2), jnp.ones(2)
    for _ in range(2):
        cj.jit(poke)(kept)
    cj.jit(poke, donate_argnames="x")(donated)
    assert (kept.is_deleted(), donated.is_deleted()) == (False, True)


def test_ahead_of_time_stages_and_export():
    jitted, x = cj.jit(poke), ramp(3)
    spec = jax.ShapeDtypeStruct(x.shape, x.dtype)
    assert jitted.eval_shape(spec) == jax.jit(poke).eval_shape(spec)
    assert_same(jitted.trace(spec).lower().compile()(x), poke(jnp.asarray(x)))
    assert_same(jax.export.deserialize(jax.export.export(jitted)(spec).serialize(1)).call(x), jitted(x))


def test_shardings_and_layouts():
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:2], ("a",)), jax.P("a"))
    assert cj.jit(poke, out_shardings=sharding)(ramp(4)).sharding == sharding

    def transposed(x):
        return layout.with_layout_constraint(poke(x), layout.Layout((1, 0)))

    assert cj.jit(transposed)(ramp(4, 2)).format.layout == jax.jit(transposed)(ramp(4, 2)).format.layout


@pytest.mark.parametrize(
    "outer",
    [
        jax.hessian,
        lambda f: jax.jacrev(jax.checkpoint(f)),
        lambda f: lambda x: jax.linearize(f, x)[1](x),
        lambda f: lambda x: jax.lax.map(f, jnp.stack([x, x])),
        lambda f: lambda x: checkify.checkify(f, errors=checkify.all_checks)(x)[1],
    ],
)
def test_outer_transformations_keep_custom_derivatives(outer):
    @jax.custom_jvp
    def rounded(x):
        return poke(jnp.round(x))

    rounded.defjvp(lambda primals, tangents: (rounded(*primals), 3 * tangents[0]))

    def function(x):
        return rounded(x) * x

    x = jnp.array([0.25, 1.5])
    assert_same(outer(cj.jit(function, scatter="all"))(x), outer(jax.jit(function))(x), signed_zeros=False)


def test_sparse_arguments_under_sparsify():
    function, matrix = cj.jit(lambda m, v: poke(m @ v)), sparse.BCOO.fromdense(jnp.eye(2))
    assert sparse.sparsify(function)(matrix, jnp.ones(2)).tolist() == [1, 2]


def test_a_transformation_from_outside_jaxs_core():
    def series(jit):
        return jet.jet(jit(lambda x: jnp.sin(x[jnp.array([1, 0])])), (jnp.ones(2),), ((jnp.ones(2),) * 2,))

    assert_same(series(cj.jit), series(jax.jit))


def test_refs_and_ordered_effects():
    total, seen = jax.new_ref(jnp.zeros(2)), []

    def function(x):
        jax.debug.callback(lambda: seen.append(1), ordered=True)
        total[...] = total[...].at[0].add(x)
        jax.debug.callback(lambda: seen.append(2), ordered=True)

    cj.jit(function, scatter="all")(3.0)
    jax.effects_barrier()
    assert (total[...].tolist(), seen) == ([3, 0], [1, 2])


def test_disable_jit_and_debug_nans():
    with jax.disable_jit():
        assert cj.jit(lambda x: 1 if x > 0 else 2)(jnp.ones(())) == 1
    root = cj.jit(lambda x: jnp.sqrt(poke(x)))
    with jax.debug_nans(True):
        root(jnp.ones(2))
        with pytest.raises(FloatingPointError):
            root(-jnp.ones(2))


def test_a_failure_to_compile_is_jaxs_own_with_advice():
    with pytest.raises(jax.errors.TracerBoolConversionError) as caught:
        cj.jit(lambda x: x if x > 0 else -x)(1.0)
    assert any("must_compile=False" in note for note in caught.value.__notes__)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: cj.jit(poke, scatter="fast"), ValueError, "'auto', 'simple', 'all', 'off'"),
        (lambda: cj.jit(poke, must_compile="no"), ValueError, "True or False"),
        (lambda: cj.jit(poke, scope=""), ValueError, "name"),
        (lambda: cj.jit(poke, static=1), TypeError, "static"),
        (lambda: cj.jit(3), TypeError, "callable"),
        (lambda: cj.jit(poke)("text"), TypeError, "abstract array"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_scope_shows_in_the_program():
    assert "encoder/" in cj.jit(poke, scope="encoder").lower(ramp(2)).as_text(debug_info=True)


def test_can_be_copied_and_pickled():
    for clone in (copy.deepcopy(cj.jit(poke)), pickle.loads(pickle.dumps(cj.jit(poke, scatter="all")))):
        assert clone(jnp.ones(2)).tolist() == [1, 2]


def test_a_dropped_function_is_freed():
    def function(x):
        return poke(x)

    jitted = cj.jit(function, scatter="all")
    jitted(jnp.ones(2))
    references = weakref.ref(jitted), weakref.ref(function)
    del jitted, function
    gc.collect()
    assert [reference() for reference in references] == [None, None]
