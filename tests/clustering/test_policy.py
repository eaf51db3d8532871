"""When clusters are compiled, where they end, and what they hold on to."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np

import jax_clusterjit as cj
from jax_clusterjit._clustering.deferral import plans
from jax_clusterjit._clustering.referee import Referee
from jax_clusterjit._ir import source_line
from tests.clustering.helpers import assert_same, best_effort, check, clusters

X = jnp.linspace(-1.0, 2.0, 6)


def two_clusters(x):
    y = jnp.tanh(x * 2 + 1)
    if y.sum() > 0:
        y = -y
    return y


def test_cluster_is_compiled_at_its_second_run_if_it_is_large_enough():
    wrapper = best_effort(two_clusters)
    counts = [(wrapper(X), len(wrapper.compiled))[1] for _ in range(4)]
    assert counts == [0, 1, 1, 1]


def test_explain_gives_each_clusters_line_and_reason():
    first, last = cj.explain(cj.jit(two_clusters, must_compile=False), X).clusters
    assert (first.primitives, first.compiled) == (["mul", "add", "tanh", "reduce_sum", "gt"], True)
    assert (first.reason, first.source) == (
        "a branch on an array",
        f"{__file__}:{two_clusters.__code__.co_firstlineno + 2}",
    )
    assert (last.primitives, last.compiled) == (["neg"], False)
    assert "fewer than 4" in last.reason


def test_explain_counts_runs_and_names_the_line_of_a_lone_operation():
    def f(x):
        for _ in "abc":
            print(x - 5, end="")

    ((cluster, jaxpr),) = best_effort(f).observe((X,), {})
    assert (cluster.runs, source_line(jaxpr.eqns[-1])) == (3, cluster.source)


def test_small_cluster_is_compiled_once_it_is_hot():
    wrapper = best_effort(lambda x: float(jnp.sin(x).sum()))
    counts = [(wrapper(X), len(wrapper.compiled))[1] for _ in range(40)]
    assert (counts[30], counts[-1]) == (0, 1)
    assert wrapper.observe((X,), {})[0][0].compiled


def test_clusters_go_through_the_scatter_passes_and_the_cache():
    def f(x):
        y = x.at[1:3].set(jnp.sin(x[:2]) * 1.25) + 1
        return y if y[0] < 5 else x

    wrapper = cj.jit(f, must_compile=False, scatter="all", session_id=4004)
    before = cj.cache_info().misses
    for _ in range(3):
        assert_same(wrapper(X), f(X))
    assert cj.cache_info().misses == before + 1
    assert {each.source for each in cj.explain(wrapper, X).rewrites} == {
        f"{__file__}:{f.__code__.co_firstlineno + 1}"
    }


def test_changing_scalar_is_an_operand():
    def f(x, step):
        y = jnp.tanh(x * (0.1 * step) + step) + x[step % 6]
        return float(y.sum())

    wrapper = check(f, *[(X, step) for step in range(20)])
    assert len(wrapper.compiled) <= 2


def test_clusters_that_keep_changing_stop_being_compiled(monkeypatch):
    monkeypatch.setattr(plans, "FREE_COMPILES", 3)

    def f(x, count):
        for _ in [None] * count:
            x = jnp.sin(x) + 1
        print(end="")
        return float(x[0])

    wrapper = check(f, *[(X, count) for count in range(2, 10)])
    assert len(wrapper.compiled) == 3
    assert "keep changing" in wrapper.observe((X, 11), {})[0][0].reason


def test_cluster_that_cannot_be_compiled_still_runs(monkeypatch):
    def refuse(self, inputs):
        raise RuntimeError("The compiler gave up.")

    monkeypatch.setattr(plans._Executable, "run", refuse)
    assert len(check(two_clusters, (X,)).compiled) == 1


def test_long_run_is_cut_into_few_clusters_and_holds_no_more_with_time():
    sizes = []

    def f(x):
        for step in range(6000):
            x = jnp.sin(x) * 0.5 + step % 3
            if step in (2000, 5999):
                gc.collect()
                sizes.append(len(gc.get_objects()))
            sizes.extend(())
        return x

    wrapper = best_effort(f)
    result = wrapper(X)
    assert len(wrapper.compiled) <= 3
    assert sizes[1] - sizes[0] < 1000
    assert_same(result, f(X))


def test_large_inputs_are_not_kept_waiting():
    made = []

    def f(total):
        for step in range(20):
            array = jnp.asarray(np.full(1 << 19, step, np.float32))
            made.append(weakref.ref(array))
            total = total + array
            assert sum(ref() is not None for ref in made) <= 2
        return total

    assert best_effort(f)(jnp.zeros(1 << 19))[0] == 190


def test_arguments_and_results_are_not_kept():
    wrapper = best_effort(two_clusters)
    for _ in range(3):
        x = X + 1
        refs = weakref.ref(x), weakref.ref(wrapper(x))
        del x
        gc.collect()
        assert [ref() for ref in refs] == [None, None]


def test_weights_of_a_jitted_callee_are_freed_with_the_function():
    weights = jnp.arange(6.0) * 3
    ref, inner = weakref.ref(weights), jax.jit(lambda x, w=weights: jnp.tanh(x * w) + 1)
    check(lambda x, inner=inner: float(inner(x)[0]), (X,))
    del weights, inner
    cj.clear_cache()
    gc.collect()
    assert ref() is None


def test_jitted_callee_with_many_arguments_is_called_as_it_is():
    step = jax.jit(lambda arrays: [jnp.sin(x) * 2 for x in arrays])
    wrapper = check(lambda arrays: float(step(arrays)[0].sum()), ([X + n for n in range(30)],))
    assert not wrapper.compiled


def test_long_pure_helper_is_not_unrolled():
    def helper(x):
        for _ in [None] * 500:
            x = jnp.sin(x)
        return x

    assert max(len(cluster.primitives) for cluster in clusters(helper, X)) <= 128


def test_interpreter_back_end_runs_the_clusters():
    wrapper = cj.jit(two_clusters, must_compile=False, backend="interpreter")
    np.testing.assert_allclose(wrapper(X), two_clusters(X), rtol=1e-5)


def run_referee(clustered_seconds, plain_seconds, saving):
    """The share of 2,000 calls that is run plain."""
    referee, plain_calls = Referee(), 0
    for _ in range(2000):
        plain_calls += referee.prefers_plain
        if referee.prefers_plain:
            referee.note_plain(plain_seconds)
        else:
            referee.note_clustered(clustered_seconds, saving)
    return plain_calls / 2000


def test_referee_keeps_the_faster_way():
    assert run_referee(1.0, 5.0, saving=4.0) == 0
    assert run_referee(1.0, 1.5, saving=0.1) < 0.02
    assert run_referee(1.5, 1.0, saving=0.1) > 0.98


def test_clear_caches_forgets_traces():
    wrapper = check(two_clusters, (X,))
    jax.clear_caches()
    wrapper.clear()
    assert_same(wrapper(X), two_clusters(X))
    assert len(wrapper.compiled) == 1
