"""Wall time and peak memory of whole processes."""

import json
import os
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from harness import Metrics, run_process

# On Linux, ru_maxrss includes the memory held before exec, so a small process starts the command.
LAUNCHER = """import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)"""


def measure_process(
    command: Iterable[object], working_directory: Path, python_path: Path | None = None
) -> Metrics:
    """Return the wall time and peak memory of ``command``. ``python_path`` replaces PYTHONPATH."""
    environment = os.environ | ({"PYTHONPATH": str(python_path)} if python_path else {})
    os.sync()
    output = run_process([sys.executable, "-c", LAUNCHER, *command], working_directory, environment)
    seconds, kibibytes = map(float, output.split())
    return {"seconds": round(seconds, 2), "gigabytes": round(kibibytes * 1024 / 1e9, 2)}


def measure_command(
    input_path: Path, temporary_directory: Path, *flags: object, python_path: Path | None = None
) -> Metrics:
    """Measure ``dca INPUT out FLAGS`` and its stages, replacing ``temporary_directory/out``."""
    output_directory = temporary_directory / "out"
    shutil.rmtree(output_directory, ignore_errors=True)
    command = [sys.executable, "-m", "dca", input_path, output_directory, *flags]
    # -m imports from the working directory first, so the repository would shadow python_path.
    metrics = measure_process(command, temporary_directory, python_path)
    record = json.loads((output_directory / "run.json").read_text("utf-8"))
    return metrics | record["seconds"] | {"epochs": record["training"]["epochs"]}
