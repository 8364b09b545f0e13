"""Writes small datasets in the real formats, without using latentcache.

Every frame carries a stamp, which is a number drawn as black and white cells so that it survives
lossy video. An episode's stamps and actions count up from `100 * id`, so any row shows which
episode and frame it came from.
"""

import io
import json
from dataclasses import dataclass, field
from pathlib import Path

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr
from PIL import Image

FPS = 30
TOP, WRIST = "observation.images.top", "observation.images.wrist"
_CODEC_OPTIONS = {
    # With `mbtree` on, x264 sometimes encodes the same small frames to different bytes.
    "libx264": {"crf": "18", "g": "250", "bf": "3", "mbtree": "0"},
    # With a faster preset, the encoder in av 15 repeats a frame where only its stamp has changed.
    "libsvtav1": {"crf": "30", "g": "2", "preset": "8"},
}


def stamped(stamps, size=(32, 48)):
    """Return a uint8 RGB frame for each stamp.

    The top half shows the stamp's 16 bits. The bottom half is orange, which reveals whether red and
    blue were swapped.
    """
    stamps = np.asarray(stamps)
    bits = stamps[:, None] >> np.arange(15, -1, -1) & 1
    cells = np.empty((len(stamps), 4, 8, 3), np.uint8)
    cells[:, :2] = 255 * bits.reshape(-1, 2, 8, 1)
    cells[:, 2:] = (200, 90, 30)
    return cells.repeat(size[0] // 4, axis=1).repeat(size[1] // 8, axis=2)


def block_means(frames):
    """Average frames `[N, H, W, 3]` over an 8x8 grid, giving `[N, 8, 8, 3]`."""
    count, height, width, _ = frames.shape
    return frames.reshape(count, 8, height // 8, 8, width // 8, 3).mean((2, 4))


def read_stamps(blocks):
    """Return the stamp of each frame, given its block means as `[N, 8, 8, 3]`."""
    bits = blocks[:, :4].astype(float).mean(-1).reshape(-1, 2, 2, 8).mean(2).reshape(-1, 16) > 127
    return (bits @ (1 << np.arange(15, -1, -1))).tolist()


@dataclass
class Episode:
    """An episode in memory, which any of the `write_` functions can put into a dataset."""

    frames: np.ndarray
    action: np.ndarray
    task: str = "push"
    stamps: list = field(default_factory=list)
    segments: list = field(default_factory=list)
    """Each segment is a tuple `(start, end, text)`."""


def episode(id, length=6, *, size=(32, 48), task="push", segments=()):
    """Return an episode of stamped frames. Each frame's action is `[stamp, -stamp]`."""
    stamps = 100 * id + np.arange(length)
    action = np.stack([stamps, -stamps], axis=1).astype(np.float32)
    return Episode(stamped(stamps, size), action, task, stamps.tolist(), list(segments))


def episodes(*lengths, **options):
    """Return an episode of each length, with ids that count from 0."""
    return [episode(id, length, **options) for id, length in enumerate(lengths)]


def write_video(file, frames, codec="libx264", options=None, **tags):
    """Encode RGB frames as a video. `tags` are colour settings of the codec, like `color_range`."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(file), "w") as container:
        stream = container.add_stream(codec, FPS, options or _CODEC_OPTIONS.get(codec))
        stream.pix_fmt = "yuv420p"
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        for index, pixels in enumerate(frames):
            if index == 0:
                stream.height, stream.width = pixels.shape[:2]
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            colours = {f"dst_{name}": value for name, value in tags.items()}
            container.mux(stream.encode(frame.reformat(format="yuv420p", **colours)))
        container.mux(stream.encode())


def join_videos(file, clips, codec):
    """Encode each clip separately and join the packets into one video, as LeRobot v3.0 does."""
    file.parent.mkdir(parents=True, exist_ok=True)
    piece, stream, shown = file.with_name("piece.mp4"), None, 0
    with av.open(str(file), "w") as joined:
        for clip in clips:
            write_video(piece, clip, codec)
            with av.open(str(piece)) as container:
                original = container.streams.video[0]
                stream = stream or joined.add_stream_from_template(original, opaque=True)
                tick = round(1 / FPS / original.time_base)
                for index, packet in enumerate(p for p in container.demux(original) if p.size):
                    packet.pts += shown * tick
                    # Decoding runs two frames ahead, which allows for reordered frames.
                    packet.dts = (shown + index - 2) * tick
                    packet.stream = stream
                    joined.mux(packet)
            shown += len(clip)
    piece.unlink()


def video_file(root, number, camera=TOP):
    return root / "videos" / "chunk-000" / camera / f"episode_{number:06d}.mp4"


def data_file(root, number):
    return root / "data" / "chunk-000" / f"episode_{number:06d}.parquet"


def write_lerobot(root, episodes, version="v2.1", *, codec="libx264", cameras=(TOP,), joined=True):
    """Write a LeRobot dataset.

    With `codec="png"`, the frames are embedded in the tables as images. In v3.0 the episodes share
    one video. With `joined` they are encoded separately and then joined, and otherwise they are
    encoded in one pass.
    """
    root, shared, images = Path(root), version == "v3.0", codec == "png"
    tasks = list(dict.fromkeys(e.task for e in episodes))
    (root / "meta").mkdir(parents=True, exist_ok=True)
    (root / "data" / "chunk-000").mkdir(parents=True, exist_ok=True)
    tables, records, start, seconds = [], [], 0, 0.0
    for number, e in enumerate(episodes):
        steps = np.arange(len(e.action))
        columns = {
            "action": pa.array(e.action.tolist(), pa.list_(pa.float32())),
            "timestamp": (steps / FPS).astype(np.float32),
            "frame_index": steps,
            "episode_index": np.full(len(steps), number),
            "index": start + steps,
            "task_index": np.full(len(steps), tasks.index(e.task)),
        }
        record = {"episode_index": number, "tasks": [e.task], "length": len(steps)}
        if e.segments:
            names = "start_frame", "end_frame", "action_text"
            record["action_config"] = [dict(zip(names, s, strict=True)) for s in e.segments]
        for camera in cameras:
            if images:
                columns[camera] = [{"bytes": _png(frame), "path": None} for frame in e.frames]
            elif shared:
                place = {"chunk_index": 0, "file_index": 0, "from_timestamp": seconds}
                place["to_timestamp"] = seconds + len(e.frames) / FPS
                record |= {f"videos/{camera}/{key}": value for key, value in place.items()}
            else:
                write_video(video_file(root, number, camera), e.frames, codec)
        tables.append(pa.table(columns))
        records.append(record | ({"data/chunk_index": 0, "data/file_index": 0} if shared else {}))
        start, seconds = start + len(steps), seconds + len(e.frames) / FPS

    task_rows = [{"task_index": index, "task": task} for index, task in enumerate(tasks)]
    if shared:
        paths = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
        videos = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
        pq.write_table(pa.concat_tables(tables), root / "data/chunk-000/file-000.parquet")
        (root / "meta/episodes/chunk-000").mkdir(parents=True, exist_ok=True)
        pq.write_table(
            pa.Table.from_pylist(records), root / "meta/episodes/chunk-000/file-000.parquet"
        )
        pq.write_table(pa.Table.from_pylist(task_rows), root / "meta/tasks.parquet")
        for camera in () if images else cameras:
            file = root / videos.format(video_key=camera, chunk_index=0, file_index=0)
            if joined:
                join_videos(file, [e.frames for e in episodes], codec)
            else:
                write_video(file, np.concatenate([e.frames for e in episodes]), codec)
    else:
        paths = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
        videos = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
        for number, table in enumerate(tables):
            pq.write_table(table, data_file(root, number))
        for name, rows in (("episodes", records), ("tasks", task_rows)):
            lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
            (root / "meta" / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")
    features = {camera: {"dtype": "image" if images else "video"} for camera in cameras}
    info = {"codebase_version": version, "fps": FPS, "chunks_size": 10**6, "features": features}
    info |= {"data_path": paths, "video_path": None if images else videos}
    (root / "meta" / "info.json").write_text(json.dumps(info, indent=4))
    return root


def _png(frame):
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, "PNG")
    return buffer.getvalue()


def _bounds(episodes):
    """Return each episode's first row and its length."""
    lengths = np.array([len(e.action) for e in episodes])
    return np.cumsum(lengths) - lengths, lengths


def write_hdf5(file, episodes, cameras=("pixels",), **compression):
    """Write one HDF5 file in stable-worldmodel's format."""
    with h5py.File(file, "w") as root:
        root["ep_offset"], root["ep_len"] = _bounds(episodes)
        root["action"] = np.concatenate([e.action for e in episodes])
        root["task"] = [e.task.encode() for e in episodes for _ in e.action]
        for camera in cameras:
            frames = np.concatenate([e.frames for e in episodes])
            root.create_dataset(camera, data=frames, **compression)
    return file


def write_zarr(root, episodes, *, convert=lambda frames: frames, zarr_format=2, chunk=7):
    """Write a Zarr replay buffer. `convert` transforms the frames before they are stored."""
    group = zarr.open_group(root, mode="w", zarr_format=zarr_format)
    frames = convert(np.concatenate([e.frames for e in episodes]))
    group.create_array("data/img", data=frames, chunks=(chunk, *frames.shape[1:]))
    group.create_array("data/action", data=np.concatenate([e.action for e in episodes]))
    group.create_array("meta/episode_ends", data=sum(_bounds(episodes)))
    return root


def write_frames_npy(root, episodes):
    """Write episodes of equal length as NumPy arrays, with one action fewer than frames."""
    root.mkdir(parents=True, exist_ok=True)
    np.save(root / "frames.npy", np.stack([e.frames for e in episodes]))
    np.save(root / "actions.npy", np.stack([e.action[:-1] for e in episodes]))
    return root


def write_flat_npy(root, latents, actions, lengths, stats=None):
    """Write ready-made latents and actions in the `flat-npy` layout."""
    root.mkdir(parents=True, exist_ok=True)
    np.save(root / "latents.npy", latents)
    np.save(root / "actions.npy", actions)
    np.save(root / "ep_len.npy", lengths)
    np.save(root / "ep_offset.npy", np.cumsum(lengths) - lengths)
    if stats:
        (root / "stats.json").write_text(json.dumps(stats))
    return root


def write_labels(file, samples):
    """Write a label file. A sample's `images` are stamps, which become PNG files beside it."""
    (file.parent / "images").mkdir(parents=True, exist_ok=True)
    listed = []
    for sample in samples:
        for stamp in sample["images"]:
            if not (image := file.parent / "images" / f"{stamp}.png").exists():
                image.write_bytes(_png(stamped([stamp])[0]))
        listed.append(sample | {"images": [f"images/{stamp}.png" for stamp in sample["images"]]})
    file.write_text(json.dumps(listed))
    return file


def samples(count):
    """Return labelled samples for `write_labels`, each with two images, a goal and a number."""
    return [
        {"images": [n, n + 1], "metadata": {"goal": "lift" + " it" * n, "tta": n / 2}}
        for n in range(count)
    ]
