"""The exception for failures that the user can correct, and helpers for its messages."""

import errno
import lzma
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice


class DCAError(ValueError):
    """Invalid input, an invalid option or a run that cannot finish. The message names the cause."""


def format_names(names: Iterable[object], limit: int = 5) -> str:
    """Quote the first ``limit`` names for a message."""
    quoted_names = [repr(str(name)) for name in islice(names, limit + 1)]
    return ", ".join(quoted_names[:limit]) + (", ..." if len(quoted_names) > limit else "")


@contextmanager
def translate_read_errors(path: object, *parse_errors: type[Exception]) -> Iterator[None]:
    """Report I/O errors and the given ``parse_errors`` as a DCAError that names ``path``."""
    prefix = f"Cannot read {path}:"
    damage_errors: tuple[type[Exception], ...] = (
        OSError,
        EOFError,
        zlib.error,
        lzma.LZMAError,
        *parse_errors,
    )
    try:
        yield
    except DCAError as error:
        raise DCAError(f"{prefix} {error}") from None
    except UnicodeError:
        remedy_message = "Save it as UTF-8 (in Excel: CSV UTF-8)."
        raise DCAError(f"{prefix} The file is not UTF-8 text. {remedy_message}") from None
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise DCAError(f"{prefix} {error.strerror}.") from None
    except damage_errors as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EFBIG):
            raise
        raise DCAError(f"{prefix} The file is damaged or truncated ({error}).") from error
