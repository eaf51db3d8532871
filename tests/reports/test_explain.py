import functools
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_clusterjit as cj
from jax_clusterjit._reports import trips
from tests.interpreter.oracle import no_compilation
from tests.reports.lines import line_of

X = np.ones((8, 8), np.float32)
PRODUCT = 2 * 8**3


def flops_at(report, fun, marker):
    return sum(row.flops for row in report.cost.rows if row.source == line_of(fun, marker))


def test_rewrites_name_their_line_and_follow_the_mode():
    def fun(x):
        return x.at[2].set(0)  # update

    with no_compilation():
        report = cj.explain(cj.jit(fun, scatter="all"), X)
    assert {rewrite.source for rewrite in report.rewrites} == {line_of(fun, "update")}
    assert report.rewrites[0].rule in str(report)
    assert cj.explain(cj.jit(fun, scatter="off"), X).rewrites == []


def test_a_must_compile_function_is_one_cluster():
    (cluster,) = cj.explain(cj.jit(lambda x: jax.nn.relu(x @ x), scope="all"), X).clusters
    assert (cluster.scope, cluster.compiled) == ("all", True)
    assert cluster.primitives[0] == "dot_general" and "max" in cluster.primitives


def test_cost_agrees_with_xla_where_there_is_no_loop():
    def fun(x, images):
        return x @ x + 1, lax.conv(images, images[:, :, :3, :3], (1, 1), "VALID")

    args = X, np.ones((2, 3, 9, 9), np.float32)
    lowered = jax.jit(fun).lower(*jax.device_put(args, jax.devices("cpu")[0]))
    assert cj.explain(fun, *args).cost.flops == lowered.cost_analysis()["flops"]
    assert cj.explain(jnp.add, X, X).cost.bytes == 3 * X.nbytes


def test_cost_is_by_line_scope_and_call_site():
    square = jax.jit(lambda x: x @ x)

    def fun(x):
        with cj.scope("outer"):
            x = jnp.einsum("ij,jk->ik", x, x)  # einsum
            with jax.named_scope("inner"):
                x = square(square(x))
        return square(x)

    report = cj.explain(fun, X)
    assert {row.scope: row.flops for row in report.cost.rows} == {
        "outer": PRODUCT,
        "outer/inner": 2 * PRODUCT,
        "": PRODUCT,
    }
    assert flops_at(report, fun, "einsum") == PRODUCT


def loops(x, n):
    def inner(i, x):
        return lax.cond(
            i % 3 == 0,
            lambda: x @ x,  # branch
            lambda: x,
        )

    def outer(x, _):
        x = lax.fori_loop(0, n, inner, x)
        return x @ x, None  # scan

    return lax.scan(outer, x, length=5)[0]


def test_loops_count_by_their_trips_and_branches_as_taken():
    report = cj.explain(loops, X, 7)
    assert (flops_at(report, loops, "scan"), flops_at(report, loops, "branch")) == (
        5 * PRODUCT,
        5 * 3 * PRODUCT,
    )
    assert report.cost.uncounted == []


def test_a_loop_that_ends_on_its_data():
    def fun(x):
        return lax.while_loop(
            lambda x: x[0, 0] < 100,
            lambda x: x * 2,  # body
            x,
        )

    assert flops_at(cj.explain(fun, X), fun, "body") == 7 * X.size


def test_counting_needs_only_what_decides_and_runs_no_effects():
    seen, huge = [], jax.ShapeDtypeStruct((1 << 16, 1 << 16), jnp.float32)

    def fun(x, n):
        def body(_, x):
            jax.debug.callback(seen.append, x[0, 0])
            return x @ x  # product

        return lax.fori_loop(0, n, body, x)

    assert flops_at(cj.explain(fun, huge, 3), fun, "product") == 3 * 2 * (1 << 48)
    assert not seen


def test_an_unknown_count_is_shown_as_such(monkeypatch):
    report = cj.explain(loops, X, jax.ShapeDtypeStruct((), jnp.int32))
    assert flops_at(report, loops, "branch") == 5 * PRODUCT
    assert report.cost.uncounted and "not known" in str(report)
    monkeypatch.setattr(trips, "MAX_TRIPS", 100)
    assert cj.explain(lambda x: lax.while_loop(lambda x: x > 0, lambda x: x * 1, x), 1.0).cost.uncounted


def branchy(x):
    with cj.scope("first"):
        x = jnp.tanh(x @ x) * 2 + 1
    for _ in range(3):
        if x.sum() > 0:  # branch
            with cj.scope("<b>second</b> & \\n"):
                x = jnp.sin(x @ x).at[1:].add(1.0) ** 2  # work
    return x


def test_a_best_effort_function():
    report = cj.explain(cj.jit(branchy, must_compile=False), X)
    assert report.clusters[0].scope == "first"
    assert line_of(branchy, "branch") in {cluster.source for cluster in report.clusters}
    assert 3 * PRODUCT < flops_at(report, branchy, "work") < 4 * PRODUCT


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_the_graph_shows_clusters_and_scopes_as_text():
    pytest.importorskip("graphviz")
    page = cj.explain(branchy, X)._repr_html_()
    picture = page[page.index("<svg") : page.index("</svg>")]
    assert "cluster 1" in picture and "&lt;b&gt;second&lt;/b&gt; &amp; \\n" in picture
    assert "<b>" not in page


def test_without_graphviz_there_is_a_hint(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "jax-clusterjit[plot]" in cj.explain(jnp.sin, X)._repr_html_()


def test_lines_that_defeat_dynamic_shapes():
    def fun(x):
        return jnp.fft.fft(x, axis=0)  # exact

    report = cj.explain(cj.jit(fun, dynamic_shapes=("n, _",)), X[:5])
    assert [fallback.source for fallback in report.shape_fallbacks] == [line_of(fun, "exact")]


class Model:
    @functools.partial(cj.jit, static_argnums=0)
    def square(self, x):
        return x @ x


class JaxModel:
    @functools.partial(jax.jit, static_argnums=0)
    def square(self, x):
        return x @ x


@pytest.mark.parametrize(
    "call",
    [
        (Model().square, X),
        (functools.partial(Model.square, Model()), X),
        (jax.jit(lambda x, how: getattr(jnp, how)(x, x), static_argnums=1), X, "dot"),
        (lambda tree: tree["f"](tree["x"], tree["x"]), {"f": jnp.dot, "x": X, "name": "text"}),
        (lambda x, n: jnp.linalg.matrix_power(x, n), X, 2),
        (jax.vmap(jax.jit(lambda x: x @ x)), X[None]),
        (JaxModel().square, X),
        (jax.vmap(JaxModel().square), X[None]),
    ],
)
def test_each_kind_of_function(call):
    assert cj.explain(*call).cost.flops == PRODUCT


def test_a_transformation_of_a_jitted_function_is_not_dropped():
    assert "cos" in cj.explain(jax.grad(jax.jit(lambda x: jnp.sin(x))), 1.0).clusters[0].primitives


def test_a_plain_function_is_traced_anew():
    steps = [jnp.sin]
    fun = lambda x: steps[0](x)  # noqa: E731
    assert cj.explain(fun, X).clusters[0].primitives == ["sin"]
    steps[0] = jnp.cos
    assert cj.explain(fun, X).clusters[0].primitives == ["cos"]


@pytest.mark.parametrize("report", [cj.explain, cj.profile, cj.verify, cj.find_nan])
def test_bad_calls(report):
    with pytest.raises(TypeError, match="takes a function"):
        report(X, X)
    with pytest.raises(TypeError, match="inside jit"):
        jax.jit(lambda x: report(jnp.sin, x))(X)
    with pytest.raises(TypeError, match="incompatible shapes"):
        report(jnp.add, X, X[:3])
    if report is not cj.explain:
        with pytest.raises(TypeError, match="needs an array for x"):
            report(lambda x: x, jax.ShapeDtypeStruct((), jnp.float32))


def test_rewrites_within_a_function_that_is_one_equation_until_it_is_lowered():
    report = cj.explain(cj.jit(lambda x: jnp.nonzero(x > 0, size=5), scatter="all"), X)
    assert "scatter_to_loop" in {rewrite.rule for rewrite in report.rewrites}
