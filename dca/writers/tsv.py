"""Write tab-separated values with six decimals."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import IO

import numpy as np

from dca.core import Array
from dca.data.store import ScratchFile

# Formatting this many values stays in the CPU cache, and a stripe of genes stays small in memory.
FORMAT_BLOCK_VALUES = 2**16
STRIPE_VALUES = 2**20
# The typical size of a value in the table, plus its size in the scratch file.
BYTES_PER_VALUE = 9 + 4

_SIGNED_NUMBER = re.compile(r"[-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_SPECIAL_CHARACTERS = re.compile(r'[\t\n\r"]')


def escape_formula(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate ``text`` as a formula."""
    is_formula = text.startswith(("=", "+", "-", "@")) and not _SIGNED_NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text


def write_header(file: IO[bytes], names: Iterable[object]) -> None:
    file.write(b"\t".join(map(_encode_name, names)) + b"\n")


def write_rows(file: IO[bytes], names: Sequence[object], values: Array) -> None:
    """Write one line per name: the name, then its row of ``values``."""
    step = max(1, FORMAT_BLOCK_VALUES // values.shape[1])
    for rows in (slice(start, start + step) for start in range(0, len(values), step)):
        lines = zip(names[rows], _format_rows(values[rows]), strict=True)
        parts = (part for name, row in lines for part in (_encode_name(name), row, b"\n"))
        file.write(b"".join(parts))


class TransposingWriter:
    """Takes blocks of cells × genes, and writes genes × cells through a scratch file."""

    def __init__(self, scratch_directory: Path) -> None:
        self.scratch = ScratchFile(scratch_directory)
        self.offsets: list[int] = []
        self.cell_counts: list[int] = []

    def add_block(self, block: Array) -> None:
        self.offsets.append(self.scratch.append_array(np.ascontiguousarray(block.T, "f4")))
        self.cell_counts.append(len(block))

    def write_table(
        self, path: Path, genes: Sequence[object], cells: Sequence[object] | None
    ) -> None:
        """Write a header only if ``cells`` is given."""
        offsets, widths = np.array(self.offsets), np.array(self.cell_counts)
        # The minimum keeps the reads from the scratch file large enough.
        step = max(16, STRIPE_VALUES // widths.sum())
        with path.open("wb") as file:
            if cells is not None:
                write_header(file, ["", *cells])
            for start in range(0, len(genes), step):
                names = genes[start : start + step]
                stripe = np.empty(len(names) * widths.sum(), "f4")
                byte_counts = 4 * len(names) * widths
                self.scratch.read_ranges(offsets + 4 * start * widths, byte_counts, stripe)
                tiles = np.split(stripe, len(names) * np.cumsum(widths)[:-1])
                write_rows(file, names, np.hstack([tile.reshape(len(names), -1) for tile in tiles]))
        self.close()

    def close(self) -> None:
        self.scratch.close()


def _encode_name(name: object) -> bytes:
    text = escape_formula(str(name))
    is_quoted = _SPECIAL_CHARACTERS.search(text)
    return ('"{}"'.format(text.replace('"', '""')) if is_quoted else text).encode()


@cache
def _create_digit_table(pattern: str, count: int) -> Array:
    """Return the text of each number below ``count``, as four bytes."""
    texts = (pattern.format(*divmod(number, 100), number) for number in range(count))
    return np.array([text.encode().rjust(4, b"\0") for text in texts]).view("u4")


def _format_rows(values: Array) -> Iterator[bytes]:
    """Format each row as ``"\\t%.6f"`` would, by looking up four characters at a time.

    That is several times as fast as polars or Arrow, and writing is a large part of a run.
    """
    millionths = np.multiply(values, 1e6, dtype="f8")
    np.rint(millionths, out=millionths)
    # Most values are in [0, 10), where every text has the same length.
    is_fixed_width = (millionths.max(axis=1) < 1e7) & (values.min(axis=1) >= 0)
    fixed_rows = iter(_format_fixed_width(millionths[is_fixed_width]))
    other_rows = _format_variable_width(millionths[~is_fixed_width])
    for is_fixed in is_fixed_width:
        yield next(fixed_rows).tobytes() if is_fixed else next(other_rows)


def _format_fixed_width(millionths: Array) -> Array:
    numbers = millionths.astype("i4")
    hundredths = numbers // 10_000
    fields = np.empty(numbers.shape, [("tab", "u1"), ("high", "u4"), ("low", "u4")])
    fields["tab"] = ord("\t")
    fields["high"] = _create_digit_table("{0}.{1:02}", 1000).take(hundredths, mode="clip")
    low_digits = numbers - hundredths * 10_000
    fields["low"] = _create_digit_table("{2:04}", 10_000).take(low_digits, mode="clip")
    return fields


def _format_variable_width(millionths: Array) -> Iterator[bytes]:
    """Prefix the sign and the digits from the tens up, padded with zero bytes that are removed."""
    tens, remainder = np.divmod(np.minimum(np.abs(millionths), 9e18).astype("i8"), 10**7)
    group_count = (len(str(tens.max())) + 3) // 4
    text = np.zeros((*tens.shape, group_count + 3), "u4")
    text[..., 0] = np.where(np.signbit(millionths), *np.array([b"\t-", b"\t"], "S4").view("u4"))
    for group in range(group_count, 0, -1):
        tens, digits = np.divmod(tens, 10_000)
        padded, unpadded = (_create_digit_table(p, 10_000).take(digits) for p in ("{2:04}", "{2}"))
        text[..., group] = np.where(tens > 0, padded, unpadded * (digits > 0))
    fields = _format_fixed_width(remainder)
    text[..., -2], text[..., -1] = fields["high"], fields["low"]
    for row in text:
        yield row.tobytes().translate(None, b"\0")
