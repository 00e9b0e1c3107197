"""The command's output directory: one complete set of results, beside the user's own files."""

import hashlib
import json
import os
import signal
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dca.core import move_aside, remove_path, write_atomically
from dca.errors import DCAError

RECORD_NAME = "run.json"
WORK_NAME = ".dca-work"


class OutputDirectory:
    """Results are written to ``staging``, and are renamed together when all are complete."""

    def __init__(self, path: Path) -> None:
        self.path, self.work = path, path / WORK_NAME
        self.staging, self.state = self.work / "results", self.work / "state"
        self._journal = self.work / "publishing.json"

    def check_inputs(self, output_names: Collection[str], input_paths: Collection[Path]) -> None:
        """Refuse a run whose results would remove or rename one of its inputs."""
        for name in {*output_names, RECORD_NAME, *self._find_own_results()}:
            for input_path in input_paths:
                if input_path.resolve().is_relative_to((self.path / name).resolve()):
                    raise DCAError(
                        f"The input {input_path} would be replaced by a result. Choose another "
                        "output directory."
                    )

    def publish_results(self, record: Mapping[str, Any]) -> None:
        """Replace the previous results. ``run.json`` is renamed last, to mark a complete set."""
        previous = self._find_own_results()
        current = {name: _compute_fingerprint(self.staging / name) for name in record["files"]}
        record = {**record, "fingerprints": current}
        record["checksum"] = _compute_digest(record)
        (self.staging / RECORD_NAME).write_text(json.dumps(record, indent=2) + "\n", "utf-8")
        # If the process is killed during the renames, the next run still recognises both sets.
        with write_atomically(self._journal, Path.is_file) as temporary_path:
            temporary_path.write_text(json.dumps([*previous.items(), *current.items()]), "utf-8")
        with _ignore_interrupts():
            for name in sorted(previous, key=lambda name: name != RECORD_NAME):
                remove_path(self.path / name)
            for name in [*current, RECORD_NAME]:
                if os.path.lexists(self.path / name):
                    move_aside(self.path / name)
                (self.staging / name).replace(self.path / name)
            self._journal.unlink()
        remove_path(self.state)

    def _find_own_results(self) -> dict[str, str]:
        """Return the fingerprints, by name, of the recorded results that are unmodified."""
        recorded = json.loads(self._journal.read_text("utf-8")) if self._journal.exists() else []
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            record = json.loads((self.path / RECORD_NAME).read_text("utf-8"))
            recorded += record["fingerprints"].items()
            if record.pop("checksum") == _compute_digest(record):
                recorded.append((RECORD_NAME, _compute_fingerprint(self.path / RECORD_NAME)))
        # A name in a record cannot refer to anything outside the directory.
        entry_names = {path.name for path in self.path.iterdir()} - {WORK_NAME}
        return {
            name: fingerprint
            for name, fingerprint in recorded
            if name in entry_names and fingerprint == _compute_fingerprint(self.path / name)
        }


@contextmanager
def lock_output_directory(path: Path) -> Iterator[OutputDirectory]:
    """Reserve the directory for one run. After a failure only a checkpoint remains, if any."""
    created_paths = [parent for parent in (path, *path.parents) if not parent.exists()]
    directory = OutputDirectory(path)
    try:
        directory.state.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DCAError(f"Cannot write to the output directory {path}: {error.strerror}.") from None
    lock = FileLock(directory.work / "lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise DCAError(f"Another run of DCA is writing to {path}.") from None
    try:
        remove_path(directory.staging)
        directory.staging.mkdir()
        yield directory
    finally:
        remove_path(directory.staging)
        lock.release()
        remove_path(Path(lock.lock_file))
        for empty_path in (directory.state, directory.work, *created_paths):
            with suppress(OSError):
                empty_path.rmdir()


def _compute_fingerprint(path: Path) -> str:
    """Hash the names, sizes and modification times of a tree. Its content may be gigabytes."""
    files = sorted(file for file in (path, *path.rglob("*")) if not file.is_dir())
    entries = [(str(f.relative_to(path)), f.lstat().st_size, f.lstat().st_mtime_ns) for f in files]
    return _compute_digest(entries)


def _compute_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


@contextmanager
def _ignore_interrupts() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
