"""The likelihoods and their gradients against scipy, on seeded random parameters."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import special, stats

from dca import loss
from dca.backend import framework, keras
from dca.backend.keras_ops import LOSS_OPS

ops = keras.ops

CASES = ["poisson", "nb", "zinb"]
DIFFERENTIABLE_OPS = SimpleNamespace(
    vars(ops),
    exp_clipped=lambda values, low, high: ops.exp(ops.clip(values, low, high)),
    log_ratio=lambda numerator, denominator, _: ops.log(numerator / denominator),
)


def draw_values(seed, size=20_000):
    """Counts from 0 to 1e7 and θ from 1e-4 to 1e6. Half of the means are near their counts."""
    rng = np.random.default_rng(seed)
    x = np.floor(10 ** rng.uniform(-1, 7, size))
    near_mean = (x + 0.1) * rng.lognormal(0, 10 ** rng.uniform(-4, 0, size))
    mean = np.where(rng.random(size) < 0.5, near_mean, 10 ** rng.uniform(-6, 7, size))
    theta = 10 ** rng.uniform(-3.999, 5.999, size)
    x[0] = 1e7
    values = x, np.log(mean), np.log(theta), rng.normal(0, 4, size)
    return [value.astype("f4").astype("f8") for value in values]


def compute_reference_loss(case, x, log_mean, log_theta, logit):
    mean, theta = np.exp(log_mean), np.exp(log_theta)
    if case == "poisson":
        return -stats.poisson.logpmf(x, mean)
    # scipy takes p = θ / (θ + μ), and 1 - p loses digits when μ is tiny. These terms correct that.
    p = theta / (theta + mean)
    log_nb = stats.nbinom.logpmf(x, theta, p) + x * (np.log(mean / (theta + mean)) - np.log1p(-p))
    log_nb += theta * (-np.log1p(mean / theta) - np.log(p))
    if case == "nb":
        return -log_nb
    log_observed = log_nb + special.log_expit(-logit)
    return -np.where(x == 0, np.logaddexp(special.log_expit(logit), log_observed), log_observed)


def compute_reference_gradients(case, x, log_mean, log_theta, logit):
    mean, theta = np.exp(log_mean), np.exp(log_theta)
    if case == "poisson":
        return [mean - x]
    scaled_residual = (mean - x) / (theta + mean)
    digammas = special.digamma(x + theta) - special.digamma(theta)
    gradients = [
        theta * scaled_residual,
        theta * (np.log1p(mean / theta) - digammas - scaled_residual),
    ]
    if case == "nb":
        return gradients
    dropout_posterior = (x == 0) * special.expit(logit + theta * np.log1p(mean / theta))
    return [gradient * (1 - dropout_posterior) for gradient in gradients] + [
        special.expit(logit) - dropout_posterior
    ]


def evaluate_loss(function, case, values, dtype):
    x, *parameters = (ops.convert_to_tensor(value, dtype) for value in values)
    used_parameters = parameters[: CASES.index(case) + 1]
    return function(LOSS_OPS, case.replace("zi", ""), x, loss.Parameters(*used_parameters))


@pytest.fixture(params=["float64", "float32"])
def dtype(request):
    if request.param == "float64" and "64" not in str(ops.convert_to_tensor(np.ones(1)).dtype):
        pytest.skip("JAX runs in float32")
    return request.param


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("case", CASES)
def test_loss_matches_scipy(case, seed, dtype):
    values = draw_values(seed)
    actual = np.asarray(evaluate_loss(loss.compute_loss, case, values, dtype))
    tolerance = {"rtol": 1e-6, "atol": 1e-5} if dtype == "float64" else {"rtol": 1e-3, "atol": 1e-4}
    np.testing.assert_allclose(actual, compute_reference_loss(case, *values), **tolerance)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("case", CASES)
def test_gradients_match_scipy(case, seed, dtype):
    values = draw_values(seed)
    x, mean, theta = values[0], *np.exp(values[1:3])
    # In float32, terms of this magnitude are rounded before they cancel.
    magnitude = np.maximum(x, mean) if case == "poisson" else np.minimum(np.maximum(x, mean), theta)
    rounding_error = 2e-5 * magnitude * (dtype == "float32")
    actual = evaluate_loss(loss.compute_gradients, case, values, dtype)
    for gradient, expected in zip(actual, compute_reference_gradients(case, *values), strict=False):
        error = np.abs(np.asarray(gradient) - expected)
        assert (error <= 1e-5 + 2e-5 * np.abs(expected) + rounding_error).all()


@pytest.mark.parametrize("case", CASES)
def test_reference_gradients_match_finite_differences(case):
    values = draw_values(0)
    is_moderate = (values[0] < 1e3) & (values[1] < 7) & (values[2] < 7)
    values = [value[is_moderate] for value in values]
    for index, expected in enumerate(compute_reference_gradients(case, *values), start=1):
        step = 1e-4 * np.eye(4)[index, :, None]
        gradient = (
            compute_reference_loss(case, *(values + step))
            - compute_reference_loss(case, *(values - step))
        ) / 2e-4
        np.testing.assert_allclose(gradient, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("case", [*CASES, "normal"])
def test_gradients_match_automatic_differentiation(case, dtype):
    rng, likelihood = np.random.default_rng(0), case.replace("zi", "")
    # Moderate values, because the derivative of each term is rounded before the terms cancel.
    x = ops.convert_to_tensor(np.floor(10 ** rng.uniform(-1, 2, 5000)), dtype)
    values = rng.uniform(-4, 4, ({"nb": 2, "zinb": 3}.get(case, 1), 5000))
    parameters = [ops.convert_to_tensor(value, dtype) for value in values]

    def compute_total_loss(parameters):
        losses = loss.compute_loss(DIFFERENTIABLE_OPS, likelihood, x, loss.Parameters(*parameters))
        return ops.sum(losses), None

    automatic, _ = framework.compute_gradient(compute_total_loss, parameters)
    closed_form = loss.compute_gradients(LOSS_OPS, likelihood, x, loss.Parameters(*parameters))
    closed_form = [gradient for gradient in closed_form if gradient is not None]
    tolerance = 3e-5 if dtype == "float64" else 3e-4
    for actual, expected in zip(closed_form, automatic, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def test_normal_is_the_squared_error_of_logarithms():
    x, log_mean = np.array([0, 3, 100], "f4"), np.array([0.5, 1.0, 2.0], "f4")

    def compute_normal_loss(log_mean):
        return np.asarray(loss.compute_loss(LOSS_OPS, "normal", x, loss.Parameters(log_mean)))

    np.testing.assert_allclose(
        compute_normal_loss(log_mean), (np.log1p(np.exp(log_mean)) - np.log1p(x)) ** 2, 1e-4
    )
    gradient = loss.compute_gradients(LOSS_OPS, "normal", x, loss.Parameters(log_mean)).log_mean
    np.testing.assert_allclose(
        gradient,
        (compute_normal_loss(log_mean + 0.01) - compute_normal_loss(log_mean - 0.01)) / 0.02,
        1e-2,
    )


def test_extra_theta_keeps_the_gradient_unbiased():
    x = np.arange(3000, dtype="f4")
    parameters = loss.Parameters(np.log(np.float32(7)), np.log(np.float32(0.5)))
    gradient = np.asarray(
        loss.compute_gradients(LOSS_OPS, "nb", x, parameters, extra_theta=10.0).log_mean
    )
    assert stats.nbinom.pmf(x, 0.5, 0.5 / 7.5) @ gradient == pytest.approx(0, abs=1e-4)
