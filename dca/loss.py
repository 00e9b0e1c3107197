"""The NB, ZINB, Poisson and MSE losses of each entry, and their gradients.

With mean μ, dispersion θ and dropout probability π::

    NB(x)   = Γ(x+θ) / (Γ(θ) x!) · (θ/(θ+μ))^θ · (μ/(θ+μ))^x
    ZINB(x) = π · [x = 0] + (1 - π) · NB(x)

The parameters are log μ, log θ and logit π. Each log-gamma term is split into Stirling's formula,
whose large parts cancel analytically, and a small remainder. That keeps float32 accurate for large
counts and dispersions.
"""

import math
from typing import NamedTuple

from dca.core import Ops, Tensor

# Float32 can represent the products of values in these ranges.
LOG_MEAN_RANGE = (-40.0, 30.0)
LOG_THETA_RANGE = (math.log(1e-4), math.log(1e6))
# The digamma function ψ(z) is split into log(z + DIGAMMA_SHIFT) and a remainder.
DIGAMMA_SHIFT = 1.5


class Parameters(NamedTuple):
    """A likelihood's parameters, or their gradients. All broadcast to cells × genes."""

    log_mean: Tensor
    log_theta: Tensor | None = None
    dropout_logit: Tensor | None = None


def compute_mean(ops: Ops, log_mean: Tensor) -> Tensor:
    return ops.exp_clipped(log_mean, *LOG_MEAN_RANGE)


def compute_theta(ops: Ops, log_theta: Tensor) -> Tensor:
    return ops.exp_clipped(log_theta, *LOG_THETA_RANGE)


def compute_zero_probability(ops: Ops, mean: Tensor, theta: Tensor) -> Tensor:
    """Return NB(0)."""
    ratio = mean / theta
    # This is log1p(ratio), which NumPy does not vectorise on every CPU.
    rounded = 1 + ratio
    return ops.exp(-theta * (ops.log(rounded) + (ratio - (rounded - 1)) / rounded))


def compute_expected_count(mean: Tensor, dropout: Tensor | None) -> Tensor:
    """Return the mean of the observed count, which includes dropout."""
    return mean if dropout is None else mean * (1 - dropout) + 1e-30


def compute_loss(ops: Ops, likelihood: str, x: Tensor, parameters: Parameters) -> Tensor:
    """Return the negative log-likelihood, or for ``"normal"`` the squared error of log(1 + x)."""
    mean = compute_mean(ops, parameters.log_mean)
    if likelihood == "normal":
        return ops.square(ops.log1p(mean) - ops.log1p(x))
    positive_x = ops.where(x > 0, x, ops.ones_like(x))
    log_factorial_remainder = 0.5 * ops.log(2 * math.pi * positive_x)
    log_factorial_remainder += _compute_stirling_remainder(ops, positive_x)
    if likelihood == "poisson":
        deviance = mean - x - x * ops.log_ratio(mean, positive_x, mean - x)
        return ops.where(x > 0, log_factorial_remainder + deviance, mean)

    theta = compute_theta(ops, parameters.log_theta)
    zero_loss = theta * ops.log1p(mean / theta)
    deviance = -theta * ops.log_ratio(theta + x, theta + mean, x - mean) - x * ops.log_ratio(
        mean * (theta + x), positive_x * (theta + mean), theta * (mean - x)
    )
    log_gamma_remainder = (
        0.5 * ops.log1p(x / theta)
        + _compute_stirling_remainder(ops, theta)
        - _compute_stirling_remainder(ops, theta + x)
    )
    positive_loss = log_factorial_remainder + log_gamma_remainder + deviance
    logit = parameters.dropout_logit
    if logit is None:
        return ops.where(x > 0, positive_loss, zero_loss)
    mixture_loss = ops.minimum(zero_loss, -logit) - ops.softplus(-ops.abs(logit + zero_loss))
    return ops.softplus(logit) + ops.where(x > 0, positive_loss, mixture_loss)


def compute_gradients(
    ops: Ops,
    likelihood: str,
    x: Tensor,
    parameters: Parameters,
    extra_theta: Tensor = 0.0,
    target: Tensor = None,
) -> Parameters:
    """Return the gradients of :func:`compute_loss` in closed form.

    ``extra_theta`` is added to θ in the gradient for log μ only. That gradient still has
    expectation 0 at the true mean, but a small θ no longer suppresses it at a missed marker.
    ``target`` is another unbiased estimate of μ, which replaces ``x`` in that gradient.
    """
    target = x if target is None else target
    mean = compute_mean(ops, parameters.log_mean)
    if likelihood == "normal":
        return Parameters(2 * (ops.log1p(mean) - ops.log1p(x)) * mean / (1 + mean))
    if likelihood == "poisson":
        return Parameters(mean - target)

    theta = compute_theta(ops, parameters.log_theta)
    log_mean_gradient = (mean - target) * (theta + extra_theta) / (theta + extra_theta + mean)
    # log(1 + μ / θ) - log(1 + x / (θ + DIGAMMA_SHIFT)); the second term is from the digammas.
    shifted_theta = theta + DIGAMMA_SHIFT
    log_ratio = ops.log_ratio(
        (theta + mean) * shifted_theta,
        theta * (shifted_theta + x),
        mean * shifted_theta - x * theta,
    )
    remainder = _compute_digamma_remainder(theta + x) - _compute_digamma_remainder(theta)
    log_theta_gradient = theta * (log_ratio - remainder - (mean - x) / (theta + mean))
    logit = parameters.dropout_logit
    if logit is None:
        return Parameters(log_mean_gradient, log_theta_gradient)
    dropout_posterior = ops.where(x > 0, ops.zeros_like(x), ops.sigmoid(logit + theta * log_ratio))
    return Parameters(
        (1 - dropout_posterior) * log_mean_gradient,
        (1 - dropout_posterior) * log_theta_gradient,
        ops.sigmoid(logit) - dropout_posterior,
    )


def _compute_stirling_remainder(ops: Ops, z: Tensor) -> Tensor:
    """Return log Γ(z) - [(z - ½) log z - z + ½ log 2π], within 4e-6.

    The series is inaccurate for small z, so it is evaluated at z + 2, using Γ(z+1) = z Γ(z).
    """
    inverse = 1 / (z + 2)
    square = inverse * inverse
    series = inverse * (1 / 12 - square * (1 / 360 - square / 1260))
    return series + (z + 0.5) * ops.log1p(2 / z) + ops.log1p(1 / (z + 1)) - 2


def _compute_digamma_remainder(z: Tensor) -> Tensor:
    """Return ψ(z) - log(z + DIGAMMA_SHIFT), within 1e-5 / z.

    It applies ψ(z+1) = ψ(z) + 1/z twice, then the first term of the asymptotic series. The
    constant 3.9 is fitted to approximate the other terms.
    """
    shifted = z + DIGAMMA_SHIFT
    return 1 / (24 * shifted * shifted + 3.9) - (2 * z + 1) / (z * (z + 1))
