"""The LeRobot v2.1 dataset under LingBot-VA's latents: a copy of the source, or the source."""

import itertools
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
from latentcache.layouts.staging import Stage, located_files
from latentcache.sources import Episode
from latentcache.sources.base import explain_read_errors
from latentcache.sources.io.json_files import read_lines
from latentcache.sources.lerobot.dataset import LeRobotSource
from latentcache.store.clips import ClipInfo
from latentcache.store.snapshot import StoredKey
from latentcache.store.texts import task_at

Clips = Mapping[int, Sequence[ClipInfo]]
"""By position in the cache."""

CHUNK_SIZE = 1000
_DATA_PATH = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
_VIDEO_PATH = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
_INFO, _EPISODES, _STATS = "meta/info.json", "meta/episodes.jsonl", "meta/episodes_stats.jsonl"


def write_copy(
    contents: ExportContext,
    source: LeRobotSource,
    stage: Stage,
    clips: Clips,
    encoded: Sequence[str],
) -> None:
    """Number the cached episodes from 0, with a video of its own for each camera."""
    snapshot, meta, positions = contents.snapshot, source.meta, np.array(list(clips))
    episodes = _source_episodes(contents, source, positions)
    columns = _columns(contents, positions)
    cameras = [c for c in source.cameras if c in encoded or _is_whole(source, episodes, c)]
    stage.ownership.require_replaceable(_INFO, is_latent=False)
    # Other columns may refer to the table of tasks, so it keeps its order.
    table = [meta.tasks.get(index, "") for index in range(max(meta.tasks, default=-1) + 1)]
    indices = {words: index for index, words in reversed(list(enumerate(table)))}
    features: Json = {}
    records, stats, start = [], [], 0
    for number, position in enumerate(contents.track("Copying the dataset", positions)):
        episode, own = episodes[number], snapshot.tasks(position)
        place = {"episode_chunk": number // CHUNK_SIZE, "episode_index": number}
        for camera in cameras:
            with stage.file(_VIDEO_PATH.format(video_key=camera, **place)) as draft:
                _copy_video(source, episode, camera, draft)
                features[camera] = features.get(camera) or describe_video(draft, meta.fps)
        frames = np.arange(episode.length)
        texts = [task_at(own, frame) or "" for frame in frames.tolist()]
        for words in (words for words in texts if words not in indices):
            indices[words] = len(table)
            table.append(words)
        values = {rows.key: rows.verified(snapshot.uids[position]) for rows in columns}
        values |= {
            "timestamp": (frames / meta.fps).astype(np.float32),
            "frame_index": frames,
            "episode_index": np.full_like(frames, number),
            "index": start + frames,
            "task_index": np.array([indices[words] for words in texts]),
        }
        with stage.file(_DATA_PATH.format(**place)) as draft:
            pq.write_table(pa.table({name: _to_arrow(v) for name, v in values.items()}), draft)
        record = {
            "episode_index": number,
            "tasks": list(dict.fromkeys(texts)),
            "length": len(texts),
        }
        records.append(record | {"action_config": _action_config(clips[position])})
        stats.append(_stats(source, episode, number, values, cameras))
        start += episode.length
    for name, array in values.items():
        names = meta.features.get(name, {}).get("names")
        features[name] = {
            "dtype": array.dtype.name,
            "shape": array.shape[1:] or [1],
            "names": names,
        }
    if dropped := meta.features.keys() - features.keys() - {*source.cameras}:
        warn(f"The copy leaves out {text.listing(dropped)}, which the cache does not hold.")
    tasks = ({"task_index": index, "task": words} for index, words in enumerate(table))
    stage.write_json("meta/tasks.jsonl", *tasks)
    stage.write_json(_EPISODES, *records)
    stage.write_json(_STATS, *stats)
    info = {
        "codebase_version": "v2.1",
        "robot_type": meta.info.get("robot_type"),
        "total_episodes": len(records),
        "total_frames": start,
        "total_tasks": len(table),
        "total_videos": len(records) * len(cameras),
        "total_chunks": -(-len(records) // CHUNK_SIZE),
        "chunks_size": CHUNK_SIZE,
        "fps": plain_number(meta.fps),
        "splits": {"train": f"0:{len(records)}"},
        "data_path": _DATA_PATH,
        "video_path": _VIDEO_PATH,
        "features": features,
    }
    stage.write_json(_INFO, info)


def complete_in_place(
    contents: ExportContext, source: LeRobotSource, stage: Stage, clips: Clips, video: StoredKey
) -> None:
    """Add only what says nothing new of the data, so that no cache of it turns stale."""
    snapshot, positions = contents.snapshot, np.array(list(clips))
    numbers = [episode.number for episode in source.episodes]
    columns, cached = _columns(contents, positions), snapshot.numbers[positions].tolist()
    lacking, has_stats = set(numbers) - set(cached), (source.path / _STATS).exists()
    for is_fault, fault in (
        (source.meta.version != "v2.1", f"is {source.meta.version}, and LingBot-VA reads v2.1"),
        (numbers != list(range(len(numbers))), "has gaps in its episodes' numbers"),
        (not all(file.exists() for file in located_files(source)), "lacks some of its files"),
        (lacking and not has_stats, f"has no {_STATS}, and the cache only some episodes"),
        ("window" in video.stream.reads, "would lose its segments to those of --clip-frames"),
    ):
        if is_fault:
            raise UsageError(f"{source.path} {fault}. Export into a new folder, which gets a copy.")
    if lacking:
        warn(f"The cache lacks {text.episode_list(lacking)}, which LingBot-VA will pass over.")
    tasks = {n: task_at(snapshot.tasks(at), 0) for n, at in zip(cached, clips, strict=True)}
    _fill_in_segments(source, stage, tasks)
    if not has_stats:
        stats = []
        for episode, uid in zip(source.episodes, snapshot.uids[positions], strict=True):
            values = {rows.key: rows.verified(uid) for rows in columns}
            cameras = [camera for camera in source.cameras if _has(source, episode, camera)]
            stats.append(_stats(source, episode, episode.number, values, cameras))
        stage.write_json(_STATS, *stats, edit=True)


def plain_number(value: float) -> float:
    """An int where that loses nothing."""
    return int(value) if float(value).is_integer() else value


def _fill_in_segments(source: LeRobotSource, stage: Stage, tasks: Mapping[int, str | None]) -> None:
    """What is filled in goes on record, so that it follows later edits to the dataset."""
    before = [record for _, record in read_lines(source.path / _EPISODES)]
    after, filled = [], {}
    for record in before:
        own, number = source.meta.own_segments(record), int(record["episode_index"])
        task = tasks.get(number) or next(iter(source.meta.records[number].tasks), "")
        whole = [{"start_frame": 0, "end_frame": record["length"]}]
        config = [
            s | {"action_text": task} if s.get("action_text") is None else s for s in own or whole
        ]
        after.append(record | {"action_config": config})
        if config != own:
            filled[number] = {"was": own, "wrote": config}
    if filled:
        stage.write_json(FILLED_SEGMENTS, filled, edit=True)
    if after != before:
        stage.write_json(_EPISODES, *after, edit=True)


def _action_config(clips: Sequence[ClipInfo]) -> list[Json]:
    return [{"start_frame": c.start, "end_frame": c.end, "action_text": c.text} for c in clips]


def _source_episodes(
    contents: ExportContext, source: LeRobotSource, positions: Array
) -> list[Episode]:
    by_number = {episode.number: episode for episode in source.episodes}
    return [by_number[number] for number in contents.snapshot.numbers[positions].tolist()]


def _columns(contents: ExportContext, positions: Array) -> list[StoredKey]:
    columns = [rows for rows in contents.columns if rows.present[positions].all()]
    if not any(rows.key == "action" for rows in columns):
        raise SourceError(
            "LingBot-VA needs a column `action` in every episode, and those are: "
            f"{text.listing(rows.key for rows in columns)}. Add it, and encode again."
        )
    return columns


def _has(source: LeRobotSource, episode: Episode, camera: str) -> bool:
    try:
        with explain_read_errors():
            source.probe(episode, camera)
    except SourceError:
        return False
    return True


def _is_whole(source: LeRobotSource, episodes: Sequence[Episode], camera: str) -> bool:
    if bad := next(itertools.filterfalse(lambda e: _has(source, e, camera), episodes), None):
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
    array = pa.array(values.ravel())
    for width in values.shape[:0:-1]:
        array = pa.FixedSizeListArray.from_arrays(array, width)
    return array


def _stats(
    source: LeRobotSource, episode: Episode, number: int, values: Json, cameras: Sequence[str]
) -> Json:
    stats = {name: _summarize(v.reshape(len(v), *v.shape[1:] or [1])) for name, v in values.items()}
    for camera in cameras:
        frames = sample_frames(source, episode, camera)
        stats[camera] = _summarize(frames.reshape(-1, 3, 1, 1) / 255) | {"count": [len(frames)]}
    return {"episode_index": number, "stats": stats}


def _summarize(values: Array) -> Json:
    finite = np.ma.masked_invalid(values.astype(float))
    summary = {name: getattr(finite, name)(0) for name in ("min", "max", "mean", "std")}
    return {name: v.filled(0).tolist() for name, v in summary.items()} | {"count": [len(values)]}
