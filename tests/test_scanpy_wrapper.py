"""``scanpy.external.pp.dca``. Needs the ``scanpy-external`` extra: pytest -m scanpy_external."""

import numpy as np
import pytest
from helpers import SHORT_FIT

from dca.api import dca

pytestmark = pytest.mark.scanpy_external


def test_scanpy_wrapper(adata, default_fit):
    from scanpy import external

    copied = external.pp.dca(adata, copy=True, optimizer="rmsprop", **SHORT_FIT)
    np.testing.assert_array_equal(copied.X, default_fit[0].X)
    for random_state in (None, np.random.RandomState(0)):
        assert external.pp.dca(adata, copy=True, random_state=random_state, **SHORT_FIT).X.min() > 0
    defaults = dca(adata, copy=True)
    external.pp.dca(adata)
    np.testing.assert_array_equal(adata.X, defaults.X)
