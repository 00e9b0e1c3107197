"""Type aliases."""

from typing import Any

from numpy.typing import NDArray

type Array = NDArray[Any]
# A NumPy array, or a tensor of the Keras backend.
type Tensor = Any
# A namespace of array functions: ``dca.inference.numpy_ops`` or ``dca.backend.keras_ops``.
type Ops = Any
# Keyed by ``LAYER.NAME``, such as ``encoder_0.kernel``.
type Weights = dict[str, Tensor]
