"""Utilities that are independent of single-cell data: files, threads, seeds and limits."""

# ruff: noqa: F401
from dca.core.files import (
    check_replaceable,
    match_prefix,
    move_aside,
    remove_path,
    write_atomically,
)
from dca.core.logging import StageTimer, log_to_stderr
from dca.core.random import create_generator, resolve_seed, sample_groups, sample_rows
from dca.core.resources import check_disk
from dca.core.threads import get_thread_limit, limit_threads, map_in_threads, prefetch_items
from dca.core.typing import Array, Ops, Tensor, Weights
from dca.core.workers import connect_scheduler, run_jobs
