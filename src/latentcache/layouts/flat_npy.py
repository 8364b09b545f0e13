"""The layout `flat-npy`: the rows of all episodes, end to end in `latents.npy` and `actions.npy`.

This is the simplest layout that is both read and written, so start here to write a new one.
"""

import json
import math
from pathlib import Path

import numpy as np

from latentcache._util import text
from latentcache.errors import SourceError, warn
from latentcache.layouts import Imported
from latentcache.layouts.array_files import write_npy
from latentcache.layouts.context import ExportContext
from latentcache.sources.io.array_source import ArraySource
from latentcache.sources.io.arrays import LazyArray
from latentcache.sources.npy import open_npy

_COLUMNS = {"latents": "latents.npy", "action": "actions.npy"}
_BOUNDS = ("ep_offset.npy", "ep_len.npy")


def read(path: Path) -> Imported:
    """Open a folder in this layout, as the columns `latents` and `action`."""
    if missing := [name for name in (*_COLUMNS.values(), *_BOUNDS) if not (path / name).is_file()]:
        raise SourceError(
            f"{path} lacks {text.listing(missing)}. Name the folder that holds the flat-npy files."
        )
    arrays = {key: open_npy(path / name, by_episode=False) for key, name in _COLUMNS.items()}
    starts, lengths = (np.load(path / name).astype(int).ravel() for name in _BOUNDS)
    if len(starts) != len(lengths):
        raise SourceError(
            f"In {path}, ep_offset.npy lists {len(starts):,} episodes and ep_len.npy "
            f"{len(lengths):,}. Write both again."
        )
    source = ArraySource(
        format="flat-npy",
        path=path,
        arrays=arrays,
        starts=starts.tolist(),
        lengths=lengths.tolist(),
        images=False,
    )
    for key, reason in source.left_out.items():
        raise SourceError(f"Cannot import {path / _COLUMNS[key]}: {reason}. Write it again.")
    return Imported(source, ("latents",), _read_stats(path / "stats.json", arrays["action"]))


def _read_stats(file: Path, actions: LazyArray) -> dict[str, dict[str, list[float]]]:
    """Return the actions' statistics for `Imported.stats`, if the file exists and is usable."""
    if not file.exists():
        return {}
    try:
        given = json.loads(file.read_bytes())
        mean = np.array(given["action_mean"], float).reshape(actions.shape)
        std = np.array(given["action_std"], float).reshape(actions.shape)
    except (ValueError, KeyError, TypeError) as error:
        raise SourceError(
            f"{file} must give `action_mean` and `action_std`, each of shape "
            f"{list(actions.shape)} ({error!r}). Correct it, or delete it to have them computed."
        ) from error
    if not np.isfinite([mean, std]).all():
        warn(f"{file} holds NaN or infinity. Statistics will be computed from the actions.")
        return {}
    return {"action": {"mean": mean.tolist(), "std": std.tolist()}}


def write(context: ExportContext, out: Path) -> None:
    """Write one key of latents and the actions into the folder `out`, with flattened rows."""
    context.refuse_suffix()
    per_frame = (each for each in context.latents if each.stream.kind in ("frames", "samples"))
    latents = context.only("the latents of frames", per_frame)
    wanted = {"action", "actions", *context.named}
    columns = (stored for stored in context.columns if stored.key in wanted)
    actions = context.only("the actions", columns, "Name their column with --stream")
    # A name such as `actions.npy` could be anyone's. It counts as another script's export, which
    # may be overwritten, only if `latents.npy` is there too.
    is_layout = (out / _COLUMNS["latents"]).exists()
    positions, lengths = context.everything, context.snapshot.lengths
    with context.stage(out, positions) as stage:
        for name, bounds in zip(_BOUNDS, (np.cumsum(lengths) - lengths, lengths), strict=True):
            with stage.file(name, is_latent=is_layout) as path:
                write_npy(path, bounds.shape, "int64", [bounds])
        dtypes = {"action": context.padded_dtype(actions), "latents": "float16"}
        for name, stored in (("action", actions), ("latents", latents)):
            shape = (int(lengths.sum()), math.prod(stored.spec.shape))
            blocks = context.blocks(stored, positions, dtypes[name], pad=True)
            with stage.file(_COLUMNS[name], is_latent=is_layout) as path:
                write_npy(path, shape, dtypes[name], blocks)
        mean, std = (values.ravel().tolist() for values in context.stats(actions.key))
        latent_dim = math.prod(latents.spec.shape)
        stats = {"latent_dim": latent_dim, "action_mean": mean, "action_std": std}
        stage.write_json("stats.json", stats, is_latent=is_layout)
