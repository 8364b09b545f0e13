"""`episode-npy`: a VAE's posteriors as `mu<suffix>.npy` and `logvar<suffix>.npy`."""

import math
import re
from pathlib import Path

import numpy as np

from latentcache._util import text
from latentcache._util.hashing import Hasher, raw
from latentcache._util.types import Array
from latentcache.errors import CacheError, SourceError, UsageError, warn
from latentcache.layouts import Imported
from latentcache.layouts.array_files import write_npy
from latentcache.layouts.context import ExportContext
from latentcache.sources.io.array_source import ArraySource
from latentcache.sources.io.arrays import RawFrames
from latentcache.sources.npy import flat_npy, npy_shape, read_folder
from latentcache.store.snapshot import StoredKey

_FRAMES = re.compile(r"Made from (\S+) ([0-9a-f]{32})")
_NOTE = "Draw mu + eps * exp(logvar / 2) afresh for training, and use mu for evaluation."


def read(path: Path) -> Imported:
    suffixes = [file.stem.removeprefix("mu") for file in sorted(path.glob("mu*.npy"))]
    suffixes = [suffix for suffix in suffixes if (path / f"logvar{suffix}.npy").exists()]
    if not suffixes:
        raise SourceError(f"{path} holds no mu*.npy with its logvar*.npy. Name a folder that does.")
    names = [f"{kind}{suffix}" for suffix in suffixes for kind in ("mu", "logvar")]
    shapes = {name: npy_shape(path / f"{name}.npy") for name in names}
    first = shapes[names[0]]
    unpaired = any(shapes[f"mu{suffix}"] != shapes[f"logvar{suffix}"] for suffix in suffixes)
    if unpaired or any(len(shape) < 3 or shape[:2] != first[:2] for shape in shapes.values()):
        found = text.bullets(f"{name}.npy: {list(shape)}" for name, shape in shapes.items())
        raise SourceError(
            f"The posteriors in {path} must be [episodes, frames, z] alike, and are:{found}\n"
            "Write the odd ones again, or move them away."
        )
    episodes, length = first[:2]
    arrays, left_out = read_folder(path, episodes, length)
    arrays = {name: array for name, array in arrays.items() if not RawFrames.fits(array)}
    for name in names:
        arrays[name] = array = flat_npy(path / f"{name}.npy", by_episode=True)
        if (
            array.rows
            and array.fetch(0, 1).any()
            and not array.fetch(array.rows - 1, array.rows).any()
        ):
            warn(f"{name}.npy ends in zeros, as if the script that wrote it was killed.")
    source = ArraySource(
        format="episode-npy",
        path=path,
        arrays=arrays,
        starts=[number * length for number in range(episodes)],
        lengths=[length] * episodes,
        images=False,
        left_out=left_out,
    )
    return Imported(source, tuple(names), {})


def write(contents: ExportContext, out: Path) -> None:
    mu, logvar = (_moment(contents, name) for name in ("mu", "logvar"))
    snapshot, positions, suffix = contents.snapshot, contents.aligned(), contents.suffix
    if mu.key.replace("mu", "logvar") != logvar.key.replace("mu", "logvar"):
        raise UsageError(f"{mu.key} and {logvar.key} are of two posteriors. Name those of one.")
    if len(lengths := np.unique(snapshot.lengths[positions])) > 1:
        groups = (positions[snapshot.lengths[positions] == length] for length in lengths)
        lines = [f"{snapshot.name(own)}: {snapshot.lengths[own[0]]} frames" for own in groups]
        raise CacheError(
            f"episode-npy needs episodes of one length, and these differ:{text.bullets(lines[:8])}"
            "\nTrain from the cache itself, or export to swm-hdf5 or flat-npy."
        )
    with contents.stage(out, positions, suffix) as stage:
        for name, rows in (("logvar", logvar), ("mu", mu)):
            shape = (len(positions), int(lengths[0]), math.prod(rows.spec.shape))
            with stage.file(f"{name}{suffix}.npy", is_latent=True) as draft:
                write_npy(draft, shape, "float32", contents.blocks(rows, positions, "float32"))
        note = f"{_NOTE} {_made_from(mu, positions)}".strip()
        meta = {"ckpt": _checkpoint(mu), "z_dim": shape[2], "shape": shape, "note": note}
        stage.write_json(f"latent_meta{suffix}.json", meta, is_latent=True)
    for file in sorted(out.glob("latent_meta*.json")):
        theirs, ours = (_FRAMES.search(each) for each in (file.read_text(errors="replace"), note))
        if theirs and ours and theirs[1] == ours[1] and theirs[2] != ours[2]:
            warn(f"The posteriors of {file.name} are of other frames. Export those again.")


def _made_from(rows: StoredKey, positions: Array) -> str:
    """Tells a later export whether the posteriors beside its own are out of date."""
    if not rows.stream.encoder:
        return ""
    lines = np.searchsorted(rows.index["episode"], rows.snapshot.uids[positions])
    return f"Made from {rows.stream.input} {Hasher(raw(rows.index['input'][lines])).hexdigest()}."


def _moment(contents: ExportContext, name: str) -> StoredKey:
    """An encoder's output of that name, or an imported column."""
    found = [
        rows
        for rows in contents.latents
        if rows.stream.kind == "frames"
        and (rows.output == name if rows.stream.encoder else rows.key.startswith(name))
    ]
    same = [rows for rows in found if rows.key == name + contents.suffix]
    return contents.only(f"`{name}`", same or found, "Encode with a VAE first")


def _checkpoint(rows: StoredKey) -> str:
    manifest = rows.snapshot.manifest
    if rows.stream.encoder is None:
        return str(manifest.source["path"])
    hint = manifest.encoders[rows.stream.encoder].hint
    places = [*hint.get("path_args", {}).values(), hint.get("folder"), hint.get("file")]
    path = next((place["path"] for place in places if place), None)
    return str(hint.get("hub_name") or path or hint.get("module") or hint["object"])
