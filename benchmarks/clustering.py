"""Best-effort clustering beside eager JAX, the hand-split form and, if asked, ``torch.compile``.

python -m benchmarks.clustering [--torch] [--scale N] [PROGRAM ...]   time for each call, on changing data
python -m benchmarks.clustering --first [--torch] [PROGRAM ...]       time of the first call
python -m benchmarks.clustering --memory                              peak memory
"""

import argparse
import inspect
import itertools
import resource
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jax_clusterjit as cj
from benchmarks import everyday_programs  # noqa: F401  (it adds to PROGRAMS)
from benchmarks.branching_programs import PROGRAMS
from benchmarks.timing import check, first_call, geometric_mean, race


def contenders(name, scale, with_torch):
    """For each contender its function and how it takes an array; and the maker of arguments."""
    make, _ = PROGRAMS[name]
    size = inspect.signature(make).parameters["n"].default * scale
    plain, split, data = make(jnp, size)
    functions = {"eager": plain, "cj": cj.jit(make(jnp, size)[0], must_compile=False), "split": split}
    entries = {label: (function, jnp.asarray) for label, function in functions.items() if function}
    if with_torch and PROGRAMS[name][1] in ("ordinary", "mask"):
        import torch

        torch.compiler.reset()
        entries["torch"] = torch.compile(make(torch, size)[0]), torch.tensor
    return entries, data


def arguments(data, seed, convert):
    return jax.tree.map(lambda x: convert(np.float32(x)), data(np.random.default_rng(seed)))


def on_fresh_data(function, pool):
    inputs = itertools.cycle(pool)
    return lambda: function(*next(inputs))


def steady(names, scale, with_torch, seconds):
    ratios = {}
    for name in names:
        kind = PROGRAMS[name][1]
        entries, data = contenders(name, scale, with_torch)
        runners = []
        for label, (function, convert) in entries.items():
            # Eager JAX must not meet a mask's count twice. Elsewhere each timed call runs all the inputs.
            pool = [arguments(data, seed, convert) for seed in range(200 if kind == "mask" else 4)]
            expected = entries["eager"][0](*arguments(data, 0, jnp.asarray))
            for inputs in [] if label == "eager" else (pool * 8)[:32]:
                function(*inputs)
            check(jax.tree.map(np.asarray, function(*pool[0])), jax.tree.map(np.asarray, expected), 2e-3)
            runners.append(
                on_fresh_data(function, pool[32:])
                if kind == "mask"
                else lambda f=function, pool=pool: [jax.block_until_ready(f(*x)) for x in pool]
            )
        times = race(runners, seconds=seconds, min_rounds=3)
        times = {label: t / (1 if kind == "mask" else 4) for label, t in zip(entries, times, strict=True)}
        ratios[name] = {label: t / times["cj"] for label, t in times.items() if label != "cj"}
        row = "".join(f"  {label} {ratio:7.2f}x" for label, ratio in ratios[name].items())
        print(f"{name:20} {kind:8} cj {times['cj'] * 1e3:7.3f} ms, against:{row}", flush=True)
    for kinds in (["ordinary"], ["ordinary", "mask"], ["everyday"]):
        rows = [row for name, row in ratios.items() if PROGRAMS[name][1] in kinds]
        if not rows:
            continue
        means = "".join(f"  {label} {geometric_mean([row[label] for row in rows]):.2f}x" for label in rows[0])
        print(f"geometric mean of {len(rows)} ({' and '.join(kinds)}):{means}")


def first(names, scale, with_torch):
    """Run it with an empty TORCHINDUCTOR_CACHE_DIR for PyTorch's time with nothing cached."""
    for name in names:
        entries, data = contenders(name, scale, with_torch)
        row = ""
        for label, (function, convert) in entries.items():
            jax.clear_caches()
            inputs = arguments(data, 0, convert)
            row += f"  {label} {first_call(function, *inputs):.2f} + {first_call(function, *inputs):.2f} s"
        print(f"{name:20} first + second call:{row}", flush=True)


def long_loop(x, count, report):
    for step in range(count):
        x = jnp.tanh(x * 1.01 + 0.001 * (step % 7))
        report(step)
    return x


def large_arrays(x, count, report):
    total = x
    for step in range(count):
        total = total * 0.5 + jnp.sin(jax.device_put(np.full(x.shape, step, np.float32)))
        report(step)
    return total


def measure_memory(name, is_clustered):
    """Prints the process's peak, in MiB: before the loop, a tenth of the way through it, and after it."""
    function, size, count = {
        "long_loop": (long_loop, 64, 100_000),
        "large_arrays": (large_arrays, 1 << 24, 20),
    }[name]
    peaks = []

    def report(step):
        if step in (-1, count // 10, count - 1):
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)

    jnp.ones(1).block_until_ready()
    report(-1)
    function = cj.jit(function, must_compile=False) if is_clustered else function
    function(jnp.ones(size), count, report).block_until_ready()
    report(-1)
    print(
        f"{name:14} {'cj' if is_clustered else 'eager':6}", *peaks[:2], peaks[-1], "MiB (start, tenth, end)"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("programs", nargs="*", default=list(PROGRAMS))
    parser.add_argument("--scale", type=int, default=1, help="multiplies each program's size")
    parser.add_argument("--seconds", type=float, default=0.5, help="spent timing each program")
    for flag in ("--torch", "--first", "--memory"):
        parser.add_argument(flag, action="store_true")
    options = parser.parse_args()
    print("JAX", jax.__version__)
    if options.memory:
        for case in itertools.product(("long_loop", "large_arrays"), (False, True)):
            script = f"from benchmarks.clustering import measure_memory; measure_memory(*{case})"
            subprocess.run([sys.executable, "-c", script], check=True)
    elif options.first:
        first(options.programs, options.scale, options.torch)
    else:
        steady(options.programs, options.scale, options.torch, options.seconds)


if __name__ == "__main__":
    main()
