"""Fills the cache for a training run, with the same builds that `latentcache encode` runs."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from latentcache._util import text
from latentcache._util.paths import url_scheme
from latentcache._util.types import Json
from latentcache.encoders.base import Uint8Model
from latentcache.errors import CacheError, LatentCacheError, MismatchError, explain_disk_errors
from latentcache.integrations.lerobot.decoding import StockDecoder
from latentcache.integrations.lerobot.options import Options
from latentcache.integrations.lerobot.step import Step
from latentcache.layouts import Imported
from latentcache.pipeline.api import locate, make_build
from latentcache.pipeline.options import EncodeOptions
from latentcache.pipeline.request import TILE, Request
from latentcache.pipeline.result import BuildResult, free_bytes
from latentcache.remote.mirror import working_copy
from latentcache.store.directory import CacheDir
from latentcache.store.snapshot import Snapshot, StoredKey

_REMEDIES = {
    r"--pool, --size or --episodes": "--dataset.episodes",
    r"pass --skip-bad to go on with the other [\d,]+": "list them in --dataset.exclude_episodes",
}
"""The flags of `encode` that its errors mention, and the flags that do the same in this command."""
_OTHER_WEIGHTS = (
    "\nA policy that starts without pretrained weights has other weights for each --seed."
)


@dataclass(frozen=True, kw_only=True)
class Contents:
    """What is to be cached under one encoder's name."""

    name: str
    model: Uint8Model
    cameras: list[str]
    bytes_per_frame: int
    """The size of one frame's rows, summed over the cameras."""
    options: Json
    """Further options of `encode`."""

    @property
    def clip_frames(self) -> int:
        """The number of frames of a sample's clip, or 0 if each frame is encoded on its own."""
        return int(self.options.get("clip_frames", 0))

    @property
    def is_tiled(self) -> bool:
        return bool(self.clip_frames) and len(self.cameras) > 1


@dataclass(frozen=True, kw_only=True)
class Filled:
    keys: dict[str, list[StoredKey]]
    """Each camera's cached tensors, in the order in which the model returns them. Those of a tile
    are listed under its first camera."""
    frames: int
    """The number of frames, or of the frames' clips, that this process has encoded."""
    unit: str
    """What `frames` counts: "image" or "clip"."""
    seconds: float


def fill(
    contents: Sequence[Contents],
    decoder: StockDecoder,
    step: Step,
    options: Options,
    say: Callable[[str], None],
) -> Filled:
    """Bring the cache up to date. All processes of a run call this, and share the work."""
    path, encoders = options.cache, [each.name for each in contents]
    if url_scheme(path):
        say(f"Fetching the rows of {text.listing(encoders)} from {path}.")
        path = working_copy(path, encoders)
    folder, accelerator = CacheDir(path), step.accelerator
    frames = sum(decoder.lengths.values())
    with explain_disk_errors(folder.path):
        _require_disk_space(folder, frames, sum(each.bytes_per_frame for each in contents), say)

    def build(each: Contents, shard: tuple[int, int] | None) -> BuildResult:
        with step.trial():
            return _build(each, shard, folder, decoder, options)

    started, shared = time.perf_counter(), []
    if accelerator.num_processes > 1:
        shard = accelerator.process_index, accelerator.num_processes
        with _together("shards", accelerator.num_processes):
            shared = [build(each, shard) for each in contents]
    # After a shared fill, this has nothing to encode unless the machines have separate disks.
    with _together("published", accelerator.num_processes):
        results = [build(each, None) for each in contents]
    keys = {}
    for each, result in zip(contents, results, strict=True):
        assert result.version
        snapshot = Snapshot(folder, folder.manifest(result.version))
        for camera in each.cameras[:1] if each.is_tiled else each.cameras:
            stream = f"{each.name}/{TILE if each.is_tiled else camera.replace('/', '.')}"
            names = snapshot.manifest.streams[stream].keys(stream)
            # Outputs are named by their numbers, so a shorter name comes first.
            keys[camera] = [
                snapshot.stored_key(k) for k in sorted(names, key=lambda k: (len(k), k))
            ]
    clip_frames = contents[0].clip_frames
    return Filled(
        keys=keys,
        frames=sum(result.frames for result in (*shared, *results)) // (clip_frames or 1),
        unit="clip" if clip_frames else "image",
        seconds=time.perf_counter() - started,
    )


def _require_disk_space(
    folder: CacheDir, frames: int, bytes_per_frame: int, say: Callable[[str], None]
) -> None:
    """Refuse at once what cannot fit. Each build checks exactly, but only for its own cameras."""
    folder.exists()  # This raises if the folder holds something other than a cache.
    needed, free = frames * bytes_per_frame, free_bytes(folder.path)
    say(
        f"The rows of {text.count(frames, 'frame')} take {text.size(needed)} in {folder.path}, "
        f"where {text.size(free)} is free."
    )
    if needed > free:
        files = (file for part in (folder.shards, folder.parts) for file in part.rglob("*"))
        if needed > free + sum(file.stat().st_size for file in files):
            raise CacheError(
                f"{folder.path} needs {text.size(needed)} of disk space, and {text.size(free)} is "
                "free. Give --cache a folder on a larger disk, or store less with "
                "--dataset.episodes."
            )


def _build(
    contents: Contents,
    shard: tuple[int, int] | None,
    folder: CacheDir,
    decoder: StockDecoder,
    options: Options,
) -> BuildResult:
    cameras = [camera.replace("/", ".") for camera in contents.cameras]
    given = EncodeOptions(
        name=contents.name,
        cameras=None if contents.is_tiled else cameras,
        tile=cameras if contents.is_tiled else None,
        episodes=list(decoder.lengths),
        shard=shard,
        replace=options.replace,
        prune=options.prune,
        progress=shard is None or shard[0] == 0,
        **contents.options,
    )
    request = Request.parse(contents.model, given)
    # If it decodes any of the cameras, the decoder is part of the recipe.
    args = {"decoder": decoder.backend} if any(map(decoder.decodes, contents.cameras)) else {}
    spec = replace(request.spec, args=args, command="lerobot-train")
    request = replace(request, spec=spec, padded=bool(contents.clip_frames))
    found = locate(decoder.root, folder, request)

    def open_dataset() -> Imported:
        opened = found.open()
        return opened._replace(source=decoder.wrap(opened.source))

    build = make_build(decoder.root, folder, request, found._replace(open=open_dataset))
    build.outer_command = options.command(), f"in {Path.cwd()}"
    try:
        return build.run()
    except LatentCacheError as error:
        message = str(error)
        for pattern, remedy in _REMEDIES.items():
            message = re.sub(pattern, remedy, message)
        if isinstance(error, MismatchError) and "weights: " in message:
            message += _OTHER_WEIGHTS
        raise type(error)(message) from error


@contextmanager
def _together(name: str, processes: int) -> Iterator[None]:
    """End the block once all processes have finished it, or raise if one of them fails.

    This polls a counter, because a collective would time out during a long fill.
    """
    if processes == 1:
        yield
        return
    store: Any = torch.distributed.distributed_c10d._get_default_store()
    done, failed = f"latentcache/{name}", "latentcache/failed"
    try:
        yield
    except BaseException:
        store.add(failed, 1)
        raise
    store.add(done, 1)
    while store.add(done, 0) < processes:
        if store.add(failed, 0):
            raise CacheError(
                "Another process failed to fill the cache. Correct the error that it printed, and "
                "run the command again. Finished work is kept."
            )
        time.sleep(0.1)
