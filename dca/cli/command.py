"""Translate the parsed flags to the pipeline's requests, run it, and publish the results."""

import json
import logging
import platform
import sys
from argparse import Namespace
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from dca import __version__, io, pipeline
from dca.analysis.differential_expression import DesignKeys, StudyDesign
from dca.cli import outputs
from dca.cli.output_directory import OutputDirectory, lock_output_directory
from dca.core import StageTimer, connect_scheduler, limit_threads, log_to_stderr
from dca.data.dataset import Dataset
from dca.errors import DCAError, translate_read_errors
from dca.inference.fields import OutputRequest
from dca.model.serialization import read_model
from dca.options import DECLARATIONS, Options, validate_integer
from dca.preprocessing.covariates import CovariateKeys
from dca.readers.metadata import join_metadata, read_gene_list
from dca.training.checkpoint import Checkpoint
from dca.tuning.search import SearchPlan, run_search
from dca.writers.anndata_layout import AnnDataLayout
from dca.writers.hdf5 import WEIGHTS_NAME

logger = logging.getLogger(__name__)


def run_command(args: Namespace) -> None:
    options, timer = _create_options(args), StageTimer()
    genes = args.denoisesubset and read_gene_list(args.denoisesubset)
    request = OutputRequest(args.output, args.remove_batch, args.uncertainty, genes, args.label_key)
    keys, design_keys = _create_covariate_keys(args), _create_design_keys(args)
    model = args.model and read_model(args.model)
    if not model:
        request.check_model(options.ae_type, bool(keys.effect_keys))
    with (
        log_to_stderr(logging.DEBUG if args.debug else logging.INFO),
        limit_threads(validate_integer("--threads", args.threads)),
        lock_output_directory(args.outdir) as directory,
        connect_scheduler(args.scheduler) as client,
    ):
        destination = _create_destination(args, directory, client if model else None)
        with timer.measure_stage("read"):
            dataset = _read_dataset(args, directory)
        if design_keys:
            destination = replace(destination, study=StudyDesign.from_dataset(dataset, design_keys))
        if model:
            summaries = pipeline.apply_model(model, dataset, request, destination, timer)
        else:
            fit_request = pipeline.FitRequest(
                options,
                keys,
                [*(genes or ()), *(destination.correlated_genes or ())],
                partial(_tune_options, args, dataset, directory, client) if args.hyper else None,
                Checkpoint(directory.state / "checkpoint.npz", args.checkpoint_every, args.resume),
                directory.staging / outputs.TENSORBOARD_NAME if args.tensorboard else None,
            )
            model, summaries = pipeline.fit_and_apply(
                dataset, fit_request, request, destination, timer
            )
        has_batches = bool(model.covariate_keys.effect_keys)
        files = destination.describe_files(model.options, request, has_batches)
        record = {
            "program": "dca",
            "versions": _get_versions(),
            "arguments": {k: str(v) if isinstance(v, Path) else v for k, v in vars(args).items()},
            "options": asdict(model.options),
            "cells": len(dataset.obs),
            "genes": len(dataset.var),
            "training": model.summary,
            **summaries,
            "seconds": timer.seconds,
            "files": files,
        }
        directory.publish_results(record)
        main_name = destination.get_main_name(request)
        logger.info("Wrote %s (%s).", directory.path / main_name, files[main_name])


def _create_options(args: Namespace) -> Options:
    overrides = {name: value for name, value in vars(args).items() if name in DECLARATIONS}
    has_training_flags = "recipe" in args or args.tensorboard or args.hyper
    has_training_flags |= bool(_create_covariate_keys(args).all_keys)
    if args.model and (overrides or has_training_flags):
        raise DCAError("--model applies a model as it was fitted. Omit the flags for training.")
    if args.scheduler and not (args.hyper or (args.model and args.format == "zarr")):
        raise DCAError("--scheduler needs --hyper, or --model and --format zarr.")
    return Options.from_recipe(getattr(args, "recipe", "default"), overrides)


def _create_covariate_keys(args: Namespace) -> CovariateKeys:
    # A test is valid also if the conditions are the batches, which a fit would refuse.
    is_test_only = args.differential_expression and (args.model or not args.remove_batch)
    condition_key = None if is_test_only else args.condition_key
    return CovariateKeys.from_arguments(
        args.batch_key, args.continuous_key, args.size_factor_key, condition_key
    )


def _create_design_keys(args: Namespace) -> DesignKeys | None:
    keys = DesignKeys(args.condition_key, args.sample_key, args.paired_key, args.contrast)
    if not args.differential_expression:
        if keys.sample_key or keys.paired_key or keys.contrast:
            raise DCAError(
                "--sample-key, --paired-key and --contrast need --differential-expression."
            )
        return None
    if not (keys.condition_key and keys.sample_key):
        raise DCAError("--differential-expression needs --condition-key and --sample-key.")
    return keys


def _create_destination(
    args: Namespace, directory: OutputDirectory, client: Any
) -> outputs.DirectoryDestination:
    is_requested = {
        outputs.FIT_NAME: args.model,
        outputs.CORRELATIONS_NAME: args.correlations,
        outputs.REPORT_NAME: args.report,
        outputs.SEARCH_NAME: args.hyper,
        WEIGHTS_NAME: args.save_weights,
        outputs.TENSORBOARD_NAME: args.tensorboard,
    }
    inputs = (args.input, args.metadata, args.denoisesubset, args.correlations, args.hyperspace)
    return outputs.DirectoryDestination(
        directory,
        args.format,
        AnnDataLayout("full", return_info=args.info),
        [name for name in is_requested if is_requested[name]],
        args.correlations and read_gene_list(args.correlations),
        list(filter(None, inputs)),
        client,
    )


def _read_dataset(args: Namespace, directory: OutputDirectory) -> Dataset:
    is_shared = bool(args.model and args.scheduler)
    source = io.Source(args.input, args.transpose, args.layer, args.use_raw, args.genome, is_shared)
    dataset = io.load_dataset(source, args.check_counts, directory.work)
    if args.metadata:
        return replace(dataset, obs=join_metadata(dataset.obs, args.metadata))
    return dataset


def _tune_options(
    args: Namespace, dataset: Dataset, directory: OutputDirectory, client: Any, options: Options
) -> Options:
    with translate_read_errors(args.hyperspace, json.JSONDecodeError):
        space = args.hyperspace and json.loads(args.hyperspace.read_text("utf-8-sig"))
    plan = SearchPlan(args.hypern, args.hyperepoch, space, directory.state, client)
    result = run_search(dataset, options, _create_covariate_keys(args), plan)
    result.write_files(directory.staging / outputs.SEARCH_NAME)
    return result.options


def _get_versions() -> dict[str, str]:
    libraries = ["numpy", "scipy"]
    if keras := sys.modules.get("keras"):
        libraries += ["keras", keras.backend.backend()]
    versions = {name: sys.modules[name].__version__ for name in libraries}
    return {"dca": __version__, "python": platform.python_version(), **versions}
