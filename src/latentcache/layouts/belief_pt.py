"""`belief-pt`: a split's beliefs, with a head's mean and variance, in one `<split>.pt`."""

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

_FIELDS = ("beliefs", "tta_means", "tta_vars")
_MEANS = ("mean", "mu", "tta_mean", "tta_means")
_LOG_VARIANCES = ("logvar", "log_var", "tta_logvar")
_VARIANCES = ("var", "tta_var", "tta_vars")
_LARGEST_LOG_VARIANCE = 20


def read(path: Path) -> Imported:
    import torch

    if path.is_dir():
        if len(found := sorted(path.glob("*.pt"))) != 1:
            raise SourceError(
                f"A cache holds one split, and {path} has {len(found)}. Name one file: "
                f"{text.listing(file.name for file in found)}."
            )
        path = found[0]
    opened, saved = stat_signature([path]), load_torch(path, mmap=zipfile.is_zipfile(path))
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
        arrays={name: _flat(path, tensor) for name, tensor in tensors.items()},
        starts=range(shapes[0][0]),
        lengths=[1] * shapes[0][0],
        images=False,
        unit="sample",
        opened=opened,
    )
    return Imported(source, _FIELDS, {})


def _flat(path: Path, tensor: Any) -> LazyArray:
    return LazyArray(
        rows=len(tensor),
        shape=tuple(tensor.shape[1:]),
        dtype=np.dtype("float32"),
        fetch=lambda start, stop: tensor[start:stop].detach().float().numpy(),
        files=lambda start, stop: (path,),
    )


def write(contents: ExportContext, out: Path) -> None:
    import torch

    manifest = contents.snapshot.manifest
    if manifest.unit != "sample":
        raise UsageError(
            "belief-pt holds labelled samples, and this cache has episodes. Use flat-npy."
        )
    named = {rows: rows.output or rows.key for rows in contents.latents}
    of_head = (*_MEANS, *_LOG_VARIANCES, *_VARIANCES)
    remedy = "Encode a head that returns `mean` and `logvar`, with --parent, and export both"
    parts = [
        contents.only(
            "the beliefs", (r for r in named if named[r] not in of_head and not r.stream.parent)
        ),
        contents.only("`mean`", (r for r in named if named[r] in _MEANS), remedy),
        contents.only("`logvar`", (r for r in named if named[r] in of_head[len(_MEANS) :]), remedy),
    ]
    if wide := [rows.key for rows in parts[1:] if math.prod(rows.spec.shape) != 1]:
        raise UsageError(f"{text.listing(wide)} must be one number a sample. Correct the head.")
    if out.suffix != ".pt":
        out /= Path(manifest.source["path"]).stem + ".pt"
    name, positions = f"{out.stem}{contents.suffix}.pt", contents.aligned()
    is_latent = _holds_beliefs(out.with_name(name))
    with (
        contents.stage(out.parent, positions, name) as stage,
        stage.file(name, is_latent=is_latent) as draft,
    ):
        saved = {}
        for field, rows in zip(_FIELDS, parts, strict=True):
            # torch saves only whole tensors, so each is mapped from a file.
            shape = (len(positions), math.prod(rows.spec.shape))[: 2 if field == "beliefs" else 1]
            file = stage.aside()
            write_npy(file, shape, "float32", contents.blocks(rows, positions, "float32"))
            saved[field] = torch.from_numpy(np.load(file, mmap_mode="c"))
        if named[parts[2]] in _LOG_VARIANCES:
            limit = _LARGEST_LOG_VARIANCE
            saved["tta_vars"] = saved["tta_vars"].clamp(-limit, limit).exp()
        save_torch(draft, saved)


def _holds_beliefs(file: Path) -> bool:
    """Or nothing, as after a kill during another script's save."""
    try:
        return not file.stat().st_size or bool(read(file))
    except (OSError, SourceError):
        return False
