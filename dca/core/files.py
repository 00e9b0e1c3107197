"""Atomic writes that never destroy a file that DCA did not write."""

import logging
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from dca.errors import DCAError

logger = logging.getLogger(__name__)

# Returns whether an existing regular file is an earlier result of the same writer.
type ResultPredicate = Callable[[Path], bool]


@contextmanager
def write_atomically(path: Path, is_result: ResultPredicate) -> Iterator[Path]:
    """Yield a temporary path, and rename it to ``path`` on success.

    An existing ``path`` is replaced if ``is_result`` accepts it, and moved aside otherwise.
    """
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        yield temporary_path
        if not _is_replaceable(path, is_result):
            move_aside(path)
        temporary_path.replace(path)
    finally:
        remove_path(temporary_path)


def check_replaceable(path: Path, is_result: ResultPredicate, description: str) -> None:
    """Refuse a user-specified ``path`` that holds anything but an earlier result."""
    if not _is_replaceable(path, is_result):
        raise DCAError(
            f"{path} exists and is not an unmodified {description} written by DCA, so it is not "
            "overwritten. Choose another path, or delete it."
        )


def match_prefix(prefix: str) -> ResultPredicate:
    """Return a predicate for files that start with ``prefix``."""

    def has_prefix(path: Path) -> bool:
        with path.open("rb") as file:
            return file.read(len(prefix.encode())) == prefix.encode()

    return has_prefix


def move_aside(path: Path) -> None:
    """Rename ``path`` to the first unused ``STEM.backup-N.SUFFIX``, and log the new name."""
    candidates = (path.with_stem(f"{path.stem}.backup-{number}") for number in count(1))
    backup_path = next(candidate for candidate in candidates if not os.path.lexists(candidate))
    path.rename(backup_path)
    logger.warning("Moved %s to %s, because it is not an unmodified DCA result.", path, backup_path)


def remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _is_replaceable(path: Path, is_result: ResultPredicate) -> bool:
    if not os.path.lexists(path):
        return True
    with suppress(OSError, ValueError, LookupError, TypeError):
        return path.is_file() and (path.stat().st_size == 0 or is_result(path))
    return False
