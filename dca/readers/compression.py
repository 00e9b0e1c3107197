"""Open a file that may be compressed, and read its lines up to a maximum length."""

import bz2
import gzip
import io
import lzma
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from dca.errors import DCAError

# A header of 3 million barcodes has about this many characters.
MAX_LINE_LENGTH = 2**26
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as file:
        head = file.peek(10)
        decompress = next((f for s, f in _DECOMPRESSORS.items() if head.startswith(s)), None)
        yield decompress(file) if decompress else file


@contextmanager
def open_lines(path: Path) -> Iterator[Iterator[str]]:
    """Open UTF-8 text, with an optional byte-order mark and any line ending."""

    def read_line() -> str:
        if len(line := text.readline(MAX_LINE_LENGTH)) == MAX_LINE_LENGTH:
            raise DCAError(f"A line exceeds the limit of {MAX_LINE_LENGTH:,} characters.")
        return line

    with open_bytes(path) as file, io.TextIOWrapper(file, encoding="utf-8-sig") as text:
        yield iter(read_line, "")
