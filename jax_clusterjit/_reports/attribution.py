"""Matches the instructions of a compiled module with the lines of the program as written."""

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence

from jax.extend.core import JaxprEqn

from jax_clusterjit._numpy import bytes_of, flops_of
from jax_clusterjit._reports.hlo import Instruction, Module
from jax_clusterjit._reports.sites import Site, site_of

# A primitive at a site.
_Part = tuple[Site, str]

_ADDED_BY_XLA = Site("(added by XLA)", "unknown:0", "")

# Beside an addition, about what one element of any other function costs. This only orders fused lines.
_SLOW_FUNCTION = 16
_QUICK = """
    abs add add_any and dot_general eq ge gt le lt max min mul ne neg not or sub xor
""".split()  # noqa: SIM905

# The costly opcodes that XLA rebuilds without their metadata, and how their primitives' names begin.
_REBUILT = {"convolution": ("conv_general",), "dot": ("dot_general",), "reduce-window": ("cum", "reduce_")}


class Attribution:
    def __init__(self, runs: Iterable[tuple[JaxprEqn, int]]) -> None:
        self._flops, self._bytes = collections.Counter[_Part](), collections.Counter[_Part]()
        self._positions = collections.defaultdict[_Part, list[int]](list)
        self._at_source = collections.defaultdict[str, dict[Site, set[str]]](dict)
        for position, (eqn, count) in enumerate(runs):
            site, name = part = site_of(eqn), eqn.primitive.name
            self._flops[part] += count * flops_of(eqn)
            self._bytes[part] += count * bytes_of(eqn)
            self._positions[part].append(position)
            self._at_source[site.source].setdefault(site, set()).add(name)

    def share(
        self, measured: Iterable[tuple[Module, dict[str, float]]]
    ) -> Iterator[tuple[list[Site], float, int, int]]:
        """For each instruction that ran: its sites, the costliest first, and its seconds, flops and bytes."""
        found = []
        for module, seconds in measured:
            parts = self._parts(module, list(seconds))
            found += [(parts[name], spent) for name, spent in seconds.items()]
        claims = collections.Counter(part for parts, _ in found for part in parts)
        for parts, spent in found:
            weights = collections.Counter[Site]()
            for part in parts:
                weights[part[0]] += (
                    self._flops[part] * (1 if part[1] in _QUICK else _SLOW_FUNCTION) + self._bytes[part]
                )
            flops, moved = (sum(cost[p] // claims[p] for p in parts) for cost in (self._flops, self._bytes))
            yield [site for site, _ in weights.most_common()] or [_ADDED_BY_XLA], spent, flops, moved

    def _parts(self, module: Module, names: Sequence[str]) -> dict[str, list[_Part]]:
        contents = {name: [module.instructions[n] for n in (name, *module.within(name))] for name in names}
        named = {name: [part for inner in contents[name] for part in self._named(inner)] for name in names}

        def nearest(
            name: str, neighbours: Callable[[str], Sequence[str]], parts: dict[str, list[_Part]]
        ) -> list[_Part]:
            queue, seen = collections.deque(neighbours(name)), set()
            while queue and not parts.get(queue[0]):
                seen.add(current := queue.popleft())
                queue.extend(n for n in neighbours(current) if n not in seen)
            return parts[queue[0]] if queue else []

        def operands(name: str) -> Sequence[str]:
            return module.instructions[name].operands

        placed = {name: list(parts) for name, parts in named.items()}
        claimed = {part for parts in named.values() for part in parts}
        for name in names:
            for opcode in {inner.opcode for inner in contents[name] if not inner.source} & _REBUILT.keys():
                after = nearest(name, module.users.__getitem__, named)
                guess = self._between(
                    _REBUILT[opcode], nearest(name, operands, named), named[name] or after, claimed
                )
                placed[name] += guess
                claimed.update(guess)
        # A copy or a change of layout is there for what reads it.
        return {
            name: list(
                dict.fromkeys(
                    parts
                    or nearest(name, module.users.__getitem__, placed)
                    or nearest(name, operands, placed)
                )
            )
            for name, parts in placed.items()
        }

    def _named(self, instruction: Instruction) -> list[_Part]:
        sites, name = self._at_source.get(instruction.source), instruction.name_stack.rpartition("/")[2]
        if not sites:
            return []
        site = max(
            sites, key=lambda s: (_is_within(s.scope, instruction.name_stack), name in sites[s], len(s.scope))
        )
        # What a rewrite made stands for all that its line did.
        return [(site, name)] if name in sites[site] else [(site, old) for old in sorted(sites[site])]

    def _between(
        self, prefixes: tuple[str, ...], before: Sequence[_Part], after: Sequence[_Part], claimed: set[_Part]
    ) -> list[_Part]:
        """The primitive of a kind that the program runs after ``before``, and last before ``after``."""
        first = max((self._positions[part][0] for part in before), default=-1)
        last = max((self._positions[part][-1] for part in after), default=float("inf"))
        candidates = [
            (first <= position <= last, part not in claimed, position if after else -position, part)
            for part, positions in self._positions.items()
            if part[1].startswith(prefixes)
            for position in positions
        ]
        return [max(candidates)[-1]] if candidates else []


def _is_within(scope: str, name_stack: str) -> bool:
    """A name stack has the scopes among the names of calls and transformations."""
    padded, names = (text.replace("(", "/").replace(")", "/") for text in (f"/{name_stack}", scope))
    return all(f"/{name}/" in padded for name in names.split("/") if name)
