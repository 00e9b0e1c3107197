"""Time each feature through each interface, at each size."""

import argparse
import json
import pkgutil
import sys
import tempfile
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import inputs
from harness import Metrics, print_record
from timing import measure_command, measure_process

from dca.options import AUTO_TYPE, OUTPUTS, TYPES, Options

INTERFACES = ("command", "api", "scanpy")
SIZES = [f"{cells}x{genes}" for cells, genes in product((200, 3000, 100_000), (1000, 20_000))]
SCANPY_ARGUMENTS = {"ae_type", "mode"}
STAGES_SCRIPT = Path(__file__).absolute().with_name("stages.py")
# Relative to a run's working directory, which is a subdirectory of the inputs' directory.
MODEL_PATH = "../out/model.dca"


class Feature(NamedTuple):
    """A feature's flags and Python arguments, each None if that interface does not support it."""

    flags: list[str] | None
    arguments: dict[str, Any] | None
    input_format: str = "h5ad"

    def supports_interface(self, interface: str) -> bool:
        if interface == "command":
            return self.flags is not None
        if self.arguments is None:
            return False
        fits_wrapper = self.input_format == "h5ad" and SCANPY_ARGUMENTS.issuperset(self.arguments)
        return interface == "api" or fits_wrapper


FEATURES = {
    "default": Feature([], {}),
    **{
        name: Feature(["--type", name], {"ae_type": name})
        for name in (*TYPES, AUTO_TYPE)
        if name != Options.ae_type
    },
    **{name: Feature(["--output", name], {"output": name}) for name in OUTPUTS[1:]},
    "uncertainty": Feature(["--uncertainty"], {"uncertainty": True}),
    "latent": Feature(None, {"mode": "latent"}),
    "batches": Feature(
        ["--batch-key", "batch", "--remove-batch"], {"batch_key": "batch", "remove_batch": True}
    ),
    **{f"from-{name}": Feature([], {}, name) for name in inputs.WRITERS if name != "h5ad"},
    "to-tsv": Feature(["--format", "tsv"], None),
    "to-h5ad": Feature(None, {"out": "out.h5ad"}),
    "to-zarr": Feature(["--format", "zarr"], {"out": "out.zarr"}),
    "saved": Feature(["--model", MODEL_PATH], {"model": MODEL_PATH}),
    "report": Feature(["--report"], {"report": "report.html"}),
}


def has_scanpy_wrapper() -> bool:
    try:
        pkgutil.resolve_name("scanpy.external.pp:dca")
    except (ImportError, AttributeError):
        return False
    return True


def measure_feature(feature: Feature, interface: str, input_directory: Path) -> Metrics:
    input_path = input_directory / f"in.{feature.input_format}"
    with tempfile.TemporaryDirectory(dir=input_directory) as directory:
        if interface == "command":
            return measure_command(input_path, Path(directory), "--format", "h5ad", *feature.flags)
        stages_path = Path(directory, "stages.json")
        arguments = [interface, input_path, json.dumps(feature.arguments), stages_path]
        metrics = measure_process([sys.executable, STAGES_SCRIPT, *arguments], Path(directory))
        return metrics | json.loads(stages_path.read_text("utf-8"))


def sweep_size(size: str, feature_names: list[str], interfaces: list[str], directory: Path) -> None:
    cell_count, gene_count = map(int, size.split("x"))
    adata = inputs.simulate_sorted_cells(cell_count, gene_count, batch_count=2)
    for input_format in {"h5ad", *(FEATURES[name].input_format for name in feature_names)}:
        inputs.WRITERS[input_format](adata, directory / f"in.{input_format}")
    del adata
    if "saved" in feature_names:
        measure_command(directory / "in.h5ad", directory, "--format", "h5ad")
    for name, interface in product(feature_names, interfaces):
        if FEATURES[name].supports_interface(interface):
            try:
                result = measure_feature(FEATURES[name], interface, directory)
            except ChildProcessError as error:
                result = {"error": str(error)[-300:]}
            print_record(size=size, feature=name, through=interface, **result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", default=SIZES, metavar="CELLSxGENES")
    parser.add_argument("--features", nargs="+", default=list(FEATURES), choices=FEATURES)
    parser.add_argument("--through", nargs="+", default=INTERFACES, choices=INTERFACES)
    arguments = parser.parse_args()
    interfaces = arguments.through
    if "scanpy" in interfaces and not has_scanpy_wrapper():
        message = "Skipping the scanpy interface: scanpy.external.pp.dca requires scanpy<1.13."
        print(message, file=sys.stderr)
        interfaces = [interface for interface in interfaces if interface != "scanpy"]
    for size in arguments.sizes if interfaces else ():
        with tempfile.TemporaryDirectory() as directory:
            sweep_size(size, arguments.features, interfaces, Path(directory))


if __name__ == "__main__":
    main()
