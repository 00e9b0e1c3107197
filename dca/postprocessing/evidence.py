"""Test whether each gene varies between cells by more than depth and batch explain.

The Pearson residuals are regressed on the directions of the last hidden layer whose eigenvalues
exceed those of noise. ``docs/model.md`` has the formulae.
"""

from typing import NamedTuple, Self

import numpy as np

from dca.core import Array

MAX_DIRECTIONS = 16
MODULE_SIZE = 16


class Evidence(NamedTuple):
    """By column. ``score`` runs from 0, no evidence of structure, to 1.

    ``noise_fraction`` is the part of the explained variance that lies in directions of noise.
    """

    score: Array
    f_ratio: Array
    noise_fraction: Array


class _Spectrum(NamedTuple):
    """The directions that some genes share, strongest first, and all genes' correlations with them.

    With γ genes per cell, noise gives eigenvalues up to (1 + √γ)², and a signal of strength ℓ gives
    (1 + ℓ)(1 + γ / ℓ) (Baik and Silverstein 2006). Only directions above the noise have a strength.
    """

    correlations: Array
    strengths: Array

    @classmethod
    def from_correlations(
        cls, correlations: Array, genes: Array | slice, degrees_of_freedom: int, margin: float = 0.0
    ) -> Self:
        selected = correlations[:, genes]
        ratio = selected.shape[1] / degrees_of_freedom
        eigenvalues, rotation = np.linalg.eigh(selected @ selected.T)
        signals = eigenvalues[eigenvalues > (1 + np.sqrt(ratio) + margin) ** 2][::-1]
        half_excess = (signals - 1 - ratio) / 2
        strengths = half_excess + np.sqrt(np.maximum(half_excess**2 - ratio, 0))
        return cls(rotation[:, ::-1].T @ correlations, strengths)

    @property
    def tested_count(self) -> int:
        return min(len(self.strengths), MAX_DIRECTIONS)


def compute_evidence(correlations: Array, degrees_of_freedom: int) -> Evidence:
    overall = _Spectrum.from_correlations(correlations, slice(None), degrees_of_freedom)
    squares = np.square(overall.correlations)
    noise_fraction = squares[len(overall.strengths) :].sum(axis=0) / (squares.sum(axis=0) + 1e-30)
    spectra = [overall, _find_gene_module(overall, degrees_of_freedom)]
    explained = np.square(np.vstack([s.correlations[: s.tested_count] for s in spectra]))
    if not len(explained):
        return Evidence(0 * noise_fraction, 0 * noise_fraction, noise_fraction)
    # Each direction was fitted to these same genes, which inflates even a null gene's R².
    strengths = np.concatenate([s.strengths[: s.tested_count] for s in spectra])
    inflation = np.square(1 + 1 / strengths)
    residual_variance = np.maximum(1 - explained.sum(axis=0), 1e-3)
    residual_variance /= max(degrees_of_freedom - len(explained), 1)
    f_ratio = np.mean(explained / inflation[:, None], axis=0) / residual_variance
    threshold = 1 + np.sqrt(2 / len(explained))
    return Evidence(
        1 - np.square(threshold / np.maximum(f_ratio, threshold)), f_ratio, noise_fraction
    )


def _find_gene_module(overall: _Spectrum, degrees_of_freedom: int) -> _Spectrum:
    """Repeat the test on the best explained genes, to detect the few markers of a rare type."""
    remaining = overall.correlations[overall.tested_count :]
    genes = np.argsort(-np.square(remaining).sum(axis=0))[:MODULE_SIZE]
    log_choices = len(genes) * np.log(np.e * remaining.shape[1] / len(genes))
    margin = np.sqrt(2 * log_choices / degrees_of_freedom)
    return _Spectrum.from_correlations(remaining, genes, degrees_of_freedom, margin)
