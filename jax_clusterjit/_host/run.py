"""One execution of a program, as the host sees it: its Host, its transfers and its fault."""

import collections
import contextvars
import functools
import itertools
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_clusterjit import _compat
from jax_clusterjit._host import directory, interrupts, records
from jax_clusterjit._host.faults import Gathering
from jax_clusterjit._host.layout import Layout
from jax_clusterjit._host.mailbox import Channel
from jax_clusterjit._host.transfer import Transfer

OFF = -1
"""Stands for the dynamic key of a lane that is switched off."""

_MAX_FAILED = 16

_numbers = itertools.count(1)


class Run:
    """``host_key`` names the Host of the transfers that have no dynamic key of their own."""

    __slots__ = (
        "__weakref__",
        "context",
        "fault",
        "gathering",
        "has_made_up_values",
        "host_key",
        "pace",
        "started",
    )

    def __init__(self, host_key: int = directory.NO_KEY, context: contextvars.Context | None = None) -> None:
        self.host_key = host_key
        self.context = context
        self.started = time.perf_counter()
        # For each log and device, when it was last flushed and how much work each loop was then allowed.
        self.pace: dict[Any, tuple[float, list[int]]] = {}
        self.fault: BaseException | None = None
        self.has_made_up_values = False
        self.gathering: Gathering | None = None

    def check(self) -> None:
        """Raises if the run should end."""
        if self.fault is not None:
            raise RuntimeError("A transfer failed on another device.")
        interrupts.check()

    def perform(
        self, transfer: Transfer, ordinal: int, lanes: tuple[int, ...], keys: list[int], leaves: Sequence[Any]
    ) -> list[np.ndarray]:
        """Does a transfer for each lane in order. A lane whose key is `OFF` receives zeros."""
        self.check()
        if ordinal < 0:
            return []
        channel = transfer.key, ordinal if transfer.device_ordinal is None else transfer.device_ordinal
        is_single = not lanes and keys[0] != OFF
        if layout := transfer.received:
            if is_single:
                return self._receive(transfer, layout, channel, keys[0], leaves)
            results = [np.zeros(lanes + s, d) for s, d in zip(layout.shapes, layout.dtypes, strict=True)]
            for lane, key in zip(np.ndindex(lanes), keys, strict=True):
                if key != OFF:
                    values = self._receive(transfer, layout, channel, key, [leaf[lane] for leaf in leaves])
                    for result, value in zip(results, values, strict=True):
                        result[lane] = value
            return results
        assert transfer.sent
        for key in set(keys) - {OFF}:
            mailbox = directory.find(key or self.host_key, transfer)
            mailbox.wait_for_room(transfer, self.check)
            if is_single:
                batch = records.from_leaves(transfer.sent.tree, leaves)
            else:
                chosen = np.reshape(keys, lanes) == key
                columns = [np.asarray(leaf[chosen], order="C") for leaf in leaves]
                batch = records.from_columns(transfer.sent.tree, columns, keys.count(key))
            mailbox.put(channel, batch)
        return []

    def _receive(
        self, transfer: Transfer, layout: Layout, channel: Channel, key: int, leaves: Any
    ) -> list[Any]:
        if transfer.fn is None:
            value = directory.find(key or self.host_key, transfer).answer(channel, transfer, self.check)
        else:
            value = self._compute(transfer, leaves)
        return layout.conform(value, transfer.x64, transfer)

    def _compute(self, transfer: Transfer, leaves: Sequence[Any]) -> Any:
        assert transfer.sent and transfer.fn is not None
        args = transfer.sent.tree.unflatten([np.array(leaf, order="C") for leaf in leaves])
        context = self.context.copy() if self.context else contextvars.copy_context()
        with jax.enable_x64(transfer.x64), jax.default_device(spare_device()):
            return context.run(transfer.fn, *args)


@functools.cache
def spare_device() -> Any:
    """Where a user's function should use JAX while an accelerator waits for it, or ``None`` on CPU."""
    return None if jax.default_backend() == "cpu" else next(iter(_compat.cpu_devices()), None)


running: dict[int, Run] = {}
"""The runs of `cj.jit` functions, by the ticket that each passes to its callbacks."""

_failed: collections.deque[int] = collections.deque()


class Ticket(NamedTuple):
    """A run's number, and an array of it. Tickets are reused, since making the array costs a transfer."""

    number: int
    array: jax.Array


_free_tickets: list[Ticket] = []


def start() -> tuple[Ticket, Run]:
    """A run on the calling context's Host, and its ticket."""
    try:
        ticket = _free_tickets.pop()
    except IndexError:
        with jax.set_mesh(None):  # The array must be free to go to any device.
            ticket = Ticket(number := next(_numbers), jax.device_put(np.uint32(number)))
    run = running[ticket.number] = Run(directory.innermost(), contextvars.copy_context())
    return ticket, run


def finish(ticket: Ticket, is_over: bool) -> None:
    """Forgets a run. One that may not be over stays a while, for the devices that have not yet stopped."""
    if is_over:
        del running[ticket.number]
        _free_tickets.append(ticket)
        return
    _failed.append(ticket.number)
    if len(_failed) > _MAX_FAILED:
        del running[_failed.popleft()]
