"""A fitted model with the methods that apply and save it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from anndata import AnnData

from dca import io, pipeline
from dca.analysis.correlation import compute_correlations
from dca.core import StageTimer, limit_threads
from dca.errors import DCAError
from dca.inference.fields import OutputRequest
from dca.model.serialization import read_model, write_model
from dca.model.state import ModelState
from dca.readers.anndata import load_original_counts, load_validated_dataset
from dca.writers.anndata_layout import AnnDataLayout
from dca.writers.destinations import create_destination


class Model(ModelState):
    """A fitted model, from :func:`dca` or :func:`load_model`.

    Attributes
    ----------
    options : Options
        Every option of the fit.
    summary : dict
        The figures of training, such as ``epochs`` and ``held_out_gain``.
    history : dict
        ``loss``, ``val_loss`` and ``lr`` for each epoch.
    """

    def predict(
        self,
        adata: AnnData | str | os.PathLike[str],
        *,
        mode: str = "full",
        output: str = "mean",
        layer: str | None = None,
        denoise_subset: Sequence[str] | None = None,
        remove_batch: bool = False,
        label_key: str | None = None,
        uncertainty: bool = False,
        return_info: bool = False,
        check_counts: bool = True,
        out: str | os.PathLike[str] | None = None,
        client: Any = None,
    ) -> AnnData | None:
        """Denoise raw counts, matching genes by name.

        New batches are mapped into the latent space. Where the model fits poorly, the output
        adapts to the data, and only that imports Keras. The model itself never changes.

        Parameters
        ----------
        adata
            Raw counts, cells × genes. It is not modified. With ``out``, it may be a path.
        mode, output, layer, denoise_subset, remove_batch, label_key, uncertainty, return_info
            As in :func:`dca`.
        check_counts
            Whether to refuse values that appear to be normalised.
        out
            An h5ad file or a new zarr store to write block by block.
        client
            A Dask client whose workers process one zarr store into another.

        Returns
        -------
        AnnData or None
            A new AnnData with the genes that the model was fitted to, or None with ``out``. It has
            ``obs["dca_fit_score"]`` and ``obs["dca_is_novel"]``.

        Raises
        ------
        DCAError
            If the input is not counts, lacks too many of the model's genes, or is unrelated to it.
        """
        is_latent_only = mode == "latent" and not (uncertainty or return_info)
        request = OutputRequest(
            output, remove_batch, uncertainty, denoise_subset, label_key, is_latent_only
        )
        layout, timer = AnnDataLayout(mode, None, return_info), StageTimer()
        if client is not None and Path(out or "").suffix != ".zarr":
            raise DCAError('With a client, out must be a zarr store, such as "denoised.zarr".')
        with timer.measure_stage("read"):
            if not isinstance(adata, str | os.PathLike):
                dataset = load_validated_dataset(adata, layer, check_counts)
            elif out is None:
                raise DCAError("To denoise a file, pass out=; or read it with dca.io.read_counts.")
            else:
                source = io.Source(Path(adata), layer=layer, is_shared=client is not None)
                dataset = io.load_dataset(source, check_counts)
        destination = create_destination(adata, layer, layout, out is None, out, client)
        with limit_threads(0):
            return pipeline.apply_model(self, dataset, request, destination, timer)

    def correlations(
        self,
        adata: AnnData,
        genes: Sequence[str] | None = None,
        *,
        layer: str | None = None,
        check_counts: bool = True,
    ) -> pd.DataFrame:
        """Compute gene-gene correlations that account for uncertainty and batches.

        Parameters
        ----------
        adata
            Raw counts, cells × genes, or the result of :func:`dca`, whose stored counts are used.
        genes
            The names of at most 10,000 genes, or None for all.
        layer, check_counts
            As in :func:`dca`.

        Returns
        -------
        pandas.DataFrame
            Genes × genes Pearson correlations.
        """
        dataset = load_original_counts(adata, layer, check_counts)
        with limit_threads(0):
            request = OutputRequest("posterior", genes=genes)
            request.check_model(self.options.ae_type, False)
            return compute_correlations(pipeline.predict_new_data(self, dataset, request), genes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to one file, for :func:`load_model` and ``dca --model``.

        Parameters
        ----------
        path
            The file to write. An existing file is replaced only if it is a saved model.
        """
        write_model(Path(path), self)


def load_model(path: str | os.PathLike[str]) -> Model:
    """Read a model of this or any earlier release. Loading runs no code from the file.

    Parameters
    ----------
    path
        A ``model.dca`` file, written by the command or by :meth:`Model.save`.

    Returns
    -------
    Model

    Raises
    ------
    DCAError
        If the file is not a model, is damaged, or is from a later release.
    """
    return Model(**vars(read_model(Path(path))))
