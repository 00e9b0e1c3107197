"""AnnData as an object, an h5ad file or a zarr store. Matrices in files are read in blocks."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import h5py
import zarr
from anndata import AnnData, read_h5ad, read_zarr
from anndata.io import read_elem, sparse_dataset

from dca.core import Array
from dca.data.dataset import Dataset, create_store, get_layer
from dca.data.store import Store
from dca.data.validation import check_values
from dca.errors import DCAError, format_names

RNA_MODALITIES = ("rna", "gex", "gene expression", "gene_expression")


def load_validated_dataset(
    adata: AnnData, layer: str | None, check_counts: bool, use_raw: bool = False
) -> Dataset:
    if not isinstance(adata, AnnData):
        raise DCAError(f"Expected an AnnData, got {type(adata).__name__}.")
    dataset = _convert_anndata(adata, layer, use_raw)
    check_values(dataset, check_counts)
    return dataset


def load_original_counts(adata: AnnData, layer: str | None, check_counts: bool) -> Dataset:
    """Without a ``layer``, read the counts from where an earlier call of ``dca`` left them."""
    record = adata.uns.get("dca") if isinstance(adata, AnnData) and layer is None else None
    path = record.get("counts", "") if isinstance(record, Mapping) else ""
    if path.startswith("layers/") and path.removeprefix("layers/") in adata.layers:
        layer = path.removeprefix("layers/")
    use_raw = path == "raw" and adata.raw is not None and _is_result(record, None, False)
    return load_validated_dataset(adata, layer, check_counts, use_raw)


def get_aligned_latent(adata: AnnData) -> Array | None:
    """Return the latent space, if the last call of ``dca`` wrote it without batch effects."""
    record = adata.uns.get("dca", {})
    is_aligned = "batch_key" in record and "latent" in record["results"]
    return adata.obsm.get("X_dca") if is_aligned else None


def read_group(
    root: Any, layer: str | None, use_raw: bool, store_factory: Callable[[Any], Store]
) -> Dataset:
    """Read the root group of an h5ad file or a zarr store."""
    if "mod" in root:
        root = _select_modality(root["mod"])
    if "obs" not in root or "var" not in root:
        raise DCAError("The input holds no AnnData, 10x or loom matrix.")
    if root.attrs.get("encoding-version", "0.1.0") not in ("0.1.0", "0.2.0"):
        raise DCAError("The file has a newer AnnData encoding. Upgrade anndata.")
    if "encoding-type" not in root.attrs:
        # Only the whole-file readers support the layouts before anndata 0.8.
        adata = read_zarr(root) if isinstance(root, zarr.Group) else read_h5ad(root.filename)
        dataset = _convert_anndata(adata, layer, use_raw)
        # SeuratDisk does not mark the index of raw/var.
        has_index_column = "_index" in dataset.var
        var = dataset.var.set_index("_index").rename_axis(None) if has_index_column else dataset.var
        return replace(dataset, var=var)
    layers = {name: open_matrix(root, path) for name, path in _list_items(root, "layers").items()}
    record_path = _list_items(root, "uns").get("dca")
    x, raw = open_matrix(root, "X"), open_matrix(root, "raw/X")
    matrix, alternatives = _select_matrix(x, layers, raw, layer, use_raw)
    return Dataset(
        store_factory(matrix),
        _read_element(root["obs"]),
        _read_element(root["raw/var" if use_raw else "var"]),
        lambda: {slot: _read_element(root[slot]) for slot in _get_slots(use_raw) if slot in root},
        alternatives,
        _is_result(record_path and _read_element(root[record_path]), layer, use_raw),
    )


def _select_modality(modalities: Any) -> Any:
    """Return the RNA part of an h5mu file."""
    names = [name for name in modalities if name.lower() in RNA_MODALITIES] or list(modalities)
    if len(names) != 1:
        raise DCAError(f"The modalities are {format_names(names)}. Exactly one must be 'rna'.")
    return modalities[names[0]]


def _list_items(root: Any, slot: str) -> dict[str, str]:
    """Return the path of each item of a mapping. From anndata 0.14, the keys may be an array."""
    group = root.get(slot)
    if group is not None and group.attrs.get("encoding-version") == "0.2.0":
        return {key: f"{slot}/item_{i}" for i, key in enumerate(_read_element(group["keys"]))}
    return {name: f"{slot}/{name}" for name in group or ()}


def _read_element(element: Any) -> Any:
    try:
        return read_elem(element)
    except Exception as error:
        # anndata does not export this class.
        if type(error).__name__ != "IORegistryError":
            raise
        raise DCAError(
            f"{element.name} has an unknown AnnData encoding. Upgrade anndata."
        ) from None


def open_matrix(root: Any, path: str) -> Any:
    """Return the dense or sparse matrix at ``path`` without reading it, or None."""
    if path not in root or (element := root[path]).attrs.get("encoding-type") == "null":
        return None
    return element if isinstance(element, h5py.Dataset | zarr.Array) else sparse_dataset(element)


def get_layers(adata: AnnData) -> dict[str, Any]:
    # From anndata 0.13, X is also a layer, with the key None.
    return {name: adata.layers[name] for name in adata.layers if name is not None}


def get_result_paths(record: Any) -> set[str]:
    """Return the paths that ``uns["dca"]`` lists as written by the last call or an earlier one."""
    if not isinstance(record, Mapping):
        return set()
    return {*record.get("results", {}).values(), *record.get("earlier_results", ())}


def _convert_anndata(adata: AnnData, layer: str | None, use_raw: bool) -> Dataset:
    raw = None if adata.raw is None else adata.raw.X
    matrix, alternatives = _select_matrix(adata.X, get_layers(adata), raw, layer, use_raw)
    return Dataset(
        create_store(matrix, None),
        adata.obs,
        adata.raw.var if use_raw else adata.var,
        lambda: {slot: dict(getattr(adata, slot)) for slot in _get_slots(use_raw)},
        alternatives,
        _is_result(adata.uns.get("dca"), layer, use_raw),
    )


def _get_slots(use_raw: bool) -> tuple[str, ...]:
    """Return the annotation slots to keep. ``varm`` and ``varp`` do not align with ``.raw``."""
    return ("obsm", "obsp", "uns") + (() if use_raw else ("varm", "varp"))


def _is_result(record: Any, layer: str | None, use_raw: bool) -> bool:
    """Return whether ``uns["dca"]`` lists the selected matrix as a result."""
    return not use_raw and ("X" if layer is None else f"layers/{layer}") in get_result_paths(record)


def _select_matrix(
    x: Any, layers: Mapping[str, Any], raw: Any, layer: str | None, use_raw: bool
) -> tuple[Any, dict[str, Any]]:
    """Return the selected matrix, and the other matrices by description."""
    if use_raw and (raw is None or layer is not None):
        raise DCAError("Choose a layer or .raw, not both." if layer else "There is no .raw.")
    if x is None and layer is None and not use_raw:
        if len(layers) + (raw is not None) > 1 or raw is not None:
            names = format_names([*layers, *[".raw"] * (raw is not None)], 20)
            raise DCAError(f"There is no X. Select one of {names} with --layer or --use-raw.")
        layer = next(iter(layers), None)
    others = {f"the layer {name!r} (--layer, layer=)": value for name, value in layers.items()}
    others[".raw (--use-raw, adata.raw.to_adata())"], others["X"] = raw, x
    selected = raw if use_raw else x if layer is None else get_layer(layers, layer)
    return selected, {key: m for key, m in others.items() if m is not None and m is not selected}
