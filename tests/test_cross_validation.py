"""Molecular cross-validation."""

import numpy as np
import pytest
from helpers import to_dense

from dca.api import DCAError, dca, heldout_gain, split_molecules


def test_split_keeps_every_molecule(adata):
    train, test = split_molecules(adata, 0.2)
    np.testing.assert_array_equal(to_dense(train.X + test.X), to_dense(adata.X))
    assert test.X.sum() / adata.X.sum() == pytest.approx(0.2, abs=0.01)
    assert (split_molecules(adata, 0.2)[1].X != test.X).nnz == 0
    assert train.obs.equals(adata.obs)


def test_gain_ranks_denoisers(adata):
    train, test = split_molecules(adata)
    counts, held_out_counts = to_dense(train.X), to_dense(test.X)
    flat_profile = np.tile(counts.sum(0), (300, 1))
    assert heldout_gain(flat_profile, train, test) == pytest.approx(0, abs=1e-6)
    denoised = dca(train, copy=True)
    gain = heldout_gain(denoised, train, test)
    assert heldout_gain(train, train, test) < gain
    assert gain > 0.1

    fractions = denoised.X / denoised.X.sum(1, keepdims=True)
    expected = (
        held_out_counts * np.log(fractions / (flat_profile / flat_profile[0].sum()))
    ).sum() / held_out_counts.sum()
    assert gain == pytest.approx(expected, rel=1e-4)
    assert heldout_gain(fractions, train, test) == pytest.approx(gain, rel=1e-4)


def test_gain_refuses_invalid_input(adata):
    train, test = split_molecules(adata)
    for denoised, cause in [
        (-to_dense(train.X), "negative"),
        (train[1:], "shapes"),
        (train[::-1], "order"),
    ]:
        with pytest.raises(DCAError, match=cause):
            heldout_gain(denoised, train, test)
