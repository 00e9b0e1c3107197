"""Shared flags, data loading, denoiser dispatch and JSON output of the scripts."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import anndata
import denoisers
import numpy as np
from scipy import sparse

PEERS = ("original", "magic", "scvi", "harmony")

type Matrix = np.ndarray | sparse.csr_matrix
type Metrics = dict[str, float]


@dataclass(frozen=True)
class Harness:
    """The data directory, and the interpreter of each peer that was given on the command line."""

    data_directory: Path
    peer_interpreters: dict[str, str]

    @classmethod
    def from_arguments(cls, arguments: argparse.Namespace) -> Self:
        # Child processes run in temporary directories, so the paths must be absolute.
        paths = {peer: getattr(arguments, peer) for peer in PEERS}
        interpreters = {peer: str(path.absolute()) for peer, path in paths.items() if path}
        return cls(arguments.data.absolute(), interpreters)

    def select_peers(self, *peers: str) -> list[str]:
        """Return those of ``peers`` that have an interpreter."""
        return [peer for peer in peers if peer in self.peer_interpreters]

    def get_dataset_path(self, name: str) -> Path:
        return self.data_directory / f"{name}.h5ad"

    def read_dataset(self, name: str) -> anndata.AnnData:
        return anndata.read_h5ad(self.get_dataset_path(name))

    def load_top_genes(
        self, name: str, gene_count: int = 3000, extra_genes: Iterable[str] = ()
    ) -> tuple[anndata.AnnData, np.ndarray]:
        """Return the ``gene_count`` most often detected genes, as a view and as dense counts."""
        adata = self.read_dataset(name)
        detection_counts = np.asarray((adata.X > 0).sum(0)).ravel()
        is_selected = adata.var_names.isin(list(extra_genes))
        is_selected[np.argsort(-detection_counts, kind="stable")[:gene_count]] = True
        adata = adata[:, is_selected & (detection_counts > 0)]
        return adata, adata.X.toarray().astype("float32")

    def denoise(
        self, method: str, counts: Matrix, batch: np.ndarray | None = None, **options: Any
    ) -> np.ndarray:
        return self.time_denoiser(method, counts, batch, **options)[0]

    def time_denoiser(
        self, method: str, counts: Matrix, batch: np.ndarray | None = None, **options: Any
    ) -> tuple[np.ndarray, float]:
        """Return the result and its seconds. DCA runs in-process to reuse compiled functions."""
        if method in PEERS:
            return self.time_in_subprocess(method, counts, batch, **options)
        return denoisers.run_denoiser(method, _create_inputs(counts, batch), options)

    def time_in_subprocess(
        self, method: str, counts: Matrix, batch: np.ndarray | None = None, **options: Any
    ) -> tuple[np.ndarray, float]:
        """Return the result and the seconds of the first call in a new process."""
        dense_counts = counts.toarray() if sparse.issparse(counts) else counts
        # -E ignores PYTHONPATH, through which this package could shadow the original DCA.
        python = [self.peer_interpreters[method], "-E"] if method in PEERS else [sys.executable]
        with tempfile.TemporaryDirectory() as directory:
            input_path, output_path = Path(directory, "counts.npz"), Path(directory, "result.npz")
            np.savez(input_path, **_create_inputs(dense_counts, batch))
            arguments = [method, input_path, output_path, json.dumps(options)]
            run_process([*python, denoisers.__file__, *arguments], Path(directory))
            with np.load(output_path) as outputs:
                return outputs["result"], float(outputs["seconds"])


def _create_inputs(counts: Matrix, batch: np.ndarray | None) -> dict[str, Matrix]:
    return {"counts": counts} | ({} if batch is None else {"batch": np.asarray(batch, str)})


def run_process(
    command: Iterable[object], working_directory: Path, environment: dict[str, str] | None = None
) -> str:
    """Return the standard output of ``command``. Raise ChildProcessError if it fails."""
    process = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        cwd=working_directory,
        env=environment,
    )
    if process.returncode:
        raise ChildProcessError(f"Exit status {process.returncode}:\n{process.stderr[-2000:]}")
    return process.stdout


def create_parser(description: str | None, cases: Iterable[str]) -> argparse.ArgumentParser:
    parser, names = argparse.ArgumentParser(description=description), list(cases)
    parser.add_argument("cases", nargs="*", choices=names, metavar="CASE", help=", ".join(names))
    parser.add_argument("--data", type=Path, default=Path(), help="the directory of h5ad files")
    for peer in PEERS:
        parser.add_argument(
            f"--{peer}", type=Path, metavar="PYTHON", help=f"an interpreter with {peer} installed"
        )
    return parser


def add_scoring_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that :func:`print_scores` reads."""
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="DCA's seed count")
    parser.add_argument("--first-seed", type=int, default=0, metavar="N", help="DCA's first seed")
    parser.add_argument("--outputs", default="mean,posterior", help="DCA's outputs, as a,b")
    parser.add_argument("--recipe", default="default", help="DCA's training recipe")


def print_scores(
    arguments: argparse.Namespace, default_cases: Iterable[str], score_case: Callable[..., Metrics]
) -> None:
    """Print ``score_case(harness, case, method, **options)``: once per peer, per seed for DCA."""
    harness = Harness.from_arguments(arguments)
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    for case in arguments.cases or default_cases:
        for peer in harness.peer_interpreters:
            print_record(case=case, method=peer, **score_case(harness, case, peer))
        for output in arguments.outputs.split(","):
            options = {"output": output, "recipe": arguments.recipe}
            runs = [score_case(harness, case, "dca", random_state=s, **options) for s in seeds]
            values_by_metric = (
                {name: [run[name] for run in runs] for name in runs[0]} if runs else {}
            )
            print_record(case=case, method=f"dca {output}", **values_by_metric)


def print_record(**fields: Any) -> None:
    """Print ``fields`` as one line of JSON, with floats rounded to 4 decimals."""
    print(json.dumps({name: _round_floats(value) for name, value in fields.items()}), flush=True)


def _round_floats(value: Any) -> Any:
    if isinstance(value, Sequence | np.ndarray) and not isinstance(value, str):
        return [_round_floats(item) for item in value]
    return round(float(value), 4) if isinstance(value, float | np.floating) else value
