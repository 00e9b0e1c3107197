"""Save the training state periodically, so that a killed run can resume."""

import hashlib
import json
import logging
import time
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from dca import __version__
from dca.core import Array, write_atomically
from dca.errors import DCAError

logger = logging.getLogger(__name__)


def compute_fingerprint(*parts: object) -> str:
    """Hash the release and the given arrays and options."""
    return compute_digest(__version__, *parts)


def compute_digest(*parts: object) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode())
    return digest.hexdigest()


@dataclass
class Checkpoint:
    path: Path
    interval_seconds: float
    resume: bool
    saved_at: float = field(default_factory=time.monotonic)

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self.saved_at >= self.interval_seconds

    def save_state(self, fingerprint: str, state: dict[str, Any], arrays: list[Array]) -> None:
        with write_atomically(self.path, Path.is_file) as target, target.open("wb") as file:
            np.savez(file, *arrays, run=fingerprint, state=json.dumps(state))
        self.saved_at = time.monotonic()

    def load_state(self, fingerprint: str) -> tuple[dict[str, Any], list[Array]] | None:
        """Return the last state of the run with this fingerprint, if it is to be resumed."""
        if not self.resume:
            return None
        if not self.path.exists():
            logger.info("There is no checkpoint; training starts from the beginning.")
            return None
        try:
            with self.path.open("rb") as file, np.load(file, allow_pickle=False) as saved:
                if saved["run"] == fingerprint:
                    arrays = [saved[f"arr_{index}"] for index in range(len(saved) - 2)]
                    return json.loads(str(saved["state"])), arrays
            reason = "is from other data, other options or another version"
        except (zipfile.BadZipFile, EOFError, KeyError, ValueError):
            reason = "is damaged"
        raise DCAError(f"The checkpoint {self.path} {reason}. Omit --resume to start again.")
