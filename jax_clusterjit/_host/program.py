"""What the callbacks of one lowered program share, so that a fault in one of them ends all devices."""

import re
import threading
import weakref
from typing import Any

import jax

from jax_clusterjit import _compat
from jax_clusterjit._host import directory, faults, interrupts
from jax_clusterjit._host.run import Run
from jax_clusterjit._host.transfer import KeyUses

# The runs that `cj.jit` did not start, by program and dynamic key. Each lives while a device is in a
# callback of it, or, once it has failed, until its call ends.
_shared_runs: weakref.WeakValueDictionary[tuple[int, int], Run] = weakref.WeakValueDictionary()
_failed_runs: dict[tuple[int, int], Run] = {}


class Program:
    def __init__(self, ctx: Any) -> None:
        self.keys = KeyUses()
        self.device_count = _compat.device_count(ctx)
        self._platform = _compat.lowering_platforms(ctx)[0]
        self._module = ctx.module_context.module if self.device_count > 1 else None
        self._lock = threading.Lock()

    @classmethod
    def of(cls, ctx: Any) -> "Program":
        """That of the module which is being lowered."""
        kept = ctx.module_context.keepalives
        if not (program := next((thing for thing in kept if isinstance(thing, cls)), None)):
            kept.append(program := cls(ctx))
        return program

    def shared_run(self, dynamic_key: int) -> Run:
        """The run of a call that `cj.jit` did not start."""
        if self.device_count == 1:
            return Run()
        with self._lock:
            return _shared_runs.setdefault((id(self), dynamic_key), Run())

    def keep_failed(self, dynamic_key: int, run: Run) -> None:
        """Keeps a `shared_run` for the other devices, and for `after_call`."""
        if self.device_count > 1:
            _failed_runs[id(self), dynamic_key] = run

    def may_raise(self, run: Run, callback: object) -> bool:
        """Whether a device may raise the fault of ``run`` now. If not, it must go on with made-up values."""
        with self._lock:
            if run.gathering is None:
                must_agree = self._module is not None and _may_have_collectives(self._module)
                run.gathering = faults.Gathering(
                    min(self.device_count, jax.local_device_count(self._platform)) if must_agree else 1
                )
        return run.gathering.may_raise(callback)


def _may_have_collectives(module: Any) -> bool:
    """False only for a program that is one ``shard_map``, in which no device waits for another."""
    main = next(function for function in module.body if function.attributes["sym_name"].value == "main")
    names = [op.operation.name for op in main.regions[0].blocks[0]]
    if [name for name in names[:-1] if name != "stablehlo.constant"] != ["sdy.manual_computation"]:
        return True
    text = module.operation.get_asm(large_elements_limit=1)
    return bool(re.search(r"all_reduce|all_gather|all_to_all|collective_|reduce_scatter", text))


def before_call() -> None:
    """Lets the records of earlier calls go first, since a call under another jit may use any Host."""
    for mailbox in directory.open_mailboxes():
        mailbox.await_outputs()


def after_call(failure: BaseException | None) -> None:
    """Raises the fault of a call under another jit, also if its devices ran on to the end."""
    fault = failure and faults.original(failure)
    for name, run in list(_failed_runs.items()):
        # Nothing ties such a run to its caller but the Host. One of another thread's is left for it.
        if run.fault is fault or not directory.is_of_another_context(name[1]):
            _failed_runs.pop(name, None)
            _shared_runs.pop(name, None)
            fault = fault or run.fault
    if fault is not None:
        raise fault
    interrupts.check()
