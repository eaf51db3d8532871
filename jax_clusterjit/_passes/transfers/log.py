"""The log: a matrix of words on the device, to which each small send appends a row for each lane.

A row is the number of its site (0 if the lane is off), its dynamic key, and its leaves. Beside the
log run its counters: the rows in use, and for each loop the work left until the next flush.
"""

import dataclasses
import functools
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_clusterjit._host import directory, records, wire
from jax_clusterjit._host.callback import Arrays
from jax_clusterjit._host.layout import Layout
from jax_clusterjit._host.mailbox import Channel
from jax_clusterjit._host.records import Batch
from jax_clusterjit._host.run import Run
from jax_clusterjit._host.transfer import Transfer
from jax_clusterjit._passes.transfers import pacing

HEADER_WORDS = 2

_FEW_BYTES = 1024

_NO_ROWS = np.zeros(1, np.int32)


def row_words(layout: Layout) -> int:
    return HEADER_WORDS + sum(map(wire.count_words, layout.shapes, layout.dtypes))


@dataclasses.dataclass(frozen=True)
class Log:
    """``sites`` are the sends that write to the log, numbered from 1."""

    sites: tuple[Transfer, ...]

    @functools.cached_property
    def width(self) -> int:
        return max((row_words(site.sent) for site in self.sites if site.sent), default=HEADER_WORDS)

    @functools.cached_property
    def is_for_one_host(self) -> bool:
        return bool(self.sites) and not any(site.has_dynamic_key for site in self.sites)

    def rows(self, site: Transfer, live: Any, keys: Any, leaves: Sequence[Any]) -> Any:
        """On the device: the rows for one send."""
        count = math.prod(live.shape)
        number = jnp.where(live, np.uint32(self.sites.index(site) + 1), np.uint32(0))
        return jnp.concatenate([wire.to_words(part, count) for part in (number, keys, *leaves)], axis=1)

    def unpack(self, rows: np.ndarray, ordinal: int) -> Iterator[tuple[int, Channel, Batch]]:
        """On the host: copies of the records in ``rows``, with their dynamic keys and channels."""
        for channel_sites, site in self._channels:
            numbers = rows[:, 0]
            chosen = rows[channel_sites[numbers]]
            if not len(chosen):
                continue
            keys = chosen[:, 1]
            channel = site.key, ordinal if site.device_ordinal is None else site.device_ordinal
            if not keys.any():
                yield 0, channel, _batch(site, chosen)
                continue
            for key in np.unique(keys).tolist():
                yield key, channel, _batch(site, chosen[keys == key])

    @functools.cached_property
    def _channels(self) -> list[tuple[np.ndarray, Transfer]]:
        """For each key, a table of the site numbers that use it, and one of those sites."""
        by_key = {site.key: site for site in self.sites}
        return [
            (np.array([False, *(s.key == key for s in self.sites)]), site) for key, site in by_key.items()
        ]


def _batch(site: Transfer, rows: np.ndarray) -> Batch:
    layout = site.sent
    assert layout
    columns, start = [], HEADER_WORDS
    for shape, dtype in zip(layout.shapes, layout.dtypes, strict=True):
        end = start + wire.count_words(shape, dtype)
        columns.append(wire.from_words(rows[:, start:end], shape, dtype))
        start = end
    return records.from_columns(layout.tree, columns, len(rows))


def deliver(log: Log, rows: np.ndarray, run: Run, ordinal: int) -> None:
    """Queues the records, which have been sent already, and only then waits for room or fails."""
    if log.is_for_one_host and rows.nbytes <= _FEW_BYTES and (mailbox := directory.peek(run.host_key)):
        mailbox.put_rows(rows.copy(), log.unpack, ordinal)
        mailbox.wait_for_room(log.sites[0], run.check)
        return
    senders, strays = {}, []
    for key, channel, batch in log.unpack(rows, ordinal):
        sender = next(site for site in log.sites if site.key == channel[0])
        if mailbox := directory.peek(key or run.host_key):
            mailbox.put(channel, batch)
            senders[mailbox] = sender
        else:
            strays.append((key or run.host_key, sender))
    if strays:
        raise directory.missing_host_error(*strays[0])
    for mailbox, sender in senders.items():
        mailbox.wait_for_room(sender, run.check)


@dataclasses.dataclass(frozen=True)
class Flush:
    """The callback that empties a log, and says how much work each loop may do until the next."""

    log: Log

    @property
    def transfers(self) -> Sequence[Transfer]:
        return self.log.sites

    def __call__(self, run: Run, ordinal: int, words: list[int], arrays: Arrays) -> Arrays:
        used, *left = words
        if used and ordinal >= 0:
            deliver(self.log, arrays[0][:used], run, ordinal)
        run.check()
        now = time.perf_counter()
        last, allowed = run.pace.get((id(self.log), ordinal)) or (run.started, [1] * len(left))
        allowed = [pacing.next_allowance(*pair, now - last) for pair in zip(allowed, left, strict=True)]
        run.pace[id(self.log), ordinal] = now, allowed
        return (np.array([0, *allowed], np.int32),)


@dataclasses.dataclass(frozen=True)
class FlushAndPerform:
    """The callback of a transfer that cannot wait. The log goes first: it may hold the request."""

    log: Log
    transfer: Transfer
    lanes: tuple[int, ...]

    @property
    def transfers(self) -> Sequence[Transfer]:
        return (self.transfer,)

    def __call__(self, run: Run, ordinal: int, words: list[int], arrays: Arrays) -> Arrays:
        """The words are the lanes' keys and the rows in use. The arrays are the leaves and any log."""
        if (used := words.pop()) and ordinal >= 0:
            deliver(self.log, arrays[-1][:used], run, ordinal)
        return _NO_ROWS, *run.perform(
            self.transfer, ordinal, self.lanes, words, arrays[:-1] if self.log.sites else arrays
        )
