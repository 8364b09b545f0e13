"""Provides the LeRobot v2.1 dataset that LingBot-VA reads together with the latent files.

`write_copy` writes a new dataset from the cached episodes. `complete_in_place` instead adds to the
source dataset the metadata that LingBot-VA needs.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from latentcache._util import text
from latentcache._util.export_records import FILLED_SEGMENTS
from latentcache._util.types import Array, Json
from latentcache.errors import SourceError, UsageError, warn
from latentcache.layouts.context import ExportContext
from latentcache.layouts.lingbot_va.videos import describe_video, sample_frames, write_video
from latentcache.layouts.staging import Stage, source_files
from latentcache.sources import Episode
from latentcache.sources.base import explain_read_errors
from latentcache.sources.io.json_files import read_lines
from latentcache.sources.lerobot.dataset import LeRobotSource
from latentcache.store.snapshot import StoredKey
from latentcache.store.tables import ClipInfo, task_at

Clips = Mapping[int, Sequence[ClipInfo]]
"""The clips of each exported episode, by the episode's position in the cache."""

CHUNK_SIZE = 1000
_DATA_PATH = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
_VIDEO_PATH = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
_INFO, _EPISODES, _STATS = "meta/info.json", "meta/episodes.jsonl", "meta/episodes_stats.jsonl"


def write_copy(
    context: ExportContext, source: LeRobotSource, stage: Stage, clips: Clips, encoded: list[str]
) -> None:
    """Write the cached episodes as a new dataset, in which they are numbered from 0.

    Each episode gets its own video for each camera. `encoded` names the cameras that have latents.
    Any other camera is copied only if it is readable in all episodes.
    """
    snapshot, meta, positions = context.snapshot, source.meta, np.array(list(clips))
    by_number = {episode.number: episode for episode in source.episodes}
    episodes = [by_number[number] for number in snapshot.numbers[positions].tolist()]
    columns = _complete_columns(context, positions)
    cameras = [c for c in source.cameras if c in encoded or _can_copy(source, episodes, c)]
    # Refuse before the slow copying if the folder already holds someone else's dataset.
    stage.ownership.require_replaceable(_INFO, is_latent=False)
    # Other columns may hold indices into the table of tasks, so it keeps its order.
    tasks = [meta.tasks.get(index, "") for index in range(max(meta.tasks, default=-1) + 1)]
    task_indices = {task: index for index, task in reversed(list(enumerate(tasks)))}
    features: Json = {}
    records, stats = [], []
    total_frames = 0
    for number, position in enumerate(context.track("Copying the dataset", positions)):
        episode = episodes[number]
        path_fields = {"episode_chunk": number // CHUNK_SIZE, "episode_index": number}
        for camera in cameras:
            with stage.file(_VIDEO_PATH.format(video_key=camera, **path_fields)) as path:
                _copy_video(source, episode, camera, path)
                features[camera] = features.get(camera) or describe_video(path, meta.fps)
        episode_tasks = snapshot.tasks(position)
        texts = [task_at(episode_tasks, frame) or "" for frame in range(episode.length)]
        for task in texts:
            if task not in task_indices:
                task_indices[task] = len(tasks)
                tasks.append(task)
        frames = np.arange(episode.length)
        values = {stored.key: stored.read_verified(snapshot.uids[position]) for stored in columns}
        values |= {
            "timestamp": (frames / meta.fps).astype(np.float32),
            "frame_index": frames,
            "episode_index": np.full_like(frames, number),
            "index": total_frames + frames,
            "task_index": np.array([task_indices[task] for task in texts]),
        }
        with stage.file(_DATA_PATH.format(**path_fields)) as path:
            pq.write_table(pa.table({name: _to_arrow(v) for name, v in values.items()}), path)
        records.append(_episode_record(number, texts, clips[position]))
        stats.append(_episode_stats(source, episode, number, values, cameras))
        total_frames += episode.length
    # All episodes have the same columns, so the last episode's serve to describe them.
    for name, array in values.items():
        shape, names = array.shape[1:] or [1], meta.features.get(name, {}).get("names")
        features[name] = {"dtype": array.dtype.name, "shape": shape, "names": names}
    if dropped := meta.features.keys() - features.keys() - {*source.cameras}:
        warn(f"The copy leaves out {text.listing(dropped)}, which the cache does not hold.")
    task_lines = ({"task_index": index, "task": task} for index, task in enumerate(tasks))
    stage.write_json("meta/tasks.jsonl", *task_lines)
    stage.write_json(_EPISODES, *records)
    stage.write_json(_STATS, *stats)
    info = {
        "codebase_version": "v2.1",
        "robot_type": meta.info.get("robot_type"),
        "total_episodes": len(records),
        "total_frames": total_frames,
        "total_tasks": len(tasks),
        "total_videos": len(records) * len(cameras),
        "total_chunks": math.ceil(len(records) / CHUNK_SIZE),
        "chunks_size": CHUNK_SIZE,
        "fps": int_if_whole(meta.fps),
        "splits": {"train": f"0:{len(records)}"},
        "data_path": _DATA_PATH,
        "video_path": _VIDEO_PATH,
        "features": features,
    }
    stage.write_json(_INFO, info)


def complete_in_place(
    context: ExportContext, source: LeRobotSource, stage: Stage, clips: Clips, video: StoredKey
) -> None:
    """Add the segments and the episode statistics to the source dataset, where it lacks them.

    Both are derived from what the dataset already holds, so no cache of it becomes stale. `video`
    is one of the exported keys, and shows how the clips were cut.
    """
    snapshot, positions = context.snapshot, np.array(list(clips))
    columns = _complete_columns(context, positions)
    numbers = [episode.number for episode in source.episodes]
    cached = snapshot.numbers[positions].tolist()
    uncached = set(numbers) - set(cached)
    has_stats = (source.path / _STATS).exists()
    for applies, cause in (
        (source.meta.version != "v2.1", f"is {source.meta.version}, and LingBot-VA reads v2.1"),
        (numbers != list(range(len(numbers))), "has gaps in its episodes' numbers"),
        (not all(file.exists() for file in source_files(source)), "lacks some of its files"),
        (uncached and not has_stats, f"has no {_STATS}, and the cache only some episodes"),
        ("window" in video.stream.reads, "would lose its segments to those of --clip-frames"),
    ):
        if applies:
            raise UsageError(f"{source.path} {cause}. Export into a new folder, which gets a copy.")
    if uncached:
        warn(f"The cache lacks {text.episode_list(uncached)}, which LingBot-VA will pass over.")
    first_tasks = [task_at(snapshot.tasks(position), 0) for position in clips]
    _fill_in_segments(source, stage, dict(zip(cached, first_tasks, strict=True)))
    if not has_stats:
        stats = []
        for episode, uid in zip(source.episodes, snapshot.uids[positions], strict=True):
            values = {stored.key: stored.read_verified(uid) for stored in columns}
            cameras = [camera for camera in source.cameras if _is_readable(source, episode, camera)]
            stats.append(_episode_stats(source, episode, episode.number, values, cameras))
        stage.write_json(_STATS, *stats, edit=True)


def int_if_whole(value: float) -> float:
    return int(value) if float(value).is_integer() else value


def _fill_in_segments(source: LeRobotSource, stage: Stage, tasks: Mapping[int, str | None]) -> None:
    """Give every episode an `action_config` in which each segment has a text.

    An episode without segments gets one that covers it, and a segment without a text gets the
    episode's task, from `tasks` if it is there. The additions are recorded in `FILLED_SEGMENTS`, so
    that they are not mistaken for the user's own, and follow later edits to the dataset.
    """
    before = [record for _, record in read_lines(source.path / _EPISODES)]
    after, filled = [], {}
    for record in before:
        number = int(record["episode_index"])
        task = tasks.get(number) or next(iter(source.meta.records[number].tasks), "")
        original = source.meta.original_segments(record)
        spans = original or [{"start_frame": 0, "end_frame": record["length"]}]
        config = [s | {"action_text": task} if s.get("action_text") is None else s for s in spans]
        after.append(record | {"action_config": config})
        if config != original:
            filled[number] = {"was": original, "wrote": config}
    if filled:
        stage.write_json(FILLED_SEGMENTS, filled, edit=True)
    if after != before:
        stage.write_json(_EPISODES, *after, edit=True)


def _episode_record(number: int, texts: list[str], clips: Sequence[ClipInfo]) -> Json:
    """Return an episode's line for `episodes.jsonl`, given the task text of each frame."""
    record = {"episode_index": number, "tasks": list(dict.fromkeys(texts)), "length": len(texts)}
    config = [{"start_frame": c.start, "end_frame": c.end, "action_text": c.text} for c in clips]
    return record | {"action_config": config}


def _complete_columns(context: ExportContext, positions: Array) -> list[StoredKey]:
    """Return the columns that all these episodes have. `action` must be one of them."""
    columns = [stored for stored in context.columns if stored.present[positions].all()]
    if not any(stored.key == "action" for stored in columns):
        raise SourceError(
            "LingBot-VA needs a column `action` in every episode, and those are: "
            f"{text.listing(stored.key for stored in columns)}. Add it, and encode again."
        )
    return columns


def _is_readable(source: LeRobotSource, episode: Episode, camera: str) -> bool:
    try:
        with explain_read_errors():
            source.probe(episode, camera)
    except SourceError:
        return False
    return True


def _can_copy(source: LeRobotSource, episodes: Sequence[Episode], camera: str) -> bool:
    """Return whether a camera is readable in all episodes, and warn if it is not."""
    if bad := next((e for e in episodes if not _is_readable(source, e, camera)), None):
        warn(f"The copy leaves out {camera}, which has no latents and is bad in {bad.name}.")
    return bad is None


def _copy_video(source: LeRobotSource, episode: Episode, camera: str, target: Path) -> None:
    try:
        with explain_read_errors():
            source.probe(episode, camera)
        write_video(source, episode, camera, target)
    except SourceError as error:
        raise SourceError(
            f"Cannot copy {camera} of episode {episode.number}: {error}. LingBot-VA needs every "
            "video, so fetch it again."
        ) from error


def _to_arrow(values: Array) -> Any:
    """Convert an array of rows to an Arrow column, with a nested list for each further axis."""
    array = pa.array(values.ravel())
    for width in values.shape[:0:-1]:
        array = pa.FixedSizeListArray.from_arrays(array, width)
    return array


def _episode_stats(
    source: LeRobotSource, episode: Episode, number: int, values: Json, cameras: Sequence[str]
) -> Json:
    """Return an episode's line for `episodes_stats.jsonl`, given its columns' `values`."""
    stats = {name: _summarize(v.reshape(len(v), *v.shape[1:] or [1])) for name, v in values.items()}
    for camera in cameras:
        frames = sample_frames(source, episode, camera)
        stats[camera] = _summarize(frames.reshape(-1, 3, 1, 1) / 255) | {"count": [len(frames)]}
    return {"episode_index": number, "stats": stats}


def _summarize(values: Array) -> Json:
    """Return LeRobot's statistics over the first axis, ignoring NaN and infinity."""
    finite = np.ma.masked_invalid(values.astype(float))
    summary = {name: getattr(finite, name)(0) for name in ("min", "max", "mean", "std")}
    return {name: v.filled(0).tolist() for name, v in summary.items()} | {"count": [len(values)]}
