"""``cj.jit`` over ``jax.jit`` across sizes and outer transformations. The cost model is fitted to this.

python -m benchmarks.sweep [--unseen | --routines | --carries] [--sizes 8 1e5] [--under vmap] [program ...]
"""

import argparse

import jax
import jax.numpy as jnp

import jax_clusterjit as cj
from benchmarks.programs import arrays, carries, grids, listed, loops, routines, unseen
from benchmarks.timing import check, geometric_mean, race

TUNED = listed(grids) | listed(arrays) | listed(loops)
PROGRAMS = TUNED | listed(unseen) | listed(routines) | listed(carries)
WITHOUT_GRADIENT = {
    "batched_trajectories",
    "collatz_paths",
    "convolutional_training_loop",
    "game_of_life",
    "poisson_until_converged",
    "pooled_layer_gradient",
}
LANES = 4


def under_vmap(function):
    return jax.vmap(function)


def under_grad(function):
    return jax.jit(jax.grad(lambda *args: sum((leaf**2).sum() for leaf in jax.tree.leaves(function(*args)))))


OUTER = {"plain": lambda function: function, "vmap": under_vmap, "grad": under_grad}


def measure(make, size, outer, seconds):
    """The speed of ``cj.jit`` and its peak memory, as ratios. ``None`` if nothing was rewritten."""
    function, args = make(max(8, size // LANES) if outer == "vmap" else size)
    if outer == "vmap":
        args = tuple(jnp.stack([arg] * LANES) for arg in args)
    contenders = [OUTER[outer](jit(function)) for jit in (jax.jit, cj.jit)]
    lowered = [(f if hasattr(f, "lower") else jax.jit(f)).lower(*args) for f in contenders]
    if lowered[0].as_text() == lowered[1].as_text():
        return None
    executables = [program.compile() for program in lowered]
    check(executables[1](*args), executables[0](*args), 1e-3)
    theirs, ours = race(executables, args, seconds=seconds, min_rounds=3)
    their_bytes, our_bytes = (peak_bytes(executable) for executable in executables)
    return theirs / ours, our_bytes / their_bytes


def peak_bytes(executable):
    stats = executable.memory_analysis()
    return stats.argument_size_in_bytes + stats.output_size_in_bytes + stats.temp_size_in_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", default=list(TUNED))
    for module in (unseen, routines, carries):
        flag = "--" + module.__name__.rpartition(".")[2]
        parser.add_argument(
            flag, dest="group", action="store_const", const=listed(module), help=module.__doc__
        )
    parser.add_argument("--sizes", nargs="+", type=float, default=[8, 1e3, 3e4, 1e6])
    parser.add_argument("--under", nargs="+", choices=list(OUTER), default=list(OUTER))
    parser.add_argument("--seconds", type=float, default=0.3, help="of timing for each cell")
    options = parser.parse_args()
    columns = [(outer, int(size)) for outer in options.under for size in options.sizes]
    print(
        f"JAX {jax.__version__}. '=': the same program as jax.jit's. In brackets: peak memory, if over 1.02."
    )
    print(" " * 26 + "".join(f"{f'{outer} {size:.0e}':>14}" for outer, size in columns))
    speeds = {column: [] for column in columns}
    for name in options.group or options.programs:
        print(f"{name:26}", end="")
        for outer, size in columns:
            if outer == "grad" and name in WITHOUT_GRADIENT:
                print(" " * 14, end="")
                continue
            result = measure(PROGRAMS[name], size, outer, options.seconds)
            speed, memory = result or (1.0, 1.0)
            speeds[outer, size].append(speed)
            cell = f"{speed:.2f}" + (f" [{memory:.2f}]" if memory > 1.02 else "") if result else "="
            print(f"{cell:>14}", end="", flush=True)
        print()
    for label, summary in (("geometric mean", geometric_mean), ("least", min)):
        print(f"{label:26}" + "".join(f"{summary(ratios or [1.0]):14.2f}" for ratios in speeds.values()))


if __name__ == "__main__":
    main()
