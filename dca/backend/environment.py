"""The environment variables that the frameworks read once, when they start."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

CPU_FLAGS = {
    "xla_cpu_prefer_vector_width": 512,
    # Reusing buffers keeps a step within the CPU cache.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    # These two halve the compilation time, and the programs run no slower.
    "xla_backend_optimization_level": 1,
    "xla_backend_extra_options": (
        "xla_cpu_disable_new_fusion_emitters,xla_cpu_disable_loop_unrolling"
    ),
}


@contextmanager
def set_default_environment(**defaults: str) -> Iterator[None]:
    """Temporarily set those of the variables that the user has not set."""
    added_names = defaults.keys() - os.environ.keys()
    os.environ.update({name: defaults[name] for name in added_names})
    try:
        yield
    finally:
        for name in added_names:
            os.environ.pop(name, None)
