"""Runs the must-compile calls that hold host transfers."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jax_clusterjit import _compat
from jax_clusterjit._compat import Call, Outcome
from jax_clusterjit._host import directory, faults, interrupts, run
from jax_clusterjit._host.editing import with_dynamic_key
from jax_clusterjit._host.evaluator import UnknownControlFlow
from jax_clusterjit._host.primitives import await_earlier_calls
from jax_clusterjit._passes.transfers import Buffered, buffer_transfers
from jax_clusterjit._passes.transfers.log import deliver

RunOnXla = Callable[[Call], Outcome]
"""Takes a call through the scatter passes and the cache."""


class HostedRunner:
    """One for each function."""

    def __init__(self) -> None:
        # By jaxpr and mesh: one trace serves all meshes of one shape.
        self._programs: weakref.WeakKeyDictionary[Any, dict[Any, _Program]] = weakref.WeakKeyDictionary()

    def execute(self, call: Call, run_on_xla: RunOnXla) -> Outcome:
        """Runs a call that is made eagerly or under a transformation."""
        if _compat.is_eager() and (program := self._program(call, run_on_xla)):
            return program.execute(call, run_on_xla)
        try:
            return _run_with_effects(call, run_on_xla), None, False
        except Exception as error:
            if (cause := faults.original(error)) is error:
                raise
        raise cause

    def forget(self) -> None:
        """Forgets what was compiled."""
        self._programs.clear()

    def _program(self, call: Call, run_on_xla: RunOnXla) -> "_Program | None":
        programs, mesh = self._programs.setdefault(call.jaxpr, {}), call.mesh
        if mesh not in programs:
            with contextlib.suppress(UnknownControlFlow):
                buffered = buffer_transfers(call.jaxpr, call.platform)
                programs[mesh] = (
                    _CallsBack(call, buffered, run_on_xla)
                    if buffered.has_callbacks
                    else _SendsOnly(call, buffered)
                )
        return programs.get(mesh)


def _run_with_effects(call: Call, run_on_xla: RunOnXla) -> Any:
    """Leaves the transfers as they are, for a transformation to see."""
    key = directory.innermost()
    # A jaxpr under construction outlives this call, and must not keep its Host.
    if key == directory.NO_KEY or _compat.is_recording():
        return run_on_xla(call)[0]
    try:
        addressed = _compat.with_extras(call, with_dynamic_key(call.jaxpr))
    except UnknownControlFlow:
        return run_on_xla(call)[0]
    outputs = run_on_xla(addressed.with_operands([np.uint32(key), *call.operands]))[0]
    return call.traced.out_tree.unflatten(outputs)


class _SendsOnly:
    """A program whose records are all in its last output. C++ repeats its calls, and they do not wait."""

    def __init__(self, call: Call, buffered: Buffered) -> None:
        self._call = _compat.with_extras(call, buffered.jaxpr)
        self._out_tree = call.traced.out_tree
        self._log = buffered.log

    def execute(self, call: Call, run_on_xla: RunOnXla) -> Outcome:
        outcome = run_on_xla(self._call.with_operands(call.operands))
        return _compat.finished_by(self._finish, outcome)

    def _finish(self, outputs: list[Any]) -> Any:
        rows = outputs.pop()
        key = directory.innermost()
        if self._log.is_for_one_host and (mailbox := directory.peek(key)):
            mailbox.put_output(rows, self._log.unpack)
            mailbox.wait_for_room(self._log.sites[0], interrupts.check)
        else:
            await_earlier_calls()
            deliver(self._log, _compat.to_host(rows), run.Run(key), 0)
        return self._out_tree.unflatten(outputs)


class _CallsBack:
    """A program with callbacks, behind a C++ dispatcher of its own. A call waits, to raise their faults."""

    def __init__(self, call: Call, buffered: Buffered, run_on_xla: RunOnXla) -> None:
        rewritten = _compat.with_extras(call, buffered.jaxpr)
        self._log = buffered.log
        self._dispatch = _compat.flat_dispatcher(
            call.traced.params["name"], lambda *operands: run_on_xla(rewritten.with_operands(operands))
        )

    def execute(self, call: Call, run_on_xla: RunOnXla) -> Outcome:
        await_earlier_calls()
        ticket, this = run.start()
        try:
            *outputs, rows = self._dispatch(ticket.array, *call.operands)
            rows.block_until_ready()
            if this.fault is None:
                if self._log.sites and jax.process_count() == 1:
                    deliver(self._log, _compat.to_host(rows), this, 0)
                interrupts.check()
                return call.traced.out_tree.unflatten(outputs), None, False
        except BaseException as error:
            if this.fault is None or isinstance(error, KeyboardInterrupt):
                # Ctrl-C ends only the wait. As the fault, it ends the program too.
                this.fault = faults.original(error)
        finally:
            run.finish(ticket, is_over=this.fault is None)
        _compat.forget_failed_call()
        assert this.fault is not None
        raise this.fault


_Program = _SendsOnly | _CallsBack
