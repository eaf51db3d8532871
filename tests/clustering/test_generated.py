"""Seeded random programs, run with changing inputs, agree with eager JAX in results, types and effects.

The arrays hold small integers, so that no rounding can send the two down different branches.
"""

import linecache
import random

import jax.numpy as jnp
import numpy as np
import pytest

from tests.clustering.helpers import LAYERS, assert_same, best_effort, outcome, without_source
from tests.seeds import seeds

PREAMBLE = """
weight = jnp.arange(4)
calls = []
table = jnp.arange(40).reshape(10, 4) % 7
class Box:
    def step(self, v):
        self.count += 1
        if v[0] > 2:
            self.value = (self.value + v) % 6
def branching(v, n):
    if v[1] > n:
        return v // 2
    return v + 1 if n % 2 else v
def pure(v, n):
    return (v * weight + n) % 7
def impure(v):
    calls.append(len(calls))
    return (v + len(calls)) % 5
def f(a, b, n):
    global weight
    c, m, rate, log, buffer, box = a, 2, 0.5, [], np.arange(4, dtype=np.int32), Box()
    items = alias = [a, b]
    box.value, box.count, box.rows, state = b, 0, [], {'x': a, 'n': 1}
"""
STATE = "a, b, c, n, m, rate, log, items, alias is items, buffer, box.__dict__, state"


class Writer:
    def __init__(self, seed):
        self.choose = random.Random(seed).choice

    def array(self, depth=2):
        if not depth:
            return self.choose(
                ["a", "b", "c", "a", "b", "c", "items[0]", "box.value", "weight", "state['x']"]
            )
        x, y, n = self.array(depth - 1), self.array(depth - 1), self.integer(depth - 1)
        return self.choose(
            [
                *(x, f"({x} + {y})", f"({x} * {n})", f"({n} - {x})", f"jnp.maximum({x}, {y})", f"{x}[::-1]"),
                *(f"pure({x}, {n})", f"({x} + buffer)", f"jnp.where({x} > {n}, {x}, {y})", f"(-{x})"),
                *(f"{x}.at[{n} % 4].set({y}[1])", f"jax.vmap(lambda v: v + {n})({x})", f"{x}.cumsum()"),
                *(f"branching({x}, {n})", "table[m : m + 2].sum(0)"),
            ]
        )

    def integer(self, depth=1):
        if not depth:
            return self.choose(["n", "m", "3"])
        x = self.array(0)
        return self.choose(["n", "m", "(n + m)", "(m // 2)", f"int({x}[0])", f"{x}.max().item()", "len(log)"])

    def test(self):
        x, n = self.array(1), self.integer()
        tests = [f"{x}.sum() > {n}", f"({x} > 2).all()", f"{n} % 2", "rate < 1", f"not {x}[0] or {n} > 3"]
        return self.choose(tests)

    def statement(self, depth, in_loop, is_pure):
        name, x, n = self.choose("abc"), self.array(), self.integer()
        simple = [
            *(f"{name} = {x} % 9", f"{name} = {x} % 5", f"{name} += {self.array(0)} % 2", "a, b = b, c"),
            *(f"{self.choose('nm')} = {n} % 6", f"rate = rate / 2 + {n}", f"log.append({n})"),
            *(f"box.step({x})", f"box.rows.append({name})", f"state['x'] = {x} % 7", f"state['n'] += {n}"),
        ]
        rare = [
            f"return {STATE}",
            f"print({name}, {n})",
            f"m = 6 // {n}",
            f"raise ValueError(int({name}[0]))",
        ]
        effects = [
            *(f"alias[0] = {x} % 9", f"box.value += {name}", f"buffer[{n} % 4] += 1", f"weight = {x} % 3"),
            *(f"{name} = impure({x})", f"items = [{name}, b]", f"n = int({name}[{name} > 1].sum()) % 4"),
            *(f"{name} = {name}.at[{x} > 2].set({n})", f"log.append(np.sum(np.asarray({name})))"),
        ]
        kind = self.choose(
            ["simple"] * 3 + ["effect"] * (not is_pure) * 2 + ["if", "rare", "loop"] * bool(depth)
        )
        if kind in ("simple", "effect"):
            return [self.choose(simple if kind == "simple" else effects)]
        if kind == "rare":
            lines = [f"if {self.test()}:", "    " + self.choose(rare + ["break", "continue"] * 2 * in_loop)]
            handled = ["try:", *(f"    {line}" for line in lines), "except ValueError as e:", "    print(e)"]
            return lines if is_pure else self.choose([lines, handled])
        if kind == "if":
            body, orelse = (self.block(depth - 1, in_loop, is_pure) for _ in range(2))
            return [f"if {self.test()}:", *body, "else:", *orelse]
        i = f"i{depth}"
        heads = [
            [f"for {i} in range({n} % 3 + 8):", f"    m = (m + {i}) % 5"],
            [f"for {i}, c in enumerate(table):", f"    state['n'] = {i}"],
            [f"{i} = 0", f"while {i} < 6 and ({self.test()} or {i} < 3):", f"    {i} += 1"],
        ]
        orelse = self.choose([[], [], ["else:", "    n += 1"]])
        return [*self.choose(heads), *self.block(depth - 1, True, is_pure or self.choose([1, 1, 0])), *orelse]

    def block(self, depth, in_loop, is_pure, lengths=(1, 2, 3)):
        statements = [self.statement(depth, in_loop, is_pure) for _ in range(self.choose(lengths))]
        return [f"    {line}" for statement in statements for line in statement]


@pytest.mark.parametrize("seed", seeds(8))
def test_generated_program(seed, monkeypatch):
    text = PREAMBLE + "\n".join([*Writer(seed).block(3, False, False, [5]), f"    return {STATE}\n"])
    filename = f"<program {seed}>"
    if seed % 8 != 7:
        monkeypatch.setitem(linecache.cache, filename, (0, None, text.splitlines(True), filename))
    plain, f = (without_source(compile(text, filename, "exec")) for _ in range(2))
    wrapper = best_effort(f, LAYERS[{5: "base", 6: "no loops"}.get(seed % 8, "all")])
    rng = np.random.default_rng(seed)
    inputs = [(*jnp.asarray(rng.integers(0, 6, (2, 4))), int(rng.integers(4))) for _ in range(3)]
    for args in inputs * 2:
        assert_same(outcome(wrapper, args), outcome(plain, args), tolerance=0)
        for name in ("weight", "calls"):
            assert_same(f.__globals__[name], plain.__globals__[name])
