"""The autoencoder: encoder, bottleneck, decoder and the heads for μ, θ and π.

The network is written once, in terms of an ``ops`` namespace and a dictionary of weights. Training
runs it with Keras, and prediction with NumPy.
"""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

from dca import io
from dca.activations import ACTIVATIONS, PRELU, apply_leaky_relu, check_activation
from dca.core import Ops, Tensor, Weights
from dca.data.blocks import Block, GeneTables
from dca.loss import Parameters
from dca.options import ModelType, Options

INPUT_KERNEL = "encoder_0.kernel"
RUNNING_STATISTICS = (".mean", ".variance")
MOMENTUM = 0.05
SATURATION = 32.0
VARIANCE_FLOOR = 1e-3


class Layer(NamedTuple):
    """A hidden layer. ``number`` is unique, and seeds its dropout."""

    name: str
    depth: int
    number: int


@dataclass(frozen=True)
class Architecture:
    """The options that determine the network. Equal architectures share compiled programs."""

    column_count: int
    model_type: ModelType
    hidden_size: tuple[int, ...]
    activation: str
    batchnorm: bool
    renormalize: bool
    sharedpi: bool
    log1p: bool
    input_clip: float

    @classmethod
    def from_options(cls, options: Options, column_count: int) -> Self:
        check_activation(options.activation)
        names = cls.__dataclass_fields__.keys() - {"column_count"}
        return cls(column_count, **{name: getattr(options, name) for name in names})

    @property
    def bottleneck_depth(self) -> int:
        return len(self.hidden_size) // 2

    @property
    def heads(self) -> dict[str, str]:
        """The granularity of each head's parameter, as in :class:`ModelType`."""
        model_type = self.model_type
        heads = {
            "mean": "entry",
            "dispersion": model_type.dispersion,
            "dropout": model_type.dropout,
        }
        return {head: granularity for head, granularity in heads.items() if granularity}

    def get_encoder_layers(self) -> list[Layer]:
        return [Layer(f"encoder_{i}", i, i + 1) for i in range(self.bottleneck_depth + 1)]

    def get_decoder_layers(self, head: str) -> list[Layer]:
        """Only the fork types have a decoder for a head other than the mean."""
        if head != "mean" and not self.model_type.fork:
            return []
        layer_count = len(self.hidden_size)
        offset = list(self.heads).index(head) * layer_count + 1
        depths = range(self.bottleneck_depth + 1, layer_count)
        return [Layer(f"{head}_decoder_{i}", i, offset + i) for i in depths]

    def compute_weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """The names are those in a model file."""
        sizes = (self.column_count, *self.hidden_size)
        # Batch normalisation would cancel a bias.
        vectors = ["shift", "mean", "variance"] if self.batchnorm else ["bias"]
        vectors += ["alpha"] if self.activation == PRELU else []
        shapes: dict[str, tuple[int, ...]] = {}

        def add_layers(layers: list[Layer]) -> None:
            for name, depth, _ in layers:
                shapes[f"{name}.kernel"] = sizes[depth : depth + 2]
                shapes.update({f"{name}.{vector}": (sizes[depth + 1],) for vector in vectors})

        add_layers(self.get_encoder_layers())
        for head, granularity in self.heads.items():
            add_layers(self.get_decoder_layers(head))
            is_shared = granularity == "cell" or (granularity == "from_mean" and self.sharedpi)
            width = 1 if is_shared else self.column_count
            if granularity in ("entry", "cell"):
                shapes[f"{head}.kernel"] = (sizes[-1], width)
            shapes[f"{head}.bias"] = (width,)
            if granularity == "from_mean":
                shapes[f"{head}.slope"] = (width,)
        return shapes


class TrainingStep(NamedTuple):
    """The inputs that only training has. A dropout rate of None disables that dropout."""

    number: Tensor
    seed: Tensor
    input_dropout: Tensor | None
    hidden_dropout: Tensor | None


@dataclass(frozen=True)
class Autoencoder:
    """One forward pass. In a training ``step``, it collects the updated running statistics."""

    ops: Ops
    architecture: Architecture
    weights: Weights
    tables: GeneTables
    step: TrainingStep | None = None
    updated_statistics: Weights = field(default_factory=dict)

    def transform_input(self, block: Block) -> Tensor:
        ops, architecture = self.ops, self.architecture
        size_factor = ops.expand_dims(block.size_factor, 1)
        return io.standardize_values(
            ops,
            io.normalize_values(ops, block.counts, size_factor, architecture.log1p),
            evaluate_effects(ops, self.tables.center, self.tables.center_slopes, block),
            self.tables.inverse_scale,
            architecture.input_clip,
        )

    def encode(self, inputs: Tensor) -> Tensor:
        """Return the bottleneck, before batch normalisation and activation."""
        if (step := self.step) is not None and step.input_dropout is not None:
            inputs = _apply_dropout(self.ops, inputs, step.input_dropout, step, 0)
        *layers, bottleneck = self.architecture.get_encoder_layers()
        return self._apply_dense(bottleneck, self._apply_layers(layers, inputs))

    def decode(
        self, latent: Tensor, block: Block, with_noise: bool = True
    ) -> tuple[Tensor, Parameters]:
        """Return the last hidden layer, and the parameters. θ and π are computed ``with_noise``."""
        ops, architecture = self.ops, self.architecture
        encoded = self._activate_layer(architecture.get_encoder_layers()[-1], latent)
        hidden = self._apply_layers(architecture.get_decoder_layers("mean"), encoded)
        log_mean = self._apply_head("mean", hidden)
        log_effects, log_slopes = self.tables.log_batch_effect, self.tables.log_slopes
        if log_effects.shape[0] + log_slopes.shape[0] > 1:
            log_mean += evaluate_effects(ops, log_effects, log_slopes, block)
        noise = []
        for head, granularity in list(architecture.heads.items())[1:] if with_noise else ():
            bias = self.weights[f"{head}.bias"]
            if granularity == "gene":
                noise.append(ops.expand_dims(bias, 0))
            elif granularity == "from_mean":
                noise.append(self.weights[f"{head}.slope"] * log_mean + bias)
            elif layers := architecture.get_decoder_layers(head):
                noise.append(self._apply_head(head, self._apply_layers(layers, encoded)))
            else:
                noise.append(self._apply_head(head, hidden))
        log_mean += ops.log(ops.expand_dims(block.size_factor, 1))
        return hidden, Parameters(log_mean, *noise)

    def compute_parameters(self, block: Block) -> Parameters:
        return self.decode(self.encode(self.transform_input(block)), block)[1]

    def _apply_layers(self, layers: list[Layer], values: Tensor) -> Tensor:
        for layer in layers:
            values = self._activate_layer(layer, self._apply_dense(layer, values))
        return values

    def _apply_dense(self, layer: Layer, values: Tensor) -> Tensor:
        multiply = self.ops.matmul if layer.depth else self.ops.project_from_genes
        values = multiply(values, self.weights[f"{layer.name}.kernel"])
        return (
            values if self.architecture.batchnorm else values + self.weights[f"{layer.name}.bias"]
        )

    def _apply_head(self, head: str, values: Tensor) -> Tensor:
        kernel, bias = self.weights[f"{head}.kernel"], self.weights[f"{head}.bias"]
        return self.ops.project_to_genes(values, kernel, bias)

    def _activate_layer(self, layer: Layer, values: Tensor) -> Tensor:
        """Apply batch normalisation, the activation function and dropout."""
        ops, activation, step = self.ops, self.architecture.activation, self.step
        if self.architecture.batchnorm:
            values = self._normalize_batch(layer.name, values)
        if activation == PRELU:
            values = apply_leaky_relu(ops, values, self.weights[f"{layer.name}.alpha"])
        else:
            values = ACTIVATIONS[activation](ops, values)
        if step is not None and step.hidden_dropout is not None:
            values = _apply_dropout(
                ops, values, step.hidden_dropout[layer.depth], step, layer.number
            )
        return values

    def _normalize_batch(self, name: str, values: Tensor) -> Tensor:
        """Apply batch normalisation with a shift and no scale.

        With minibatch statistics, a rare cell's activations differ between training and prediction,
        and its markers are predicted several times too low or too high. ``renormalize`` takes the
        values from the running statistics and only the gradient from the minibatch (Ioffe 2017). It
        also bounds outliers as a minibatch of 32 would.
        """
        ops, renormalize = self.ops, self.architecture.renormalize
        mean, variance = self.weights[f"{name}.mean"], self.weights[f"{name}.variance"]
        if self.step is not None:
            batch_mean = ops.mean(values, axis=0)
            batch_variance = ops.mean(ops.square(values - batch_mean), axis=0) + 1e-12
            fixed_mean, fixed_variance = map(ops.stop_gradient, (batch_mean, batch_variance))
            mean = ops.where(self.step.number == 0, fixed_mean, mean)
            variance = ops.where(self.step.number == 0, fixed_variance, variance)
            self.updated_statistics[f"{name}.mean"] = mean + MOMENTUM * (fixed_mean - mean)
            self.updated_statistics[f"{name}.variance"] = variance + MOMENTUM * (
                fixed_variance - variance
            )
            mean = batch_mean + (mean - fixed_mean) if renormalize else batch_mean
            variance = (
                batch_variance * (variance / fixed_variance) if renormalize else batch_variance
            )
        values = (values - mean) * ops.rsqrt(variance + VARIANCE_FLOOR)
        if renormalize:
            values = values * ops.rsqrt(1 + ops.square(values) / SATURATION)
        return values + self.weights[f"{name}.shift"]


def evaluate_effects(ops: Ops, table: Tensor, slopes: Tensor, block: Block) -> Tensor:
    """Return each cell's batch's row of ``table``, plus the terms of its continuous covariates.

    Without covariates, this is one row for broadcasting.
    """
    values = table if table.shape[0] == 1 else ops.take(table, block.batch, axis=0)
    return values + ops.matmul(block.continuous, slopes) if slopes.shape[0] else values


def _apply_dropout(
    ops: Ops, values: Tensor, rate: Tensor, step: TrainingStep, index: int
) -> Tensor:
    is_kept = ops.draw_uniform(values.shape, step.seed + index, step.number) >= rate
    return ops.where(is_kept, values / (1 - rate), 0.0)
