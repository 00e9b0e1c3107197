"""Keras, and the functions that differ between TensorFlow and JAX.

Other modules import ``keras`` from here, so that the framework starts without printing notices.
``framework`` is the module of this package for the selected backend.
"""

from dca.backend.environment import CPU_FLAGS, set_default_environment
from dca.errors import DCAError

# The oneDNN notice ignores the log level. XLA, which runs all programs, does not use those ops.
with set_default_environment(TF_CPP_MIN_LOG_LEVEL="3", TF_ENABLE_ONEDNN_OPTS="0"):
    import keras

NAME: str = keras.backend.backend()
if NAME == "tensorflow":
    from dca.backend import tensorflow as framework
elif NAME == "jax":
    from dca.backend import jax as framework  # type: ignore[no-redef]
else:
    raise DCAError(f"DCA runs on TensorFlow or JAX, not {NAME}. Set KERAS_BACKEND=tensorflow.")

__all__ = ["CPU_FLAGS", "NAME", "framework", "keras"]
