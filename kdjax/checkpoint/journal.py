"""How far each run has come. The first host collects it, and alone reads and writes the disk."""

import contextlib
import json
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from kdjax.checkpoint.differences import Identity, differences
from kdjax.checkpoint.hosts import Hosts
from kdjax.checkpoint.pace import Pace
from kdjax.checkpoint.shelf import Shelf
from kdjax.checkpoint.signals import Signals, Stopped
from kdjax.checkpoint.snapshots import Arrays, Key, Snapshot, key_of, pack, unpack
from kdjax.checkpoint.store import Checkpoint, locked
from kdjax.errors import InputError

_ARRIVAL_SECONDS = 1800
_PARTING_SECONDS = 10
_CHECK_SECONDS = 0.5
_BATCH_BYTES = 2**26


@contextlib.contextmanager
def open_journal(out: Path | None, describe: Callable[[], Identity]) -> Iterator["Journal"]:
    """A journal that is kept in `out`, if given, and saved however the sweep ends.

    Raises:
        InputError: If `out` is in use, or it or another host has another sweep.
    """
    hosts, signals = Hosts(), Signals()
    with contextlib.ExitStack() as stack:
        if out is not None:
            stack.enter_context(signals)
        journal = Journal(hosts, signals, saves=out is not None)
        stack.callback(journal.shelf.close)
        try:
            if out is not None and hosts.leads:
                stack.enter_context(locked(out))
            if out is not None or hosts.count > 1:
                journal._begin(out, describe())
            yield journal
            journal._end()
        except BaseException as error:
            journal._break_off(error)
            raise


class Journal:
    """The snapshots of a sweep's runs. `open_journal` makes one.

    Attributes:
        finished: The last snapshot of each stage of each run that is known to have ended.
        running: The latest snapshot of those that have not.
    """

    def __init__(self, hosts: Hosts, signals: Signals, *, saves: bool):
        self.hosts, self.shelf = hosts, Shelf()
        self.finished: dict[Key, Snapshot] = {}
        self.running: dict[Key, Snapshot] = {}
        self._signals, self._saves = signals, saves
        self._checkpoint: Checkpoint | None = None
        self._unsaved: dict[Key, Snapshot] = {}
        self._pace, self._checked = Pace(), 0.0

    def answers(self, ask: Callable[[], Arrays], change: Callable[[Arrays], str]) -> Arrays:
        """The teachers' answers, asked for once by one host and kept in the checkpoint.

        `change(kept)` says how the teachers differ from those that gave them, if they do.
        """
        checkpoint = self._checkpoint
        answers = checkpoint.read_answers() if checkpoint else None
        if checkpoint and answers and (reason := change(answers)):
            raise checkpoint.refusal(reason)
        if self.hosts.leads and not answers:
            answers = ask()
            if checkpoint:
                checkpoint.write_answers(answers)
        return self.hosts.broadcast(answers)

    def uninterrupted(self) -> contextlib.AbstractContextManager[None]:
        """Inside it, a signal waits for the next `pause`."""
        return self._signals.deferred()

    def record(self, snapshots: Iterable[Snapshot], *, saved: bool = False) -> None:
        for snapshot in snapshots:
            if (key := key_of(snapshot)) in self.finished:
                continue
            if snapshot["finished"]:
                snapshot = {name: self.shelf.put(array) for name, array in snapshot.items()}
                self.finished[key] = snapshot
                self.running.pop(key, None)
            else:
                self.running[key] = snapshot
            if not saved:
                self._unsaved[key] = snapshot

    def pause(self, take_snapshots: Callable[[], Iterable[Snapshot]] = list) -> None:
        """Marks a point where training can be saved, or stopped."""
        try:
            if self._signals.caught:
                raise Stopped
            if time.monotonic() > self._checked + _CHECK_SECONDS:
                self._checked = time.monotonic()
                self.hosts.check()
        except BaseException:
            self.record(take_snapshots() if self._saves else ())
            raise
        if self._saves and self._pace.due():
            with self._pace.saving():
                self.record(take_snapshots())
                self._save()

    def gather(self, keys: Sequence[Key]) -> None:
        """Waits until every host has all of `keys` in `finished`."""
        if self.hosts.count == 1:
            return
        if self.hosts.leads:
            missing = set(keys)

            def all_arrived() -> bool:
                self._collect()
                self.pause()
                missing.difference_update([key for key in missing if key in self.finished])
                return not missing

            self.hosts.wait(all_arrived)
        else:
            self._save()
        self._share(self.finished[key] for key in keys)

    def discard(self) -> None:
        """Leaves no checkpoint."""
        if self._checkpoint:
            self._checkpoint.abandon(even_with_saves=True)
        self._checkpoint = None

    def _begin(self, out: Path | None, identity: Identity) -> None:
        first = self.hosts.broadcast({"sweep": json.dumps(identity)}, _ARRIVAL_SECONDS)
        if found := differences(json.loads(first["sweep"]), identity):
            raise InputError(f"Host 0 runs another sweep: {found}.")
        if out is not None and self.hosts.leads:
            self._checkpoint = Checkpoint(out, identity)
            self.record(self._checkpoint.read(), saved=True)
        self._share([*self.finished.values(), *self.running.values()])

    def _end(self) -> None:
        self._save()
        if self._checkpoint and not self._unsaved:
            self._checkpoint.finish()

    def _break_off(self, error: BaseException) -> None:
        """Saves what every host has. The first must hear from the rest, and outlive none."""
        hosts = self.hosts
        self._signals.hold()
        hosts.announce_stop(error)
        if hosts.leads:
            hosts.wait(lambda: hosts.all_marked("sent"), _PARTING_SECONDS, check=False)
        if self._saves:
            self._save()
        hosts.mark("saved" if hosts.leads else "sent")
        if not hosts.leads:
            hosts.wait(lambda: hosts.marked("saved"), 2 * _PARTING_SECONDS, check=False)
        if self._checkpoint and isinstance(error, Exception):
            self._checkpoint.abandon()

    def _share(self, snapshots: Iterable[Snapshot]) -> None:
        """Gives every host the first one's `snapshots`."""
        if self.hosts.count == 1:
            return
        batches = _batches(snapshots if self.hosts.leads else ())
        while packed := self.hosts.broadcast(pack(next(batches, ()))):
            self.record(() if self.hosts.leads else unpack(packed), saved=True)

    def _collect(self) -> None:
        with self._signals.deferred():
            for packed in self.hosts.receive():
                self.record(unpack(packed))

    def _save(self) -> None:
        with self._signals.deferred():
            if not self.hosts.leads:
                for batch in _batches(self._unsaved.values()):
                    self.hosts.send(pack(batch))
                self._unsaved.clear()
                return
            self._collect()
            try:
                if self._checkpoint:
                    self._write(self._checkpoint)
            except OSError as error:
                warnings.warn(f"The last checkpoint stands: {error}", stacklevel=1)

    def _write(self, checkpoint: Checkpoint) -> None:
        for batch in _batches([s for s in self._unsaved.values() if s["finished"]]):
            checkpoint.write("finished", batch)
            for snapshot in batch:
                del self._unsaved[key_of(snapshot)]
        if self._unsaved:
            checkpoint.write("running", list(self.running.values()))
            self._unsaved.clear()


def _batches(snapshots: Iterable[Snapshot]) -> Iterator[list[Snapshot]]:
    """Parts that are small enough to copy."""
    batch, size = [], 0
    for snapshot in snapshots:
        batch.append(snapshot)
        if (size := size + sum(array.nbytes for array in snapshot.values())) >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
