"""The flags of the ``dca`` command. Imports no array library, so that ``--help`` is fast."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from dca import __version__
from dca.errors import DCAError
from dca.options import (
    DECLARATIONS,
    DEFAULT_TRIAL_COUNT,
    DEFAULT_TRIAL_EPOCHS,
    OUTPUTS,
    RECIPES,
    Options,
)

DE_TITLE = "differential expression"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise DCAError(f"{message}. See dca --help.")


def create_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        "dca",
        usage="dca INPUT OUTDIR [options]",
        description="Denoise single-cell RNA-seq counts with a deep count autoencoder. "
        "Defaults are in parentheses.",
    )
    parser.add_argument(
        "input",
        type=Path,
        metavar="INPUT",
        help="raw counts: a genes x cells table, h5ad, h5mu, zarr, loom, a 10x .h5 file, or a "
        ".mtx file or its directory; also compressed or in an archive",
    )
    parser.add_argument("outdir", type=Path, metavar="OUTDIR", help="the output directory")
    parser.add_argument("--version", action="version", version=f"dca {__version__}")
    titles = ("input", "output", "model", "training", "search", DE_TITLE, "runtime")
    groups = {title: parser.add_argument_group(title) for title in titles}
    _add_input_flags(groups["input"])
    _add_output_flags(groups["output"])
    help_text = "apply this model.dca; no training"
    groups["model"].add_argument("--model", type=Path, metavar="FILE", help=help_text)
    help_text = "'paper' is the published training method (default)"
    groups["training"].add_argument(
        "--recipe", choices=RECIPES, default=argparse.SUPPRESS, help=help_text
    )
    _add_search_flags(groups["search"])
    _add_differential_expression_flags(groups[DE_TITLE])
    _add_runtime_flags(groups["runtime"])
    for name, declaration in DECLARATIONS.items():
        if declaration.flags:
            _add_option(groups[declaration.group], name)
    return parser


def _add_option(group: Any, name: str) -> None:
    """Add the flags of a field of Options. It is absent unless given, so a recipe can set it."""
    declaration, default = DECLARATIONS[name], getattr(Options, name)
    if isinstance(default, bool):
        help_text = f"{declaration.help} ({'on' if default else 'off'})"
        _add_switch(group, name, declaration.flags, help_text, argparse.SUPPRESS)
        return
    item_type: Any = type(default[0] if isinstance(default, tuple) else default)
    metavar, parse_value = {int: "N", float: "X", str: "NAME"}[item_type], item_type
    if isinstance(default, tuple):

        def parse_list(text: str) -> tuple[Any, ...]:
            return tuple(map(item_type, text.split(",")))

        metavar, parse_value, default = f"{metavar},...", parse_list, ",".join(map(str, default))
    choices = f": {', '.join(declaration.choices)}" if declaration.choices else ""
    group.add_argument(
        *declaration.flags.split(),
        dest=name,
        type=parse_value,
        default=argparse.SUPPRESS,
        metavar=metavar,
        help=f"{declaration.help}{choices} ({default})",
    )


def _add_switch(group: Any, name: str, flags: str, help_text: str, default: Any) -> None:
    flag, _, negation = flags.partition("/")
    add = partial(group.add_argument, dest=name, default=default)
    add(flag, action="store_true", help=help_text)
    if negation:
        add(negation, action="store_false", help=f"the opposite of {flag}")


def _add_input_flags(group: Any) -> None:
    add = group.add_argument
    add("-t", "--transpose", action="store_true", help="the table or bare .mtx is cells x genes")
    add("--layer", metavar="NAME", help="read this layer of an h5ad, zarr or loom file")
    add("--use-raw", action="store_true", help="read .raw of an h5ad or zarr file")
    add("--genome", metavar="NAME", help="read this genome of a 10x .h5 file")
    add("--metadata", type=Path, metavar="FILE", help="a table of cell names and their annotations")
    help_text = "remove this column's effect from the latent space; may be repeated"
    add("--batch-key", action="append", metavar="COLUMN", help=help_text)
    add("--continuous-key", action="append", metavar="COLUMN", help="likewise, a numeric column")
    help_text = "the size factors, or the totals before genes were filtered"
    add("--size-factor-key", metavar="COLUMN", help=help_text)
    help_text = "the conditions, which --remove-batch keeps and --differential-expression tests"
    add("--condition-key", metavar="COLUMN", help=help_text)
    flags = "--checkcounts/--nocheckcounts"
    _add_switch(group, "check_counts", flags, "refuse normalised values (on)", True)


def _add_output_flags(group: Any) -> None:
    add = group.add_argument
    add("--output", choices=OUTPUTS, default="mean", help="the kind of denoised values (mean)")
    add("--format", choices=("tsv", "h5ad", "zarr"), default="tsv", help="tables, or AnnData (tsv)")
    add("--info", action="store_true", help="add dispersion and dropout to the AnnData")
    add("--uncertainty", action="store_true", help="add the posterior's SD and dropout probability")
    add("--remove-batch", action="store_true", help="also remove the batch effect from expression")
    add("--denoisesubset", type=Path, metavar="FILE", help="write only these genes, one per line")
    add("--correlations", type=Path, metavar="FILE", help="write these genes' correlations")
    add("--report", action="store_true", help="write report.html, an assessment of the result")
    add("--label-key", metavar="COLUMN", help="the cell types for the audit and the report")
    flags = "--saveweights/--no-saveweights"
    _add_switch(group, "save_weights", flags, "write weights.hdf5 (off)", False)
    add("--tensorboard", action="store_true", help="log the losses to OUTDIR/tb")


def _add_search_flags(group: Any) -> None:
    add = group.add_argument
    add("--hyper", action="store_true", help="search for the best options, then fit with them")
    add("--hypern", type=int, default=DEFAULT_TRIAL_COUNT, metavar="N", help="trials (%(default)s)")
    help_text = "the maximum epochs of a trial (%(default)s)"
    add("--hyperepoch", type=int, default=DEFAULT_TRIAL_EPOCHS, metavar="N", help=help_text)
    add("--hyperspace", type=Path, metavar="FILE", help="another search space, as JSON")


def _add_differential_expression_flags(group: Any) -> None:
    add = group.add_argument
    help_text = "test two conditions on the raw counts, by --label-key or by latent cluster"
    add("--differential-expression", action="store_true", help=help_text)
    add("--sample-key", metavar="COLUMN", help="the replicates")
    add("--paired-key", metavar="COLUMN", help="pairs the samples, such as the donor")
    add("--contrast", nargs=2, metavar=("TESTED", "REFERENCE"), help="the two conditions")


def _add_runtime_flags(group: Any) -> None:
    add = group.add_argument
    add("--threads", type=int, default=0, metavar="N", help="use at most N cores (all)")
    help_text = "a Dask scheduler, for --hyper, or for --model from zarr to zarr"
    add("--scheduler", metavar="ADDRESS", help=help_text)
    add("--resume", action="store_true", help="continue from the checkpoint of a killed run")
    add("--checkpoint-every", type=float, default=30.0, metavar="X", help="in seconds (30)")
    add("--debug", action="store_true", help="log every evaluation, and show tracebacks")
