"""The layout `lingbot-va`: a LeRobot v2.1 dataset with Wan's latents for each segment and camera.

This module writes the latent files, and `dataset` writes the LeRobot dataset that they belong to.
"""

from pathlib import Path
from typing import Any

import numpy as np

from latentcache._util import text
from latentcache._util.arrays import to_tensor
from latentcache._util.types import Array, Json
from latentcache.errors import CacheError, SourceError, UsageError, warn
from latentcache.layouts.array_files import save_torch
from latentcache.layouts.context import ExportContext
from latentcache.layouts.lingbot_va import dataset
from latentcache.layouts.lingbot_va.latent_files import EMPTY_TEXT, LATENTS, latent_file
from latentcache.layouts.staging import Stage
from latentcache.sources.lerobot.dataset import LeRobotSource
from latentcache.sources.orientation import stored_source
from latentcache.store.snapshot import StoredKey
from latentcache.store.tables import ClipInfo, text_uid
from latentcache.store.tensorfile import numpy_dtype

_MIN_FRAMES = 5
"""LingBot-VA cannot train on a segment with fewer frames, after the stride is applied."""
_TRANSFORMER_PATCH = 2
"""Its transformer divides a latent into square patches of this size."""
_DEFAULT_TOKENS = 512


def write(context: ExportContext, out: Path) -> None:
    """Write the latents into the source dataset if `out` is that, and otherwise into a copy."""
    context.refuse_suffix()
    source, snapshot = stored_source(context.source), context.snapshot
    videos, texts = _choose_streams(context)
    if not isinstance(source, LeRobotSource):
        raise SourceError(
            "lingbot-va is made from a cache's LeRobot dataset, and "
            f"{snapshot.manifest.source['path']} is gone or is none. Say where it is with --source."
        )
    positions = context.current()
    for stored in (*videos, texts):
        stored.require(positions)
    clips = _usable_clips(context, videos[0], positions)
    in_place = out.exists() and out.samefile(source.path)
    with context.stage(out, positions) as stage:
        if in_place:
            # If the dataset is itself an exported copy, its own files must not be removed.
            stage.disown(lambda name: name != EMPTY_TEXT and not name.startswith(f"{LATENTS}/"))
            dataset.complete_in_place(context, source, stage, clips, videos[0])
            numbers = snapshot.numbers[positions].tolist()
        else:
            dataset.write_copy(context, source, stage, clips, [v.stream.input for v in videos])
            numbers = list(range(len(positions)))
        chunk_size = source.meta.chunk_size if in_place else dataset.CHUNK_SIZE
        tracked = context.track("Exporting latents", positions)
        for number, position in zip(numbers, tracked, strict=True):
            latents = {video: video.read_verified(snapshot.uids[position]) for video in videos}
            for clip in clips[position]:
                embedding = to_tensor(_read_embedding(texts, clip.text))
                for video, rows in latents.items():
                    name = latent_file(number, chunk_size, video.stream.input, clip.start, clip.end)
                    _save(stage, name, _file_content(video, rows[clip.rows], clip, embedding))
        _save(stage, EMPTY_TEXT, to_tensor(_read_embedding(texts, "")))
        _remove_foreign_latents(stage)


def _remove_foreign_latents(stage: Stage) -> None:
    """Remove the latent files that another script left, or without `--replace`, raise an error.

    The trainer would otherwise combine that script's cameras or episodes with the exported ones.
    """
    files = stage.folder.glob(f"{LATENTS}/chunk-*/*/episode_*.pth")
    names = (file.relative_to(stage.folder).as_posix() for file in files)
    others = sorted(n for n in names if n not in stage and stage.ownership.is_foreign(n))
    if others and not stage.ownership.replace:
        raise UsageError(
            f"{stage.folder} has {text.count(len(others), 'latent file')} that latentcache did not "
            f"write and would not replace, such as {others[0]}, and the trainer would mix the "
            "two. Export into another folder, or pass --replace to remove those."
        )
    stage.remove(others)


def _choose_streams(context: ExportContext) -> tuple[list[StoredKey], StoredKey]:
    """Return the key of each camera's Wan latents, and the key of the text embeddings."""
    snapshot = context.snapshot
    # Wan is causal, and its rows have the shape [channels, height, width].
    causal = [stored for stored in context.latents if stored.stream.reads.get("step")]
    videos = [stored for stored in causal if len(stored.spec.shape) == 3]
    one_each = {video.stream.encoder: video for video in reversed(videos)}.values()
    wan = context.only("Wan's latents", one_each, "Encode with a Wan folder first").stream.encoder
    # Prefer the texts that the user named, and then those of the same encoder.
    found = [s for s in context.latents if s.stream.kind == "texts" and len(s.spec.shape) == 1]
    named = [stored for stored in found if stored.key in context.named]
    same_encoder = [snapshot.stored_key(key) for key in snapshot.keys if key == f"{wan}/task"]
    remedy = "Encode with a folder that has `text_encoder`"
    texts = context.only("the texts", named or same_encoder or found, remedy)
    for video in videos:
        if len(video.stream.cameras) > 1:
            raise UsageError(
                f"{video.key} was encoded with --tile, and LingBot-VA reads the latents of each "
                "camera. Encode without --tile, and name those keys."
            )
        _, height, width = video.spec.shape
        if height % _TRANSFORMER_PATCH or width % _TRANSFORMER_PATCH:
            recipe = snapshot.manifest.encoders[str(wan)].recipe
            size: Any = video.stream.reads.get("size") or recipe["size"] or video.stream.frame_size
            raise CacheError(
                f"LingBot-VA takes sides that are multiples of "
                f"{size[0] // height * _TRANSFORMER_PATCH}, and {video.key} was encoded at "
                f"{size[0]}x{size[1]}, a grid of {height}x{width}, in "
                f"{snapshot.name_episodes(context.everything)}. Encode again with such a --size."
            )
    return videos, texts


def _usable_clips(context: ExportContext, video: StoredKey, positions: Array) -> dataset.Clips:
    """Return the clips that LingBot-VA can train on. Without `skip_bad`, any other is an error.

    One camera is enough to look at, because an encoder cuts the same clips from all cameras.
    """
    usable: dict[int, list[ClipInfo]] = {}
    bad = []
    for position in positions.tolist():
        usable[position] = []
        seen = set()
        for clip in video.clips(position):
            where = f"episode {context.snapshot.numbers[position]}, {clip.start} to {clip.end}"
            if (clip.start, clip.end) in seen:
                bad.append(f"{where}: another segment has the same frames, and so its file name")
            elif len(clip.frames) < _MIN_FRAMES:
                stride = clip.frames.step
                bad.append(f"{where}: it has under {_MIN_FRAMES} frames at stride {stride}")
            else:
                usable[position].append(clip)
            seen.add((clip.start, clip.end))
    if bad and not (context.skip_bad and any(usable.values())):
        raise CacheError(
            f"LingBot-VA cannot train on {text.count(len(bad), 'segment')}:"
            f"{text.bullets(bad)}\nCorrect them or the stride and encode again"
            f"{', or pass --skip-bad to leave them out' if any(usable.values()) else ''}."
        )
    if bad:
        warn(f"Skipping {text.count(len(bad), 'segment')}:{text.bullets(bad)}")
    return usable


def _file_content(video: StoredKey, latents: Array, clip: ClipInfo, embedding: object) -> Json:
    """Return the dict that one latent file holds. docs/layouts.md describes its entries."""
    frames, channels, height, width = latents.shape
    tokens = latents.transpose(0, 2, 3, 1).reshape(-1, channels)
    fps = video.snapshot.manifest.source["fps"]
    assert video.stream.frame_size
    return {
        "latent": to_tensor(tokens.astype(numpy_dtype("bfloat16"))),
        "latent_num_frames": frames,
        "latent_height": height,
        "latent_width": width,
        "video_num_frames": len(clip.frames),
        "video_height": video.stream.frame_size[0],
        "video_width": video.stream.frame_size[1],
        "text_emb": embedding,
        "text": clip.text,
        "frame_ids": list(clip.frames),
        "start_frame": clip.start,
        "end_frame": clip.end,
        "fps": dataset.int_if_whole(fps / clip.frames.step),
        "ori_fps": dataset.int_if_whole(fps),
    }


def _read_embedding(texts: StoredKey, words: str) -> Array:
    """Return a text's embedding as bfloat16 `[max_tokens, width]`.

    It is padded with zeros, unless the cache holds the model's own padding.
    """
    recipe = texts.snapshot.manifest.encoders[str(texts.stream.encoder)].recipe
    rows = texts.read_verified(text_uid(words)).astype(numpy_dtype("bfloat16"))
    if len(rows) > (length := recipe.get("max_tokens", _DEFAULT_TOKENS)):
        raise UsageError(f"{text.quote(words)} has over {length} tokens. Make the encoder cut it.")
    return np.concatenate([rows, np.zeros((length - len(rows), rows.shape[1]), rows.dtype)])


def _save(stage: Stage, name: str, value: object) -> None:
    with stage.file(name, is_latent=True) as path:
        save_torch(path, value)
