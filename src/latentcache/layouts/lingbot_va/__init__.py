"""`lingbot-va`: a LeRobot v2.1 dataset with Wan's latents of each segment and camera beside it."""

from pathlib import Path
from typing import Any

import numpy as np

from latentcache._util import text
from latentcache._util.arrays import to_tensor
from latentcache._util.types import Array
from latentcache.errors import CacheError, SourceError, UsageError, warn
from latentcache.layouts.array_files import save_torch
from latentcache.layouts.context import ExportContext
from latentcache.layouts.lingbot_va import dataset
from latentcache.layouts.lingbot_va.latent_files import (
    EMPTY_TEXT,
    LATENT_FILES,
    LATENTS,
    latent_file,
)
from latentcache.layouts.staging import Stage
from latentcache.sources.lerobot.dataset import LeRobotSource
from latentcache.store.clips import ClipInfo
from latentcache.store.snapshot import StoredKey
from latentcache.store.tensorfile import numpy_dtype
from latentcache.store.texts import text_uid

_FEWEST_FRAMES = 5
_TRANSFORMER_PATCH = 2
_USUAL_TOKENS = 512


def write(contents: ExportContext, out: Path) -> None:
    contents.refuse_suffix()
    source, snapshot = contents.source, contents.snapshot
    videos, texts = _choose_streams(contents)
    if not isinstance(source, LeRobotSource):
        raise SourceError(
            "lingbot-va is made from a cache's LeRobot dataset, and "
            f"{snapshot.manifest.source['path']} is gone or is none. Say where it is with --source."
        )
    positions = contents.current()
    for rows in (*videos, texts):
        rows.require(positions)
    clips = _usable_clips(contents, videos[0], positions)
    in_place = out.exists() and out.samefile(source.path)
    with contents.stage(out, positions) as stage:
        if in_place:
            stage.disown(lambda name: name != EMPTY_TEXT and not name.startswith(f"{LATENTS}/"))
            dataset.complete_in_place(contents, source, stage, clips, videos[0])
            numbers = snapshot.numbers[positions].tolist()
        else:
            dataset.write_copy(contents, source, stage, clips, [r.stream.input for r in videos])
            numbers = list(range(len(positions)))
        chunk_size = source.meta.chunk_size if in_place else dataset.CHUNK_SIZE
        for number, position in zip(
            numbers, contents.track("Exporting latents", positions), strict=True
        ):
            latents = {rows: rows.verified(snapshot.uids[position]) for rows in videos}
            for clip in clips[position]:
                embedding = to_tensor(_embedding(texts, clip.text))
                for rows in videos:
                    name = latent_file(number, chunk_size, rows.stream.input, clip.start, clip.end)
                    _save(stage, name, _fields(rows, latents[rows][clip.rows], clip, embedding))
        _save(stage, EMPTY_TEXT, to_tensor(_embedding(texts, "")))
        _allow_no_mixture(stage)


def _allow_no_mixture(stage: Stage) -> None:
    """The trainer would join another script's latents of a camera or episode with these."""
    names = (file.relative_to(stage.folder).as_posix() for file in stage.folder.glob(LATENT_FILES))
    others = sorted(n for n in names if n not in stage and stage.ownership.is_foreign(n))
    if others and not stage.ownership.replace:
        raise UsageError(
            f"{stage.folder} has {text.count(len(others), 'latent file')} that latentcache did not "
            f"write and would not replace, such as {others[0]}, and the trainer would mix the "
            "two. Export into another folder, or pass --replace to remove those."
        )
    stage.remove(others)


def _choose_streams(contents: ExportContext) -> tuple[list[StoredKey], StoredKey]:
    snapshot = contents.snapshot
    videos = [
        rows
        for rows in contents.latents
        if rows.stream.reads.get("step") and len(rows.spec.shape) == 3
    ]
    first = {rows.stream.encoder: rows for rows in videos[::-1]}.values()
    name = contents.only("Wan's latents", first, "Encode with a Wan folder first").stream.encoder
    found = [r for r in contents.latents if r.stream.kind == "texts" and len(r.spec.shape) == 1]
    named = [rows for rows in found if rows.key in contents.named]
    own = [snapshot.rows(key) for key in snapshot.keys if key == f"{name}/task"]
    texts = contents.only(
        "the texts", named or own or found, "Encode with a folder that has `text_encoder`"
    )
    for rows in videos:
        if any(side % _TRANSFORMER_PATCH for side in rows.spec.shape[1:]):
            _, height, width = rows.spec.shape
            recipe = snapshot.manifest.encoders[str(name)].recipe
            size: Any = rows.stream.reads.get("size") or recipe["size"] or rows.stream.frame_size
            raise CacheError(
                f"LingBot-VA takes sides that are multiples of "
                f"{size[0] // height * _TRANSFORMER_PATCH}, and {rows.key} was encoded at "
                f"{size[0]}x{size[1]}, a grid of {height}x{width}, in "
                f"{snapshot.name(contents.everything)}. Encode again with such a --size."
            )
    return videos, texts


def _usable_clips(
    contents: ExportContext, rows: StoredKey, positions: Array
) -> dict[int, list[ClipInfo]]:
    """By position. All cameras of an encoder are cut alike."""
    usable: dict[int, list[ClipInfo]] = {}
    faults = []
    for position in positions.tolist():
        usable[position], seen = [], set()
        for clip in rows.clips(position):
            where = f"episode {contents.snapshot.numbers[position]}, {clip.start} to {clip.end}"
            if (clip.start, clip.end) in seen:
                faults.append(f"{where}: another segment has the same frames, and so its file name")
            elif len(clip.frames) < _FEWEST_FRAMES:
                stride = clip.frames.step
                faults.append(f"{where}: it has under {_FEWEST_FRAMES} frames at stride {stride}")
            else:
                usable[position].append(clip)
            seen.add((clip.start, clip.end))
    if faults and not (contents.skip_bad and any(usable.values())):
        raise CacheError(
            f"LingBot-VA cannot train on {text.count(len(faults), 'segment')}:"
            f"{text.bullets(faults)}\nCorrect them or the stride and encode again"
            f"{', or pass --skip-bad to leave them out' if any(usable.values()) else ''}."
        )
    if faults:
        warn(f"Skipping {text.count(len(faults), 'segment')}:{text.bullets(faults)}")
    return usable


def _fields(
    rows: StoredKey, latents: Array, clip: ClipInfo, embedding: object
) -> dict[str, object]:
    frames, channels, height, width = latents.shape
    tokens = latents.transpose(0, 2, 3, 1).reshape(-1, channels)
    fps = rows.snapshot.manifest.source["fps"]
    assert rows.stream.frame_size
    return {
        "latent": to_tensor(tokens.astype(numpy_dtype("bfloat16"))),
        "latent_num_frames": frames,
        "latent_height": height,
        "latent_width": width,
        "video_num_frames": len(clip.frames),
        "video_height": rows.stream.frame_size[0],
        "video_width": rows.stream.frame_size[1],
        "text_emb": embedding,
        "text": clip.text,
        "frame_ids": list(clip.frames),
        "start_frame": clip.start,
        "end_frame": clip.end,
        "fps": dataset.plain_number(fps / clip.frames.step),
        "ori_fps": dataset.plain_number(fps),
    }


def _embedding(texts: StoredKey, words: str) -> Array:
    """Padded with zeros, unless the cache holds the model's own padding."""
    recipe = texts.snapshot.manifest.encoders[str(texts.stream.encoder)].recipe
    rows = texts.verified(text_uid(words)).astype(numpy_dtype("bfloat16"))
    if len(rows) > (length := recipe.get("max_tokens", _USUAL_TOKENS)):
        raise UsageError(f"{text.quote(words)} has over {length} tokens. Make the encoder cut it.")
    return np.concatenate([rows, np.zeros((length - len(rows), rows.shape[1]), rows.dtype)])


def _save(stage: Stage, name: str, value: object) -> None:
    with stage.file(name, is_latent=True) as draft:
        save_torch(draft, value)
