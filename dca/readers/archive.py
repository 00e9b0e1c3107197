"""Unpack a zip or tar archive, or a compressed HDF5 file, into a temporary directory."""

import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from dca.errors import DCAError
from dca.readers.compression import open_bytes

PARSE_ERRORS = (zipfile.BadZipFile, tarfile.TarError, NotImplementedError)
HDF5_SIGNATURE, ZIP_SIGNATURE = b"\x89HDF\r\n\x1a\n", b"PK\x03\x04"
MAX_MEMBERS = 100_000
# The contents may have this multiple of the archive's size, or else this many bytes.
MAX_EXPANSION, MIN_SIZE_LIMIT = 200, 2**28


def is_archive(signature: bytes) -> bool:
    """``signature`` is the start of the decompressed content of a file that is not plain HDF5."""
    return signature.startswith((ZIP_SIGNATURE, HDF5_SIGNATURE)) or signature[257:262] == b"ustar"


def unpack_archive(path: Path, signature: bytes, directory: Path) -> Path:
    """Return the only file or the top directory of the contents."""
    remaining = limit = max(MAX_EXPANSION * path.stat().st_size, MIN_SIZE_LIMIT)
    for count, (name, source) in enumerate(_iterate_members(path, signature)):
        target = (directory / name).resolve()
        if not target.is_relative_to(directory.resolve()):
            raise DCAError(f"The archive's member {name!r} lies outside the archive.")
        if source is not None:
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as file:
                while remaining >= 0 and (chunk := source.read(2**20)):
                    remaining -= file.write(chunk)
        if remaining < 0 or count == MAX_MEMBERS:
            raise DCAError(
                f"The archive expands beyond the limit of {limit:,} bytes or {MAX_MEMBERS:,} "
                "files. If that is expected, unpack it first."
            )
    while directory.is_dir():
        children = [child for child in directory.iterdir() if not is_hidden(child)]
        if len(children) != 1:
            break
        directory = children[0]
    return directory


def is_hidden(path: Path) -> bool:
    """macOS stores a file's attributes in such files."""
    return path.name.startswith("._") or path.name in (".DS_Store", "__MACOSX")


def _iterate_members(path: Path, signature: bytes) -> Iterator[tuple[str, IO[bytes] | None]]:
    """Yield each member's name and content. Links and directories have no content."""
    with open_bytes(path) as file:
        if signature.startswith(HDF5_SIGNATURE):
            yield "content.h5", file
        elif signature.startswith(ZIP_SIGNATURE):
            with zipfile.ZipFile(file) as archive:
                if {"[Content_Types].xml", "mimetype"} & set(archive.namelist()):
                    raise DCAError("The file is a workbook, such as .xlsx. Save the table as CSV.")
                for item in archive.infolist():
                    if item.flag_bits & 1:
                        raise DCAError("The archive is encrypted. Unpack it first.")
                    yield item.filename, None if item.is_dir() else archive.open(item)
        else:
            with tarfile.open(fileobj=file, mode="r|") as tar:
                for member in tar:
                    yield member.name, tar.extractfile(member) if member.isfile() else None
