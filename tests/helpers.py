import os
import subprocess
import sys

import numpy as np
import pandas as pd
from scipy import sparse

SHORT_FIT = {"epochs": 4}
CLI_COMMAND = [sys.executable, "-m", "dca"]


def to_dense(matrix):
    return matrix.toarray() if sparse.issparse(matrix) else np.asarray(matrix)


def write_table(adata, path):
    pd.DataFrame(to_dense(adata.X).T.astype(int), adata.var_names, adata.obs_names).to_csv(path)
    return path


def read_table(path, header=True):
    """Return an output table in the orientation of the file."""
    return pd.read_csv(path, sep="\t", index_col=0, header=0 if header else None)


def log_normalize(values):
    values = to_dense(values).astype("f8")
    return np.log1p(values / values.sum(1, keepdims=True) * 1e4)


def compute_log_error(values, truth):
    return np.sqrt(np.mean((log_normalize(values) - log_normalize(truth)) ** 2))


def run_python(code, *arguments, **environment):
    """Run code in a new interpreter, and return its standard output."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def assert_unchanged(adata, before):
    np.testing.assert_array_equal(to_dense(adata.X), to_dense(before.X))
    assert adata.X.dtype == before.X.dtype
    pd.testing.assert_frame_equal(adata.obs, before.obs)
    pd.testing.assert_frame_equal(adata.var, before.var)
    assert (adata.raw is None) == (before.raw is None)
    for slot in ("layers", "obsm", "uns"):
        assert set(getattr(adata, slot)) == set(getattr(before, slot))


def compute_log_fold(values, rows, reference_rows):
    """Return each gene's log2 fold change of its proportion between two masks of cells."""
    first, second = (to_dense(values)[np.asarray(m)].sum(0) + 0.5 for m in (rows, reference_rows))
    return np.log2(first / first.sum() / (second / second.sum()))
