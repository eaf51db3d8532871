"""``cj.jit`` over ``jax.jit`` on programs from PyPI packages.

pip install -r benchmarks/requirements.txt
python -m benchmarks.third_party [--held-out] [program ...]
"""

import argparse
import collections
import pathlib
import re
import tempfile

import jax

import jax_clusterjit as cj
from benchmarks.programs import held_out, listed
from benchmarks.programs.packages import environments, inference, networks, simulation, solvers
from benchmarks.sweep import peak_bytes
from benchmarks.timing import check, first_call, geometric_mean, race

FIELDS = simulation, environments, inference, solvers, networks
TUNED = {name: program for field in FIELDS for name, program in listed(field).items()}
PROGRAMS = TUNED | listed(held_out)
UPDATE_HEAVY = 0.4


def share_of_updates(function, args):
    """How much of the time in XLA's kernels goes to those that update or copy an array."""
    seconds = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            jax.block_until_ready(function(*args))
        profile = jax.profiler.ProfileData.from_file(str(next(pathlib.Path(folder).rglob("*.xplane.pb"))))
    for event in (event for plane in profile.planes for line in plane.lines for event in line.events):
        if not event.name.startswith(("while", "cond", "end:")) and "hlo_op" in dict(event.stats):
            seconds[bool(re.search(r"scatter|update.slice|^copy\.", event.name))] += event.duration_ns
    return seconds[True] / seconds.total()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", default=list(TUNED))
    parser.add_argument("--held-out", action="store_true", help="run the programs that no rule was made from")
    options, speeds, heavy = parser.parse_args(), [], []
    print(f"JAX {jax.__version__:22}{'jax.jit':>12}{'updates':>9}{'speed':>8}{'memory':>8}{'first call':>12}")
    for name in listed(held_out) if options.held_out else options.programs:
        try:
            function, args = PROGRAMS[name]()
        except (ImportError, AttributeError) as error:  # The package does not support this JAX.
            print(f"{name:26}skipped: {error}")
            continue
        contenders, first_calls = [jit(function) for jit in (jax.jit, cj.jit)], []
        for contender in contenders:
            jax.clear_caches()
            first_calls.append(first_call(contender, *args))
        check(contenders[1](*args), contenders[0](*args), 1e-3)
        theirs, ours = race(contenders, args, seconds=1.0)
        their_bytes, our_bytes = (peak_bytes(f.lower(*args).compile()) for f in contenders)
        share = share_of_updates(contenders[0], args)
        speeds.append(theirs / ours)
        heavy += [theirs / ours] * (share >= UPDATE_HEAVY)
        print(
            f"{name:26}{theirs * 1e3:9.3f} ms{share:9.0%}{theirs / ours:8.2f}{our_bytes / their_bytes:8.2f}"
            f"{first_calls[1] / first_calls[0]:12.2f}",
            flush=True,
        )
    print(f"{'geometric mean':47}{geometric_mean(speeds):8.2f}")
    print(
        f"{f'of the {len(heavy)} with {UPDATE_HEAVY:.0%} in updates':47}{geometric_mean(heavy or [1]):8.2f}"
    )


if __name__ == "__main__":
    main()
