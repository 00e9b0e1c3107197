"""Run jobs sequentially in this process, or on the workers of a Dask cluster."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

from dca.errors import DCAError

CONNECT_TIMEOUT_SECONDS, WORKER_TIMEOUT_SECONDS, POLL_SECONDS = 10, 60, 2


@contextmanager
def connect_scheduler(address: str | None) -> Iterator[Any]:
    """Yield a client for the scheduler at ``address``, or None if there is no address."""
    if address is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError:
        remedy_message = 'In a clone of DCA, run: pip install ".[dask]"'
        raise DCAError(f"--scheduler needs Dask. {remedy_message}") from None
    try:
        client = Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise DCAError(f"Cannot reach a Dask scheduler at {address}: {error}") from None
    with client:
        yield client


def run_jobs[Shared, Job](
    function: Callable[[Shared, Job], Any], shared: Shared, jobs: Iterator[Job], client: Any
) -> Iterator[tuple[Job, Any]]:
    """Yield each job with its result or exception, in order of completion.

    ``jobs`` is advanced only when a worker is free, so a job can depend on earlier results.
    """
    if client is None:
        for job in jobs:
            try:
                result = function(shared, job)
            except Exception as error:
                result = error
            yield job, result
        return

    from distributed.client import ClosedClientError
    from distributed.comm.core import CommClosedError

    try:
        yield from _run_on_cluster(function, shared, jobs, client)
    except (CancelledError, ClosedClientError, CommClosedError) as error:
        raise DCAError(f"The connection to the Dask scheduler was lost: {error}") from None


def _run_on_cluster[Shared, Job](
    function: Callable[[Shared, Job], Any], shared: Shared, jobs: Iterator[Job], client: Any
) -> Iterator[tuple[Job, Any]]:
    from distributed import wait

    def count_threads() -> int:
        deadline = time.monotonic() + WORKER_TIMEOUT_SECONDS
        try:
            while not (count := sum(client.nthreads().values())):
                if time.monotonic() > deadline:
                    raise DCAError(
                        f"The Dask scheduler had no workers for {WORKER_TIMEOUT_SECONDS} s."
                    )
                time.sleep(0.1)
        except (OSError, AttributeError) as error:
            # A client that has lost its scheduler sets it to None.
            raise CancelledError(repr(error)) from None
        return int(count)

    # Unlike scattered data, a task's result is recomputed if its worker dies. The closure
    # prevents Dask from traversing the value to find tasks.
    shared_future = client.submit(lambda: shared, pure=False)
    running: dict[Any, Job] = {}
    try:
        while True:
            free_thread_count = count_threads() - len(running)
            for job in islice(jobs, max(free_thread_count, 0)):
                running[client.submit(function, shared_future, job, pure=False)] = job
            if not running:
                return
            finished: set[Any] = set()
            with client.as_current(), suppress(TimeoutError):
                finished = wait(list(running), POLL_SECONDS, "FIRST_COMPLETED").done
            for future in finished:
                yield running.pop(future), future.exception() or future.result()
    finally:
        if client.status == "running":
            client.cancel([shared_future, *running])
