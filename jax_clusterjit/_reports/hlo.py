"""The time of each operation of XLA's executables, and the user's lines that it stands for."""

import codecs
import collections
import pathlib
import re
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend.backend

_TEXT = r'"((?:[^"\\]|\\.)*)"'
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = .*? ([a-z][\w-]*)\(([^)]*)\)")
_NAMES = re.compile(r"%([^,\s}]+)")
_COMPUTATION = re.compile(r"(?:ENTRY )?%(\S+) .*\{$")
_CALLEES = re.compile(r"(?:calls|to_apply|body|condition|_computations?)=(\{[^}]*\}|%[^,\s]+)")
_METADATA = re.compile(rf"metadata=\{{.*?op_name={_TEXT}.*?stack_frame_id=(\d+)")


class Instruction(NamedTuple):
    opcode: str = ""
    operands: Sequence[str] = ()
    callees: Sequence[str] = ()
    # A ``"file:line"``, and a name stack that ends in the name of a primitive. XLA often loses both.
    source: str = ""
    name_stack: str = ""


def measure(run: Callable[[], Any], times: int) -> Iterator[tuple["Module", dict[str, float]]]:
    """Each module that XLA executes in so many calls of ``run``, and the mean seconds of its instructions."""
    taken: list[Any] = []
    for (_, name), seconds in sorted(_trace(run, times).items(), reverse=True):
        module = _find_module(name, seconds, taken)
        # The time of a loop is that of the instructions in it.
        yield (
            module,
            {n: spent / times for n, spent in seconds.items() if seconds.keys().isdisjoint(module.within(n))},
        )


def _trace(run: Callable[[], Any], times: int) -> dict[tuple[int, str], dict[str, float]]:
    """By the id and name of a module, the seconds of its instructions."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(times):
                run()
        data = jax.profiler.ProfileData.from_file(str(next(pathlib.Path(folder).rglob("*.xplane.pb"))))
    started, ended = [], {}
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        for event in (event for plane in data.planes for line in plane.lines for event in line.events):
            stats: dict[str, Any] = dict(event.stats)
            if event.name.startswith("end: "):  # An operation on a thread pool ends after its own event.
                ended[stats.get("_c")] = event.start_ns
            elif "hlo_op" in stats:
                module = stats.get("program_id", 0), stats["hlo_module"]
                started.append((module, stats["hlo_op"], stats.get("_p", -1), event.start_ns, event.end_ns))
    seconds: dict[Any, Any] = collections.defaultdict(lambda: collections.defaultdict(float))
    for module, operation, link, start, end in started:
        seconds[module][operation] += (max(end, ended.get(link, 0)) - start) / 1e9
    return seconds


def _find_module(name: str, instructions: Collection[str], taken: list[Any]) -> "Module":
    """The newest that fits and is not ``taken``. A GPU's modules do not keep the ids that events give."""
    backends = jax.extend.backend.backends().values()
    for executable in (executable for backend in backends for executable in backend.live_executables()):
        for compiled in () if executable in taken else executable.hlo_modules():
            module = Module(compiled.to_string() if compiled.name == name else "")
            if module.instructions.keys() >= set(instructions):
                taken.append(executable)
                return module
    return Module("")


class Module:
    """What a profile needs from the text of a compiled module."""

    def __init__(self, text: str) -> None:
        files = {
            n: _unescape(name)
            for n, name in re.findall(rf"^(\d+) {_TEXT}$", _section(text, "FileNames"), re.M)
        }
        places = re.findall(r"^(\d+) \{file_name_id=(\d+) function_name_id=\d+ line=(\d+)", text, re.M)
        lines = {number: f"{files[file]}:{line}" for number, file, line in places}
        frames = {n: lines[place] for n, place in re.findall(r"^(\d+) \{file_location_id=(\d+)", text, re.M)}
        self.instructions = collections.defaultdict[str, Instruction](Instruction)
        self.users = collections.defaultdict[str, list[str]](list)
        self._members = collections.defaultdict[str, list[str]](list)
        computation = ""
        for line in text.splitlines():
            if match := _COMPUTATION.match(line):
                computation = match[1]
            elif match := _INSTRUCTION.match(line):
                name, opcode, operands = match[1], match[2], _NAMES.findall(match[3])
                callees = _NAMES.findall(" ".join(_CALLEES.findall(line)))
                # XLA gives a shared constant, or a broadcast of one, the line of any of its readers.
                metadata = opcode not in ("constant", "broadcast", "parameter") and _METADATA.search(line)
                origin = (frames.get(metadata[2], ""), _unescape(metadata[1])) if metadata else ()
                self.instructions[name] = Instruction(opcode, operands, callees, *origin)
                self._members[computation].append(name)
                for operand in operands:
                    self.users[operand].append(name)

    def within(self, name: str) -> list[str]:
        """The instructions that an instruction calls, at any depth."""
        direct = [inner for callee in self.instructions[name].callees for inner in self._members[callee]]
        return [*direct, *(deeper for inner in direct for deeper in self.within(inner))]


def _section(text: str, title: str) -> str:
    return text.partition(f"\n{title}\n")[2].partition("\n\n")[0]


def _unescape(text: str) -> str:
    return codecs.decode(text, "unicode_escape").encode("latin-1").decode(errors="replace")
