"""Log output, and the duration of each stage of a run."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

logger = logging.getLogger("dca")


@contextmanager
def log_to_stderr(level: int | None) -> Iterator[None]:
    """Print DCA's log records of ``level`` and above. None leaves logging as configured."""
    if level is None:
        yield
        return
    handler = logging.StreamHandler()
    previous_level, previous_propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(level)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
        logger.propagate = previous_propagate


@dataclass
class StageTimer:
    """Accumulates wall time by stage name."""

    seconds: dict[str, float] = field(default_factory=dict)

    @contextmanager
    def measure_stage(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        elapsed = time.perf_counter() - start
        self.seconds[stage] = round(self.seconds.get(stage, 0) + elapsed, 3)
        logger.debug("Stage %s took %.3f s.", stage, elapsed, extra={"stage": (stage, elapsed)})
