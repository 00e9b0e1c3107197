"""Elementwise functions that omit special cases such as subnormal and infinite arguments.

A training step on a CPU is bound by its instruction count, and these run on every entry. They are
not differentiable. The logarithm and the exponential are Padé approximants, because XLA stores the
result of a division but recomputes a polynomial for each of its uses.
"""

import math

import numpy as np

from dca.backend import keras
from dca.core import Tensor

ops = keras.ops


def minimum(values: Tensor, limit: float) -> Tensor:
    return ops.where(values > limit, limit, values)


def clip(values: Tensor, low: float, high: float) -> Tensor:
    return minimum(ops.where(values < low, low, values), high)


def log(values: Tensor, values_minus_one: Tensor | None = None) -> Tensor:
    """Return the logarithm of positive, finite values. ``values_minus_one`` is used near 1."""
    # values = 2 ** exponent * (1 + r), with 1 + r between √½ and √2.
    float_type, integer_type, mantissa_bits = _get_float_format(values)
    lower_bound = int(np.array(math.sqrt(0.5), float_type).view(integer_type))
    exponent = ops.right_shift(ops.view(values, integer_type) - lower_bound, mantissa_bits)
    r = _scale_by_power_of_two(values, -exponent) - 1
    if values_minus_one is not None:
        r = ops.where(ops.equal(exponent, 0), values_minus_one, r)
    numerator = r * (420 + r * (630 + r * (260 + r * 25)))
    denominator = 420 + r * (840 + r * (540 + r * (120 + r * 6)))
    return (numerator + ops.cast(exponent, float_type) * math.log(2) * denominator) / denominator


def log1p(values: Tensor) -> Tensor:
    return log(1 + values, values)


def log_ratio(numerator: Tensor, denominator: Tensor, difference: Tensor) -> Tensor:
    """Return log(numerator / denominator). Their ``difference`` keeps it accurate near 1."""
    return log(numerator / denominator, difference / denominator)


def exp_clipped(values: Tensor, low: float, high: float) -> Tensor:
    """Return the exponential of the values clipped to a range within ±80."""
    numerator, denominator = _compute_exp_fraction(clip(values, low, high))
    return numerator / denominator


def sigmoid(values: Tensor) -> Tensor:
    numerator, denominator = _compute_exp_fraction(clip(values, -80, 80))
    return numerator / (numerator + denominator)


def approximate_rsqrt(values: Tensor) -> Tensor:
    """Return 1 / √values within 0.2%, from half the float32 exponent and one Newton step."""
    estimate = ops.view(0x5F375A86 - ops.right_shift(ops.view(values, "int32"), 1), "float32")
    return estimate * (1.5 - 0.5 * values * estimate * estimate)


def round_to_bfloat16(values: Tensor) -> Tensor:
    upper_bits = ops.right_shift(ops.view(values, "int32") + 2**15, 16)
    return ops.view(ops.cast(upper_bits, "int16"), "bfloat16")


def _compute_exp_fraction(values: Tensor) -> tuple[Tensor, Tensor]:
    exponent = ops.round(values * (1 / math.log(2)))
    r = values - exponent * math.log(2)
    square = r * r
    even, odd = 1680 + square * (180 + square), r * (840 + 20 * square)
    exponent = ops.cast(exponent, _get_float_format(values)[1])
    return _scale_by_power_of_two(even + odd, exponent), even - odd


def _scale_by_power_of_two(values: Tensor, exponent: Tensor) -> Tensor:
    float_type, integer_type, mantissa_bits = _get_float_format(values)
    bits = ops.view(values, integer_type) + ops.left_shift(exponent, mantissa_bits)
    return ops.view(bits, float_type)


def _get_float_format(values: Tensor) -> tuple[str, str, int]:
    """Return the values' type, the integer type of the same size, and the mantissa's bit count."""
    info = np.finfo(keras.backend.standardize_dtype(values.dtype))
    return info.dtype.name, f"int{info.bits}", int(info.nmant)
