"""These check where time is put, on work that differs a hundredfold, and never how much it is."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_clusterjit as cj
from tests.interpreter.oracle import no_compilation, normal
from tests.reports.lines import line_of

X = normal(300, 300)


def heavy(x):
    with cj.scope("<i>$\\heavy$ é"):
        return lax.fori_loop(0, 2, _sort_both_ways, x)


def _sort_both_ways(_, x):
    return lax.sort((x.T, x), num_keys=2)[1]  # hot


def model(x):
    small = jnp.tanh(x[0])
    return heavy(x)[0] + small


@pytest.mark.parametrize(
    "options", [{}, {"backend": "interpreter"}, {"must_compile": False}, {"donate_argnums": 0}]
)
@pytest.mark.filterwarnings("ignore:Some donated")
def test_the_hot_line_comes_first(options):
    x = jnp.asarray(X)
    report = cj.profile(cj.jit(model, **options), x)
    top = report.rows[0]
    assert (top.function, top.source, top.scope) == (
        "_sort_both_ways",
        line_of(_sort_both_ways, "hot"),
        "<i>$\\heavy$ é",
    )
    assert top.flops > X.size and top.bytes > X.nbytes
    assert [row.seconds for row in report.rows] == sorted((row.seconds for row in report.rows), reverse=True)
    assert next(iter(report.by("scope"))) == top.scope
    assert not x.is_deleted()


def test_the_interpreter_is_profiled_without_xla():
    with no_compilation():
        assert cj.profile(cj.jit(model, backend="interpreter"), X).backend == "the interpreter"


def test_a_fusion_names_all_its_lines():
    def fun(x):
        y = x + 1  # cheap
        return jnp.sin(y)  # costly

    report = cj.profile(fun, X)
    (row,) = report.rows
    assert (row.source, row.fused, row.flops) == (
        line_of(fun, "costly"),
        (line_of(fun, "cheap"),),
        2 * X.size,
    )
    assert "fused with" in str(report)


def test_operations_whose_metadata_xla_drops_keep_their_lines():
    def fun(images, kernel):
        x = lax.conv(images, kernel, (1, 1), "SAME")  # first
        x = lax.conv(jnp.tanh(x), kernel, (1, 1), "SAME")  # second
        return jnp.cumsum(x.ravel())  # running

    rows = cj.profile(fun, normal(2, 8, 32, 32), normal(8, 8, 5, 5)).rows
    assert {line_of(fun, marker) for marker in ("first", "second", "running")} <= {row.source for row in rows}
    assert all(row.source != "unknown:0" for row in rows)


def test_clusters_that_compile_alike_keep_their_own_lines():
    def fun(x):
        y = jnp.sin(jnp.cos(x) * 2 + 1)  # before
        np.asarray(y)
        return jnp.sin(jnp.cos(y[:2]) * 3 + 1)  # after

    rows = cj.profile(cj.jit(fun, must_compile=False), jnp.asarray(X)).rows
    assert {row.source for row in rows} == {line_of(fun, "before"), line_of(fun, "after")}


def test_an_executable_on_disk_does_not_lend_its_lines(tmp_path):
    code = """import jax.numpy as jnp, jax_clusterjit as cj
for line in "", "\\n":
    print(cj.profile(eval(compile(line + "lambda x: jnp.sin(x)", "f", "eval")), jnp.ones(9)).rows[0].source)
"""
    on_disk = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | on_disk, text=True)
    assert printed.split() == ["f:1", "f:2"]


def test_twin_functions_keep_their_own_lines():
    def fun(x):
        return jnp.cos(x)

    cj.jit(fun)(X)

    def fun(x):
        return jnp.cos(x)  # twin

    entries = cj.cache_info().entries
    assert cj.profile(cj.jit(fun), X).rows[0].source == line_of(fun, "twin")
    assert cj.cache_info().entries <= entries


@pytest.mark.parametrize("options", [{}, {"backend": "interpreter"}])
def test_effects_happen_once(options):
    def fun(x):
        cj.send_to_host("sum", x.sum())
        return x

    with cj.Host() as host:
        assert cj.profile(cj.jit(fun, **options), np.ones(3)).runs == 1
        assert host.drain("sum") == [3]


def test_a_function_that_branches_and_has_effects():
    def fun(x):
        cj.send_to_host("sum", x.sum())
        return x * 2 if x[0] > 0 else x

    with cj.Host() as host:
        assert cj.profile(cj.jit(fun, must_compile=False), jnp.ones(3)).runs == 1
        assert host.drain("sum") == [3, 3]


def test_a_function_that_does_nothing():
    assert "0 s" in cj.profile(cj.jit(lambda: None, backend="interpreter"))._repr_html_()


def test_the_picture_and_the_table_keep_names_as_text():
    pytest.importorskip("matplotlib")
    report = cj.profile(cj.jit(jax.grad(lambda x: model(x).sum()), backend="interpreter"), X[:9, :9])
    page = report._repr_html_()
    assert "<svg" in page and "<i>" not in page and "&lt;i&gt;$\\heavy$ é" in page
    with pytest.raises(ValueError, match="grouped by"):
        report.by("line")
