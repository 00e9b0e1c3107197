"""When to evaluate the validation loss, when to lower the learning rate, and when to stop."""

import math
from dataclasses import dataclass
from typing import Self

from dca.options import Options

RATE_FACTOR = 0.1


@dataclass(frozen=True)
class Schedule:
    """An epoch's steps, divided into rounds that each end with an evaluation.

    The steps that training needs grow with about the square root of the cell count, and so does a
    round. ``early_stop`` counts rounds, so large data stops after fewer epochs.
    """

    batch_size: int
    steps_per_epoch: int
    rounds_per_epoch: int
    round_count: int

    @classmethod
    def from_options(cls, options: Options, cell_count: int) -> Self:
        batch_size = min(options.batch_size, max(cell_count, 2))
        steps = math.ceil(cell_count / batch_size)
        rounds = max(1, round(math.sqrt(steps) / 2.5)) if options.step_schedule else 1
        return cls(batch_size, steps, rounds, rounds * options.epochs)

    @property
    def steps_per_round(self) -> float:
        return self.steps_per_epoch / self.rounds_per_epoch

    def get_steps(self, round_index: int) -> range:
        """Return the round's steps, counted from the start of its epoch."""
        index = round_index % self.rounds_per_epoch
        start, stop = (
            self.steps_per_epoch * i // self.rounds_per_epoch for i in (index, index + 1)
        )
        return range(start, stop)


@dataclass
class Plateau:
    """Counts the evaluations since the validation loss last improved by ``min_delta``."""

    rate: float
    reference_loss: float = math.inf
    stalled_count: int = 0
    stalled_count_at_rate: int = 0

    def record_loss(self, loss: float, min_delta: float, reduce_after: int) -> None:
        if loss < self.reference_loss - min_delta:
            self.reference_loss, self.stalled_count, self.stalled_count_at_rate = loss, 0, 0
            return
        self.stalled_count += 1
        self.stalled_count_at_rate += 1
        if self.stalled_count_at_rate == reduce_after:
            self.reduce_rate()

    def reduce_rate(self) -> None:
        self.rate *= RATE_FACTOR
        self.stalled_count_at_rate = 0
