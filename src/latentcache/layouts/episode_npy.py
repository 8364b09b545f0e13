"""The layout `episode-npy`: a VAE's posteriors in `mu<suffix>.npy` and `logvar<suffix>.npy`."""

import math
import re
from pathlib import Path

import numpy as np

from latentcache._util import text
from latentcache._util.hashing import Hasher, array_bytes
from latentcache._util.types import Array
from latentcache.errors import CacheError, SourceError, UsageError, warn
from latentcache.layouts import Imported
from latentcache.layouts.array_files import write_npy
from latentcache.layouts.context import ExportContext
from latentcache.sources.io.array_source import ArraySource
from latentcache.sources.io.arrays import RawFrames
from latentcache.sources.npy import npy_shape, open_npy, open_npy_folder
from latentcache.store.snapshot import StoredKey

_MADE_FROM = re.compile(r"Made from (?P<camera>\S+) (?P<hash>[0-9a-f]{32})")
_NOTE = "Draw mu + eps * exp(logvar / 2) afresh for training, and use mu for evaluation."


def read(path: Path) -> Imported:
    """Open every pair of `mu` and `logvar` files in a folder, and the columns beside them."""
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
    arrays, left_out = open_npy_folder(path, episodes, length)
    arrays = {name: array for name, array in arrays.items() if not RawFrames.fits(array)}
    for name in names:
        arrays[name] = array = open_npy(path / f"{name}.npy", by_episode=True)
        last = array.rows - 1
        if array.rows and array.fetch(0, 1).any() and not array.fetch(last, last + 1).any():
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


def write(context: ExportContext, out: Path) -> None:
    """Write one posterior as two `[episodes, frames, z]` arrays, and `latent_meta<suffix>.json`."""
    mu, logvar = (_choose_key(context, name) for name in ("mu", "logvar"))
    snapshot, positions, suffix = context.snapshot, context.aligned(), context.suffix
    if mu.key.replace("mu", "logvar") != logvar.key.replace("mu", "logvar"):
        raise UsageError(f"{mu.key} and {logvar.key} are of two posteriors. Name those of one.")
    if len(lengths := np.unique(snapshot.lengths[positions])) > 1:
        groups = (positions[snapshot.lengths[positions] == length] for length in lengths)
        lines = [
            f"{snapshot.name_episodes(group)}: {snapshot.lengths[group[0]]} frames"
            for group in groups
        ]
        raise CacheError(
            f"episode-npy needs episodes of one length, and these differ:{text.bullets(lines[:8])}"
            "\nTrain from the cache itself, or export to swm-hdf5 or flat-npy."
        )
    with context.stage(out, positions, suffix) as stage:
        for name, stored in (("logvar", logvar), ("mu", mu)):
            shape = (len(positions), int(lengths[0]), math.prod(stored.spec.shape))
            with stage.file(f"{name}{suffix}.npy", is_latent=True) as path:
                write_npy(path, shape, "float32", context.blocks(stored, positions, "float32"))
        note = f"{_NOTE} {_made_from(mu, positions)}".strip()
        meta = {"ckpt": _checkpoint_name(mu), "z_dim": shape[2], "shape": shape, "note": note}
        stage.write_json(f"latent_meta{suffix}.json", meta, is_latent=True)
    # Exports with other suffixes may come from the same camera, but from before its frames changed.
    ours = _MADE_FROM.search(note)
    for file in sorted(out.glob("latent_meta*.json")):
        other = _MADE_FROM.search(file.read_text(errors="replace"))
        if ours and other and other["camera"] == ours["camera"] and other["hash"] != ours["hash"]:
            warn(f"The posteriors of {file.name} are of other frames. Export those again.")


def _made_from(mu: StoredKey, positions: Array) -> str:
    """Return a sentence with the camera and a digest of its frames, for `_MADE_FROM` to parse."""
    if not mu.stream.encoder:
        return ""
    lines = np.searchsorted(mu.index["episode"], mu.snapshot.uids[positions])
    return (
        f"Made from {mu.stream.input} {Hasher(array_bytes(mu.index['input'][lines])).hexdigest()}."
    )


def _choose_key(context: ExportContext, name: str) -> StoredKey:
    """Return the encoder's output called `name`, or the imported column that starts with it."""
    found = [
        stored
        for stored in context.latents
        if stored.stream.kind == "frames"
        and (stored.output == name if stored.stream.encoder else stored.key.startswith(name))
    ]
    same_suffix = [stored for stored in found if stored.key == name + context.suffix]
    return context.only(f"`{name}`", same_suffix or found, "Encode with a VAE first")


def _checkpoint_name(stored: StoredKey) -> str:
    """Return where the encoder was loaded from, or for imported latents, where they were."""
    manifest = stored.snapshot.manifest
    if stored.stream.encoder is None:
        return str(manifest.source["path"])
    hint = manifest.encoders[stored.stream.encoder].hint
    locations = [*hint.get("path_args", {}).values(), hint.get("folder"), hint.get("file")]
    path = next((location["path"] for location in locations if location), None)
    return str(hint.get("hub_name") or path or hint.get("module") or hint["object"])
