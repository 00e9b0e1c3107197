"""A local Dask scheduler and two worker processes, one of which is killed during each test."""

import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import anndata
import numpy as np
import pytest
from distributed import Client

from dca.api import DCAError, search

DASK_COMMAND = [sys.executable, "-m", "dask"]
LOOPBACK_FLAGS = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Cluster:
    def __init__(self, directory):
        self.directory, self.processes = directory, {}
        self.start_process("scheduler", "scheduler", "--port", "0")
        self.client = Client(scheduler_file=str(directory / "scheduler.json"), set_as_default=False)
        self.address = self.client.scheduler.address

    def start_process(self, name, *arguments):
        command = [
            *DASK_COMMAND,
            *arguments,
            *LOOPBACK_FLAGS,
            "--scheduler-file",
            self.directory / "scheduler.json",
        ]
        self.processes[name] = subprocess.Popen(
            command, cwd=self.directory, stderr=subprocess.DEVNULL
        )

    def start_missing_workers(self):
        """Start workers until there are two."""
        for _ in range(2 - len(self.client.nthreads())):
            name = f"worker{len(self.processes)}"
            self.start_process(name, "worker", "--no-nanny", "--nthreads", "1", "--name", name)
        self.client.wait_for_workers(2, timeout=120)

    @contextmanager
    def kill_worker_during(self, task_name):
        """Kill the first worker that processes a task whose key contains ``task_name``."""
        killed_names, stop_event = [], threading.Event()

        def poll_tasks():
            while not killed_names and not stop_event.is_set():
                for address, keys in self.client.processing().items():
                    if not killed_names and any(task_name in str(key) for key in keys):
                        killed_names.append(
                            self.client.scheduler_info()["workers"][address]["name"]
                        )
                        self.processes[killed_names[0]].kill()
                time.sleep(0.01)

        polling_thread = threading.Thread(target=poll_tasks)
        polling_thread.start()
        try:
            yield
        finally:
            stop_event.set()
            polling_thread.join()
        assert killed_names

    def close(self):
        self.client.close()
        for process in self.processes.values():
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def _cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    yield cluster
    cluster.close()


@pytest.fixture
def cluster(_cluster):
    _cluster.start_missing_workers()
    return _cluster


def test_search_loses_no_trial(cluster, adata):
    options = {"space": {"learning_rate": {"low": 1e-4, "high": 1e-2}}, "trial_epochs": 3}
    with cluster.kill_worker_during("run_trial"):
        distributed_trials = search(adata, 5, **options, client=cluster.client).trials
    local_trials = search(adata, 5, **options).trials
    assert list(distributed_trials.index) == [1, 2, 3, 4, 5]
    assert "failed" not in set(distributed_trials["status"])
    np.testing.assert_allclose(distributed_trials["gain"], local_trials["gain"], rtol=1e-3)


def test_applying_a_model_loses_no_block(
    cluster, adata, default_fit, tmp_path, run_cli, output_directory, monkeypatch
):
    monkeypatch.setattr("dca.writers.zarr.BLOCKS_PER_JOB", 1)
    repeated = anndata.concat([adata] * 20, index_unique="-")
    repeated.write_zarr(tmp_path / "in.zarr")
    default_fit[1].save(tmp_path / "model.dca")
    flags = ["--model", tmp_path / "model.dca", "--format", "zarr", "--output", "sample"]
    with cluster.kill_worker_during("write_rows"):
        run_cli(tmp_path / "in.zarr", *flags, "--scheduler", cluster.address)
    result, expected = (
        anndata.read_zarr(output_directory / "denoised.zarr"),
        default_fit[1].predict(repeated, output="sample"),
    )
    np.testing.assert_allclose(result.X, expected.X, rtol=1e-4)
    np.testing.assert_allclose(result.obsm["X_dca"], expected.obsm["X_dca"], atol=1e-5)
    assert list(result.obs_names) == list(repeated.obs_names)

    default_fit[1].predict(tmp_path / "in.zarr", out=tmp_path / "out.zarr", client=cluster.client)
    np.testing.assert_allclose(
        anndata.read_zarr(tmp_path / "out.zarr").X[:300], default_fit[0].X, rtol=1e-4
    )
    with pytest.raises(DCAError, match="only to a zarr store"):
        default_fit[1].predict(adata, out=tmp_path / "other.zarr", client=cluster.client)
    assert not list(tmp_path.glob("*other*"))
