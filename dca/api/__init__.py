"""The Python interface. :func:`dca` denoises; the others reuse, select and score models."""

from dca.api.denoise import dca, search
from dca.api.differential_expression import run_differential_expression
from dca.api.evaluation import heldout_gain, noise_test, report, split_molecules
from dca.api.model import Model, load_model
from dca.errors import DCAError

__all__ = [
    "DCAError",
    "Model",
    "dca",
    "heldout_gain",
    "load_model",
    "noise_test",
    "report",
    "run_differential_expression",
    "search",
    "split_molecules",
]
