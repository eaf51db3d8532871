"""The channels of one Host, where the devices' threads and the user's meet."""

import collections
import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jax_clusterjit import _compat
from jax_clusterjit._host import interrupts
from jax_clusterjit._host.records import Batch

Channel = tuple[str, int]
"""A key and a device ordinal."""

Unpack = Callable[[np.ndarray, int], Iterator[tuple[int, Channel, Batch]]]
"""Turns the rows that a device wrote into batches, each with its dynamic key and channel."""

_POLL_SECONDS = 0.02
_BUSY_POLL_SECONDS = 0.001
# Rows are unpacked in groups, which is cheaper and lets a caller run ahead of the device.
_MAX_PACKED = 64
# XLA ends the process when a CPU device has waited this long for another to join a collective.
_COLLECTIVE_SECONDS = 60.0


class Mailbox:
    """Every wait here ends at the timeout, when the Host closes, or on Ctrl-C."""

    def __init__(self, timeout: float, max_unread_bytes: int) -> None:
        self.timeout = timeout
        self.is_closed = False
        # An error that has had no call to end so far.
        self.error: BaseException | None = None
        self._max_bytes = max_unread_bytes
        self._bytes = 0
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._records: dict[Channel, collections.deque[Batch]] = collections.defaultdict(collections.deque)
        self._packed: collections.deque[tuple[Any, Unpack, int]] = collections.deque()
        self._answers: dict[Channel, collections.deque[Any]] = collections.defaultdict(collections.deque)
        self._feeds: dict[Channel | str, Callable[[object], Any]] = {}
        self._readers = 0
        self._has_listeners = True
        self._is_backlog_left = False

    # The device's side

    @functools.cached_property
    def _device_timeout(self) -> float:
        """A timeout that would fall together with XLA's comes a little before it."""
        if len(_compat.cpu_devices()) > 1 and self.timeout <= _COLLECTIVE_SECONDS:
            return min(self.timeout, 0.95 * _COLLECTIVE_SECONDS)
        return self.timeout

    def check(self, transfer: object) -> None:
        """Raises if ``transfer`` should end its call."""
        if self.is_closed:
            raise closed_error(transfer)
        if (error := self.error) is not None:
            self.error = None
            raise error

    def wait_for_room(self, transfer: object, check: Callable[[], None]) -> None:
        self.check(transfer)
        if self._bytes >= self._max_bytes and not self._wait(self._has_room, transfer, check):
            keys = sorted({key for (key, _), queue in list(self._records.items()) if queue})
            raise TimeoutError(
                f"{transfer} waited {self._device_timeout:g} s for room: {self._bytes:,} bytes of records "
                f"are unread (keys {keys}).\n"
                "Read them with host.drain, host.recv or host.on_recv, or raise Host(max_unread_bytes=...)."
            )

    def put(self, channel: Channel, batch: Batch) -> None:
        with self._lock:
            if self._packed:
                self._unpack()
            self._append(channel, batch)
            self._changed.notify_all()

    def put_output(self, rows: jax.Array, unpack: Unpack) -> None:
        """Takes the records in an output of a call that may still be running."""
        self._packed.append((rows, unpack, 0))
        if len(self._packed) >= _MAX_PACKED or self._readers:
            self.await_outputs()

    def put_rows(self, rows: np.ndarray, unpack: Unpack, ordinal: int) -> None:
        """Takes a few records at the least cost to the device. Whoever looks next unpacks them."""
        self._packed.append((rows, unpack, ordinal))
        if len(self._packed) >= _MAX_PACKED or self._readers:
            with self._lock:
                self._unpack()

    def await_outputs(self) -> None:
        """Queues the records of every call that has been dispatched."""
        if not self._packed:
            return
        outputs = [rows for rows, _, _ in self._packed.copy() if type(rows) is not np.ndarray]
        # On an accelerator, copies that are under way together take little longer than one.
        with jax.transfer_guard_device_to_host("allow"), contextlib.suppress(jax.errors.JaxRuntimeError):
            for rows in outputs:
                rows.copy_to_host_async()
        for rows in outputs:
            if not rows.is_ready():
                with contextlib.suppress(jax.errors.JaxRuntimeError):
                    rows.block_until_ready()
        with self._lock:
            self._unpack()

    def answer(self, channel: Channel, transfer: object, check: Callable[[], None]) -> Any:
        """The next value for a receive: one that was sent, or else one from a feed."""
        if self.is_closed or self.error is not None:
            self.check(transfer)
        answers = self._answers[channel]
        if answers or not (feed := self._find_feed(channel)):
            with self._lock:
                if not self._wait(lambda: answers or self._find_feed(channel), transfer, check):
                    raise TimeoutError(
                        f"{transfer} waited {self._device_timeout:g} s and nothing was sent"
                        f'{_to_device(channel)}.\nCall host.feed("{channel[0]}", ...) first, or start the '
                        "function with host.launch and then host.send."
                    )
                if answers:
                    return answers.popleft()
                feed = self._find_feed(channel)
        return feed(transfer)

    # The user's side

    def send(self, channel: Channel, value: Any) -> None:
        with self._lock:
            self._answers[channel].append(value)
            self._changed.notify_all()

    def feed(self, key: str, ordinal: int | None, next_item: Callable[[object], Any]) -> None:
        with self._lock:
            self._feeds[key if ordinal is None else (key, ordinal)] = next_item
            self._changed.notify_all()

    def recv(self, channel: Channel, timeout: float) -> Any:
        reader = f'host.recv("{channel[0]}")'
        with self._lock:
            queue = self._records[channel]
            self._readers += 1
            try:
                if not (queue or self._wait(lambda: queue, reader, interrupts.check, timeout)):
                    raise TimeoutError(
                        f"{reader} waited {timeout:g} s and no record came{_to_device(channel, 'from')}.\n"
                        "Call the function that sends it first, or start it with host.launch."
                    )
            finally:
                self._readers -= 1
            record = next(queue[0].records)
            queue[0].count -= 1
            if not queue[0].count:
                self._free(queue.popleft())
            return record

    def drain(self, channel: Channel) -> list[Any]:
        self.await_outputs()
        with self._lock:
            queue, records = self._records[channel], []
            while queue:
                records.extend(queue[0].records)
                self._free(queue.popleft())
            return records

    def listen(self, key: str, handle: Callable[[Any], None]) -> None:
        """Hands on each record of a key as it comes, until `stop_listeners`."""
        while queues := self._await_records(key):
            # A batch from each device in turn, so that none falls behind.
            for queue in queues:
                with self._lock:
                    if not queue or self._is_backlog_left:
                        continue
                    batch = queue.popleft()
                for record in batch.records:
                    handle(record)
                    batch.count -= 1
                    if self._is_backlog_left:
                        break
                with self._lock:
                    queue.appendleft(batch) if batch.count else self._free(batch)

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
            self._answers.clear()
            self._feeds.clear()
            self._changed.notify_all()

    def stop_listeners(self, at_once: bool) -> None:
        """Ends `listen` when no record is left, or else at once, which leaves the rest for `drain`."""
        with self._lock:
            self._has_listeners = False
            self._is_backlog_left = at_once
            self._changed.notify_all()

    def _await_records(self, key: str) -> list[collections.deque[Batch]]:
        # Nobody is told of packed rows, so look often while they keep coming.
        pause = _BUSY_POLL_SECONDS
        with self._lock:
            while not self._is_backlog_left:
                self._unpack()
                queues = [queue for (name, _), queue in self._records.items() if queue and name == key]
                if queues or not self._has_listeners:
                    return queues
                self._changed.wait(pause)
                pause = min(2 * pause, _POLL_SECONDS)
            return []

    def _find_feed(self, channel: Channel) -> Any:
        return self._feeds.get(channel) or self._feeds.get(channel[0])

    def _has_room(self) -> bool:
        return self._bytes < self._max_bytes

    def _wait(
        self,
        is_over: Callable[[], Any],
        waiter: object,
        check: Callable[[], None],
        timeout: float | None = None,
    ) -> bool:
        """Whether ``is_over`` came true in time."""
        deadline = time.monotonic() + (self._device_timeout if timeout is None else timeout)
        with self._lock:
            self._unpack()
            while not is_over():
                self.check(waiter)
                check()
                if (left := deadline - time.monotonic()) <= 0:
                    return False
                self._changed.wait(min(left, _BUSY_POLL_SECONDS if self._packed else _POLL_SECONDS))
                self._unpack()
            return True

    def _append(self, channel: Channel, batch: Batch) -> None:
        self._records[channel].append(batch)
        self._bytes += batch.nbytes

    def _free(self, batch: Batch) -> None:
        if not self._has_room():
            self._changed.notify_all()
        self._bytes -= batch.nbytes

    def _unpack(self) -> None:
        """Queues the packed records, as far as their calls have ended. It never waits."""
        packed = self._packed
        while packed and _is_ready(packed[0][0]):
            unpack, by_device = packed[0][1], collections.defaultdict(list)
            while packed and packed[0][1] == unpack and _is_ready(packed[0][0]):
                rows, _, ordinal = packed.popleft()
                with contextlib.suppress(jax.errors.JaxRuntimeError):  # A call that failed sent nothing.
                    rows = rows if type(rows) is np.ndarray else _compat.to_host(rows)
                    by_device[ordinal].append(rows)
            for ordinal, group in by_device.items():
                for _, channel, batch in unpack(np.concatenate(group), ordinal):
                    self._append(channel, batch)
            self._changed.notify_all()


def _is_ready(rows: Any) -> bool:
    return isinstance(rows, np.ndarray) or rows.is_ready()


def closed_error(user: object) -> RuntimeError:
    return RuntimeError(f"{user} needs a Host that is closed. Do all the work inside its `with` block.")


def _to_device(channel: Channel, preposition: str = "to") -> str:
    return f" {preposition} device {channel[1]}" if channel[1] else ""
