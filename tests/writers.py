"""Writes the stamped episodes of `builders.py` in more real formats, without using latentcache."""

import io
import json
import shutil

import h5py
import numpy as np
import pyarrow as pa
from PIL import Image

import builders


def jpeg(frame):
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, "JPEG", quality=95, subsampling=0)
    return buffer.getvalue()


def write_robomimic(file, episodes, *, masks=None, libero=None):
    """Write a robomimic HDF5 file. `masks` maps the name of each split to its episode numbers.

    If `libero` gives an instruction, the file is written as LIBERO's are, with the frames upside
    down as its simulator renders them.
    """
    file.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(file, "w") as root:
        data = root.create_group("data")
        data.attrs["env_args"] = json.dumps({"env_kwargs": {"control_freq": 20}})
        if libero:
            data.attrs["problem_info"] = json.dumps({"language_instruction": libero})
            data.attrs["macros_image_convention"] = "opengl"
        for number, e in enumerate(episodes):
            demo = data.create_group(f"demo_{number}")
            demo.attrs["num_samples"] = len(e.action)
            demo["actions"], demo["obs/eef_pos"] = e.action, e.action / 2
            frames = e.frames[:, ::-1] if libero else e.frames
            demo.create_dataset("obs/agentview_rgb", data=frames, compression="gzip")
            demo["next_obs/agentview_rgb"] = np.roll(frames, -1, axis=0)
        for split, numbers in (masks or {}).items():
            root[f"mask/{split}"] = np.array([f"demo_{number}" for number in numbers], "S")
    return file


def write_aloha(root, episodes, *, compress=False, first=0):
    """Write one ALOHA HDF5 file for each episode, numbered from `first`.

    With `compress`, the frames are JPEGs as ALOHA's recorder makes them. It passes RGB to an
    encoder that expects BGR, and pads the results with zeros.
    """
    root.mkdir(parents=True, exist_ok=True)
    for number, e in enumerate(episodes, first):
        with h5py.File(root / f"episode_{number}.hdf5", "w") as file:
            file.attrs["sim"], file.attrs["compress"] = False, compress
            file["action"], file["observations/qpos"] = e.action, e.action / 2
            frames = e.frames
            if compress:
                encoded = [jpeg(frame[..., ::-1]) for frame in frames]
                file["compress_len"] = [[float(len(each)) for each in encoded]]
                padded = (each.ljust(max(map(len, encoded)) + 9, b"\0") for each in encoded)
                frames = [np.frombuffer(each, np.uint8) for each in padded]
            file["observations/images/cam_high"] = frames
    return root


def write_zipped_zarr(file, episodes, *, with_folder=False, edit=lambda root: None, **options):
    """Write a zipped Zarr replay buffer. `edit` may change its folder before it is zipped.

    With `with_folder`, the archive holds that folder, and otherwise only the folder's contents.
    """
    root = builders.write_zarr(file.parent / "loose" / "buffer.zarr", episodes, **options)
    edit(root)
    folders = (root.parent, root.name) if with_folder else (root, ".")
    shutil.move(shutil.make_archive(file.parent / "archive", "zip", *folders), file)
    shutil.rmtree(root.parent)
    return file


def lance_rows(episodes, *, first=0, pixels=True):
    """Return an Arrow table with one row for each frame, as a Lance dataset stores them."""
    rows = [
        {"episode_idx": number, "step_idx": step, "action": action.tolist()}
        | ({"pixels": jpeg(e.frames[step]), "task": e.task} if pixels else {})
        for number, e in enumerate(episodes, first)
        for step, action in enumerate(e.action)
    ]
    table = pa.Table.from_pylist(rows)
    return table.set_column(2, "action", table["action"].cast(pa.list_(pa.float32(), 2)))


def write_lance(root, episodes, *, videos=False):
    """Write a Lance dataset whose frames are JPEGs, or with `videos`, one video per episode."""
    import lance

    lance.write_dataset(lance_rows(episodes, pixels=not videos), root / "steps.lance")
    if videos:
        blobs, numbers = [], list(range(len(episodes)))
        for e in episodes:
            builders.write_video(root / "piece.mp4", e.frames)
            blobs.append((root / "piece.mp4").read_bytes())
        (root / "piece.mp4").unlink()
        blob = pa.field("video_bytes", pa.large_binary(), metadata={"lance-encoding:blob": "true"})
        schema = pa.schema([("episode_idx", pa.int32()), ("video_key", pa.string()), blob])
        table = pa.table([numbers, ["pixels"] * len(blobs), blobs], schema=schema)
        lance.write_dataset(table, root / "steps_videos.lance")
        tasks = pa.table({"episode_idx": numbers, "task": [e.task for e in episodes]})
        lance.write_dataset(tasks, root / "steps_episodes.lance")
    return root


def write_folder(root, episodes, template, cameras=("top",)):
    """Write a folder of videos or images, at the paths that `template` gives.

    `template` contains `{episode}`, and may contain `{camera}`. If it contains `{frame}`, each
    frame becomes an image file.
    """
    for number, e in enumerate(episodes):
        for camera in cameras:
            if "{frame" not in template:
                builders.write_video(
                    root / template.format(episode=number, camera=camera), e.frames
                )
                continue
            for at, frame in enumerate(e.frames):
                file = root / template.format(episode=number, camera=camera, frame=at)
                file.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(frame).save(file, quality=95, subsampling=0)
    return root


def with_actions(root, episodes, template):
    """Add a `.npy` or `.npz` file of actions for each episode, at the path `template`."""
    for number, e in enumerate(episodes):
        file = root / template.format(episode=number)
        np.save(file, e.action) if file.suffix == ".npy" else np.savez(file, action=e.action)
    return root


def write_swm_folder(root, episodes, template):
    """Write a folder of videos or images with stable-worldmodel's `.npz` files beside them."""
    write_folder(root, episodes, template)
    lengths = np.array([len(e.action) for e in episodes])
    np.savez(root / "ep_len.npz", lengths)
    np.savez(root / "ep_offset.npz", lengths.cumsum() - lengths)
    np.savez(root / "action.npz", np.concatenate([e.action for e in episodes]))
    return root
