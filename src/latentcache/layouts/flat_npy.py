"""`flat-npy`: the rows of all episodes in `latents.npy` and `actions.npy`."""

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
from latentcache.sources.npy import flat_npy

_COLUMNS = {"latents": "latents.npy", "action": "actions.npy"}
_BOUNDS = ("ep_offset.npy", "ep_len.npy")


def read(path: Path) -> Imported:
    if missing := [name for name in (*_COLUMNS.values(), *_BOUNDS) if not (path / name).is_file()]:
        raise SourceError(
            f"{path} lacks {text.listing(missing)}. Name the folder that holds the flat-npy files."
        )
    arrays = {key: flat_npy(path / name, by_episode=False) for key, name in _COLUMNS.items()}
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
    return Imported(source, ("latents",), _stats(path / "stats.json", arrays["action"]))


def _stats(file: Path, actions: LazyArray) -> dict[str, dict[str, list[float]]]:
    if not file.exists():
        return {}
    try:
        given = json.loads(file.read_bytes())
        stats = {
            name: np.array(given[f"action_{name}"], float).reshape(actions.shape)
            for name in ("mean", "std")
        }
    except (ValueError, KeyError, TypeError) as error:
        raise SourceError(
            f"{file} must give `action_mean` and `action_std`, each of shape "
            f"{list(actions.shape)} ({error!r}). Correct it, or delete it to have them computed."
        ) from error
    if not all(np.isfinite(values).all() for values in stats.values()):
        warn(f"{file} holds NaN or infinity. Statistics will be computed from the actions.")
        return {}
    return {"action": {name: values.tolist() for name, values in stats.items()}}


def write(contents: ExportContext, out: Path) -> None:
    contents.refuse_suffix()
    per_frame = (rows for rows in contents.latents if rows.stream.kind in ("frames", "samples"))
    latents = contents.only("the latents of frames", per_frame)
    wanted = {"action", "actions", *contents.named}
    columns = (rows for rows in contents.columns if rows.key in wanted)
    actions = contents.only("the actions", columns, "Name their column with --stream")
    is_layout = (out / _COLUMNS["latents"]).exists()
    positions, lengths = contents.everything, contents.snapshot.lengths
    with contents.stage(out, positions) as stage:
        for name, bounds in zip(_BOUNDS, (np.cumsum(lengths) - lengths, lengths), strict=True):
            with stage.file(name, is_latent=is_layout) as draft:
                write_npy(draft, bounds.shape, "int64", [bounds])
        for name, rows, dtype in (
            ("action", actions, contents.padded_dtype(actions)),
            ("latents", latents, "float16"),
        ):
            shape = (int(lengths.sum()), math.prod(rows.spec.shape))
            with stage.file(_COLUMNS[name], is_latent=is_layout) as draft:
                write_npy(draft, shape, dtype, contents.blocks(rows, positions, dtype, pad=True))
        mean, std = (values.ravel().tolist() for values in contents.stats(actions.key))
        stats = {"latent_dim": shape[1], "action_mean": mean, "action_std": std}
        stage.write_json("stats.json", stats, is_latent=is_layout)
