"""The ``ops`` namespaces for training: ``keras.ops``, with functions added or replaced."""

from types import SimpleNamespace

from dca.backend import fast_math, framework, keras, matmul

# For evaluating the network. It applies these replacements only to data, which needs no gradient.
EVALUATION_OPS = SimpleNamespace(
    vars(keras.ops),
    log=fast_math.log,
    minimum=fast_math.minimum,
    project_from_genes=keras.ops.matmul,
    project_to_genes=lambda values, kernel, bias: keras.ops.matmul(values, kernel) + bias,
)
# For the network in a training step.
STEP_OPS = SimpleNamespace(
    vars(EVALUATION_OPS),
    draw_uniform=framework.draw_uniform,
    project_from_genes=matmul.project_from_genes,
    project_to_genes=matmul.project_to_genes,
)
# For the likelihoods and their closed-form gradients. These are not differentiable.
LOSS_OPS = SimpleNamespace(
    vars(keras.ops),
    log=fast_math.log,
    log1p=fast_math.log1p,
    log_ratio=fast_math.log_ratio,
    exp_clipped=fast_math.exp_clipped,
    sigmoid=fast_math.sigmoid,
)
