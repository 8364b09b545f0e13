"""The layout `belief-pt`: a file `<split>.pt` with each sample's belief, mean and variance."""

import math
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from latentcache._util import text
from latentcache._util.hashing import stat_signature
from latentcache.errors import SourceError, UsageError
from latentcache.layouts import Imported
from latentcache.layouts.array_files import load_torch, save_torch, write_npy
from latentcache.layouts.context import ExportContext
from latentcache.sources.io.array_source import ArraySource
from latentcache.sources.io.arrays import LazyArray
from latentcache.store.snapshot import StoredKey

_FIELDS = ("beliefs", "tta_means", "tta_vars")
"""The tensors in the file. The next three constants are names that a head's outputs may have."""
_MEANS = ("mean", "mu", "tta_mean", "tta_means")
_LOG_VARIANCES = ("logvar", "log_var", "tta_logvar")
_VARIANCES = ("var", "tta_var", "tta_vars", *_LOG_VARIANCES)
_LOG_VARIANCE_RANGE = (-20, 20)


def read(path: Path) -> Imported:
    """Open one `.pt` file, or the only one in a folder. Each sample is an episode of one row."""
    import torch

    if path.is_dir():
        if len(found := sorted(path.glob("*.pt"))) != 1:
            raise SourceError(
                f"A cache holds one split, and {path} has {len(found)}. Name one file: "
                f"{text.listing(file.name for file in found)}."
            )
        path = found[0]
    # The signature is taken before loading, so that a change during the import is noticed.
    signature = stat_signature([path])
    saved = load_torch(path, mmap=zipfile.is_zipfile(path))
    tensors = {name: saved.get(name) if isinstance(saved, dict) else None for name in _FIELDS}
    shapes = [tuple(t.shape) if isinstance(t, torch.Tensor) else () for t in tensors.values()]
    if len(shapes[0]) != 2 or any(shape[:1] != shapes[0][:1] for shape in shapes):
        raise SourceError(
            f"{path} must hold a dict of the tensors `beliefs` [N, hidden], `tta_means` [N] and "
            f"`tta_vars` [N], and their shapes are {[list(s) for s in shapes]}. Write it again."
        )
    source = ArraySource(
        format="belief-pt",
        path=path,
        arrays={name: _lazy_array(path, tensor) for name, tensor in tensors.items()},
        starts=range(shapes[0][0]),
        lengths=[1] * shapes[0][0],
        images=False,
        unit="sample",
        opened=signature,
    )
    return Imported(source, _FIELDS, {})


def _lazy_array(path: Path, tensor: Any) -> LazyArray:
    return LazyArray(
        rows=len(tensor),
        shape=tuple(tensor.shape[1:]),
        dtype=np.dtype("float32"),
        fetch=lambda start, stop: tensor[start:stop].detach().float().numpy(),
        files=lambda start, stop: (path,),
    )


def write(context: ExportContext, out: Path) -> None:
    """Write the beliefs and a head's outputs to the file `out`, or into the folder `out`."""
    import torch

    manifest = context.snapshot.manifest
    if manifest.unit != "sample":
        raise UsageError(
            "belief-pt holds labelled samples, and this cache has episodes. Use flat-npy."
        )
    beliefs, mean, variance = _choose_keys(context)
    if out.suffix != ".pt":
        out /= Path(manifest.source["path"]).stem + ".pt"
    name, positions = f"{out.stem}{context.suffix}.pt", context.aligned()
    is_latent = _holds_beliefs(out.with_name(name))
    staging = context.stage(out.parent, positions, name)
    with staging as stage, stage.file(name, is_latent=is_latent) as path:
        tensors = {}
        for field, stored in zip(_FIELDS, (beliefs, mean, variance), strict=True):
            width = math.prod(stored.spec.shape)
            shape = (len(positions), width) if field == "beliefs" else (len(positions),)
            # torch saves only whole tensors. To limit memory use, each is mapped from a file.
            file = stage.temporary_path()
            write_npy(file, shape, "float32", context.blocks(stored, positions, "float32"))
            tensors[field] = torch.from_numpy(np.load(file, mmap_mode="c"))
        if _output_name(variance) in _LOG_VARIANCES:
            tensors["tta_vars"] = tensors["tta_vars"].clamp(*_LOG_VARIANCE_RANGE).exp()
        save_torch(path, tensors)


def _choose_keys(context: ExportContext) -> tuple[StoredKey, StoredKey, StoredKey]:
    """Return the keys of the beliefs, of the head's mean, and of its variance or log-variance."""
    means = [each for each in context.latents if _output_name(each) in _MEANS]
    variances = [each for each in context.latents if _output_name(each) in _VARIANCES]
    others = [each for each in context.latents if each not in (*means, *variances)]
    beliefs = context.only("the beliefs", (each for each in others if not each.stream.parent))
    remedy = "Encode a head that returns `mean` and `logvar`, with --parent, and export both"
    mean = context.only("`mean`", means, remedy)
    variance = context.only("`logvar`", variances, remedy)
    if wide := [each.key for each in (mean, variance) if math.prod(each.spec.shape) != 1]:
        raise UsageError(f"{text.listing(wide)} must be one number a sample. Correct the head.")
    return beliefs, mean, variance


def _output_name(stored: StoredKey) -> str:
    """Return the name of an encoder's output, or of an imported column."""
    return stored.output or stored.key


def _holds_beliefs(file: Path) -> bool:
    """Return whether a file is in this layout, or is empty, as a killed script may leave it."""
    try:
        return not file.stat().st_size or bool(read(file))
    except (OSError, SourceError):
        return False
