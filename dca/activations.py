"""Keras's activation functions, in terms of an ``ops`` namespace so that NumPy can run them."""

import math
from collections.abc import Callable

from dca.core import Ops, Tensor
from dca.errors import DCAError

# Its slope is a weight of the layer, so it is not in ``ACTIVATIONS``.
PRELU = "PReLU"


def apply_leaky_relu(ops: Ops, x: Tensor, negative_slope: Tensor) -> Tensor:
    return ops.relu(x) - negative_slope * ops.relu(-x)


def _apply_elu(ops: Ops, x: Tensor, alpha: float = 1.0) -> Tensor:
    return ops.relu(x) + alpha * ops.expm1(-ops.relu(-x))


def _apply_log_softmax(ops: Ops, x: Tensor) -> Tensor:
    return x - ops.logsumexp(x, axis=1, keepdims=True)


def _apply_sparsemax(ops: Ops, x: Tensor) -> Tensor:
    ranks = ops.arange(1, x.shape[1] + 1, dtype="float32")
    thresholds = (ops.cumsum(-ops.sort(-x, axis=1), axis=1) - 1) / ranks
    return ops.relu(x - ops.max(thresholds, axis=1, keepdims=True))


ACTIVATIONS: dict[str, Callable[[Ops, Tensor], Tensor]] = {
    "relu": lambda ops, x: ops.relu(x),
    "relu6": lambda ops, x: ops.clip(x, 0, 6),
    "LeakyReLU": lambda ops, x: apply_leaky_relu(ops, x, 0.3),
    "leaky_relu": lambda ops, x: apply_leaky_relu(ops, x, 0.2),
    "elu": _apply_elu,
    "selu": lambda ops, x: 1.05070098 * _apply_elu(ops, x, 1.67326324),
    "gelu": lambda ops, x: x * (1 + ops.erf(x / math.sqrt(2))) / 2,
    "silu": lambda ops, x: x * ops.sigmoid(x),
    "mish": lambda ops, x: x * ops.tanh(ops.softplus(x)),
    "linear": lambda _, x: x,
    "exponential": lambda ops, x: ops.exp(x),
    "tanh": lambda ops, x: ops.tanh(x),
    "tanh_shrink": lambda ops, x: x - ops.tanh(x),
    "sigmoid": lambda ops, x: ops.sigmoid(x),
    "log_sigmoid": lambda ops, x: -ops.softplus(-x),
    "softplus": lambda ops, x: ops.softplus(x),
    "softsign": lambda ops, x: x / (1 + ops.abs(x)),
    "squareplus": lambda ops, x: (x + ops.sqrt(x * x + 4)) / 2,
    "soft_shrink": lambda ops, x: x - ops.clip(x, -0.5, 0.5),
    "hard_shrink": lambda ops, x: ops.where(ops.abs(x) > 0.5, x, 0.0),
    "hard_sigmoid": lambda ops, x: ops.clip(x / 6 + 0.5, 0, 1),
    "hard_silu": lambda ops, x: x * ops.clip(x / 6 + 0.5, 0, 1),
    "hard_tanh": lambda ops, x: ops.clip(x, -1, 1),
    "sparse_plus": lambda ops, x: ops.square(ops.clip(x, -1, 1) + 1) / 4 + ops.relu(x - 1),
    "sparse_sigmoid": lambda ops, x: ops.clip((x + 1) / 2, 0, 1),
    "softmax": lambda ops, x: ops.exp(_apply_log_softmax(ops, x)),
    "log_softmax": _apply_log_softmax,
    "sparsemax": _apply_sparsemax,
}
_ALIASES = {"celu": "elu", "swish": "silu", "hard_swish": "hard_silu"}
ACTIVATIONS |= {alias: ACTIVATIONS[name] for alias, name in _ALIASES.items()}


def check_activation(name: str) -> None:
    if name != PRELU and name not in ACTIVATIONS:
        raise DCAError(
            f"Unknown activation {name!r}. Use a Keras name such as relu, elu, selu or tanh, "
            "or PReLU or LeakyReLU."
        )
