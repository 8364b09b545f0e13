"""Measures what `match_codec` is worth to a policy that was trained on compressed video.

    python -m benchmarks.match_codec PUSHT [--episodes 40] [--every 7]

PUSHT is the Diffusion Policy authors' `pusht_cchi_v7_replay.zarr`, whose frames are lossless. Its
episodes are compressed as LeRobot does it by default, and encoded by DINOv2-small. A ridge probe
learns the positions of the pusher and the block from those latents. Its error on other episodes is
measured on their compressed frames, on live frames, and on live frames with a matched codec.
"""

import argparse
import itertools
import os
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np

import latentcache as lc
from latentcache.bundle.coding import read_coding
from latentcache.sources import open_source
from latentcache.sources.io.video import VideoIndex
from tests import builders

os.environ.setdefault("SVT_LOG", "1")

ENCODER, SIZE, FOLDS = "facebook/dinov2-small", 112, 5
LEROBOT = {"crf": "30", "g": "2", "preset": "12"}
RIDGE = 0.1
"""The probe's penalty, as a multiple of the mean squared length of a centred row."""


def encode(root: Path, name: str, videos: list[np.ndarray]) -> np.ndarray:
    """Return a flattened row for each frame of the videos."""
    episodes = builders.episodes(*map(len, videos))
    for episode, frames in zip(episodes, videos, strict=True):
        episode.frames = frames
    dataset = builders.write_hdf5(root / f"{name}.h5", episodes, cameras=("top",))
    lc.encode(dataset, root / name, ENCODER, name="dino", size=SIZE, progress=False)
    cache = lc.open(root / name)
    rows = np.concatenate([cache.read("dino/top", episode) for episode in cache.episodes])
    return rows.reshape(len(rows), -1).astype(np.float32)


def predict(seen: np.ndarray, targets: np.ndarray, unseen: np.ndarray) -> np.ndarray:
    """Fit a ridge regression from `seen` to `targets`, and return its predictions for `unseen`."""
    centred = seen - seen.mean(0)
    products = centred @ centred.T
    products += RIDGE * products.diagonal().mean() * np.eye(len(seen))
    weights = centred.T @ np.linalg.solve(products, targets - targets.mean(0))
    return (unseen - seen.mean(0)) @ weights + targets.mean(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--episodes", type=int, default=40)
    parser.add_argument("--every", type=int, default=7, help="encode only every n-th frame")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the latents between runs")
    options = parser.parse_args()
    live, coded, states = [], [], []
    with tempfile.TemporaryDirectory() as scratch, closing(open_source(options.dataset)) as source:
        root = options.keep or Path(scratch)
        for episode in source.episodes[: options.episodes]:
            frames = np.concatenate(list(source.frames(episode, source.cameras[0])))
            if not (file := root / f"{episode.number}.mp4").exists():
                builders.write_video(file, frames, "libsvtav1", LEROBOT)
            chosen = range(0, len(frames), options.every)
            live.append(frames[chosen])
            coded.append(np.stack([*VideoIndex.scan(file).decode_frames(chosen).values()]))
            states.append(source.rows(episode).columns["state"][chosen, :4])
        coding, started = read_coding(file), time.perf_counter()
        matched = [np.stack([coding.apply(frame) for frame in frames]) for frames in live]
        seconds = (time.perf_counter() - started) / sum(map(len, live))
        videos = {"compressed": coded, "live": live, "live, with match_codec": matched}
        rows = {name: encode(root, str(at), videos[name]) for at, name in enumerate(videos)}
    targets = np.concatenate(states)
    folds = np.repeat(np.arange(len(states)) % FOLDS, list(map(len, states)))
    errors = {name: np.empty_like(targets) for name in rows}
    for name, fold in itertools.product(rows, range(FOLDS)):
        seen, unseen = folds != fold, folds == fold
        predicted = predict(rows["compressed"][seen], targets[seen], rows[name][unseen])
        errors[name][unseen] = predicted - targets[unseen]
    print(f"\n{len(targets)} frames. {coding} takes {1000 * seconds:.1f} ms for each.")
    print("\n| Frames of unseen episodes | Root mean square error, in pixels of 512 |\n|---|--:|")
    for name, error in errors.items():
        print(f"| {name} | {np.sqrt(np.square(error).mean()):.1f} |")


if __name__ == "__main__":
    main()
