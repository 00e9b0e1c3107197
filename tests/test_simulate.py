import numpy as np
import pytest

from dca.io import read_counts
from dca.simulate import main, simulate


def test_counts_follow_the_documented_model():
    adata = simulate(3000, 100, groups=(3, 1), theta=5, dropout_midpoint=1)
    mean, true, counts = adata.layers["mean"], adata.layers["true"], adata.X.toarray()
    assert np.mean((true - mean) ** 2 / (mean + mean**2 / 5)) == pytest.approx(1, abs=0.03)
    dropout_rate = (counts == 0)[true > 0].mean()
    assert dropout_rate == pytest.approx(adata.layers["dropout"][true > 0].mean(), abs=0.005)
    np.testing.assert_array_equal(counts[counts > 0], true[counts > 0])
    assert (adata.obs["group"] == "group1").mean() == pytest.approx(0.75, abs=0.03)


def test_example_file(tmp_path):
    for name in ("example.csv", "example.h5ad"):
        main([str(tmp_path / name), "--cells", "30", "--genes", "10"])
    first, second = (read_counts(path) for path in tmp_path.iterdir())
    assert first.shape == (30, 10)
    assert (first.X != second.X).nnz == 0
    with pytest.raises(SystemExit):
        main([str(tmp_path / "example.csv")])
