"""Times `encode` at 224 pixels, from the call until the cache is published.

With DINOv2-small, the model limits the speed. With an encoder that costs almost nothing, decoding
and resizing do. The video is synthetic 640x480 AV1, or that of the dataset that `--source` names.
"""

import argparse
import itertools
import shutil
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import av
import numpy as np
import torch
import torch.nn.functional as F
from av.video.reformatter import VideoReformatter

import latentcache as lc
from benchmarks.compare import print_table, take_turns, timed
from benchmarks.datasets import av1_dataset, joined_dataset
from latentcache._util.parallel import default_threads

MODEL, SIZE = "facebook/dinov2-small", 224
# From version 17 on, av converts colours in several threads unless it is told otherwise.
_ONE_THREAD = {"threads": 1} if int(av.__version__.partition(".")[0]) >= 17 else {}


def near_free(pixels: torch.Tensor) -> torch.Tensor:
    """Encode by keeping every 28th pixel in each direction, which costs almost nothing."""
    return pixels[:, :, ::28, ::28].flatten(1)


def encode_rate(dataset: Path, cache: Path, encoder: str | Callable, **options: object) -> float:
    """Encode into an empty cache, and return the frames per second."""
    shutil.rmtree(cache, ignore_errors=True)
    results = []
    seconds = timed(
        lambda: results.append(
            lc.encode(dataset, cache, encoder, size=SIZE, progress=False, skip_bad=True, **options)
        )
    )
    return results[0].frames / seconds


def decode(video: Path, threads: int) -> np.ndarray:
    with av.open(str(video)) as container:
        stream = container.streams.video[0]
        stream.thread_type, stream.thread_count = "AUTO", threads
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(stream)])


def plain_loop_rate(videos: list[Path], out: Path, threads: int) -> float:
    """Return the frames per second of a plain loop over the videos.

    The loop decodes a whole video, resizes it in uint8, encodes it in batches and saves the result.
    """
    counts = []

    def loop() -> None:
        for number, video in enumerate(videos):
            frames = torch.from_numpy(decode(video, threads)).permute(0, 3, 1, 2)
            frames = F.interpolate(frames, (SIZE, SIZE), mode="bilinear", antialias=True)
            latents = torch.cat([near_free(batch.float() / 255) for batch in frames.split(32)])
            np.save(out / f"{number}.npy", latents.half().numpy())
            counts.append(len(frames))

    seconds = timed(loop)
    return sum(counts) / seconds


def limit_rate(videos: Sequence[Path], *, floats: bool = False) -> float:
    """Return the frames per second while every core decodes and resizes videos, and does no more.

    With `floats`, each frame is also turned into what a model takes: planes of float32 in 0..1.
    """

    def count(video: Path) -> int:
        converter, frames = VideoReformatter(), 0
        with av.open(str(video)) as container:
            container.streams.video[0].thread_count = 1
            for frame in container.decode(video=0):
                rgb = converter.reformat(frame, format="rgb24", **_ONE_THREAD).to_ndarray()
                pixels = torch.from_numpy(rgb).contiguous().view(1, *rgb.shape).permute(0, 3, 1, 2)
                pixels = F.interpolate(pixels, (SIZE, SIZE), mode="bilinear", antialias=True)
                if floats:
                    np.ascontiguousarray(pixels.numpy()) / np.float32(255)
                frames += 1
        return frames

    counts: list[int] = []
    with ThreadPoolExecutor(default_threads()) as pool:
        seconds = timed(lambda: counts.extend(pool.map(count, videos)))
    return sum(counts) / seconds


def decoder_bound(dataset: Path, scratch: Path, rounds: int, *, loops: bool) -> None:
    """Compare speeds when decoding is the bottleneck, for three ways to store the same packets.

    Each episode joins two of the dataset's first videos, so that a few give many that all differ.
    """
    first = sorted(dataset.glob("videos/**/*.mp4"))[0]
    originals = sorted(first.parent.glob("*.mp4"))[:3]
    pairs = list(itertools.product(originals, repeat=2))
    videos = [video for pair in pairs for video in pair]
    layouts = {
        "latentcache": joined_dataset(scratch / "files", pairs, one_file=False),
        "latentcache, all in one file": joined_dataset(scratch / "file", pairs, one_file=True),
        "latentcache, as one episode": joined_dataset(scratch / "one", [videos], one_file=True),
    }
    contenders = {"limit: decoding and resizing": partial(limit_rate, videos)}
    for name, layout in layouts.items():
        contenders[name] = partial(encode_rate, layout, scratch / "cache", near_free)
    contenders["the limit, and converting to float32"] = partial(limit_rate, videos, floats=True)
    if loops:
        contenders["plain loop, threaded decoder"] = partial(plain_loop_rate, videos, scratch, 0)
        contenders["plain loop, one decoder thread"] = partial(plain_loop_rate, videos, scratch, 1)
    results = take_turns(contenders, rounds)
    print_table(results, next(iter(results)), "frames/s, near-free encoder", inverse=True)


def model_bound(dataset: Path, scratch: Path, rounds: int) -> None:
    """Compare speeds when the model is the bottleneck."""
    from transformers import AutoModel

    videos = sorted(dataset.glob("videos/**/*.mp4"))
    frames = sum(len(decode(video, 0)) for video in videos)
    model = AutoModel.from_pretrained(MODEL).eval()
    batches = torch.randn(frames, 3, SIZE, SIZE).split(8)

    @torch.inference_mode()
    def ready_tensors() -> float:
        return frames / timed(
            lambda: [model(batch).pooler_output.sum().item() for batch in batches]
        )

    contenders = {
        "latentcache": lambda: encode_rate(dataset, scratch / "cache", MODEL, device="cpu"),
        "limit: the model on ready tensors": ready_tensors,
    }
    print_table(take_turns(contenders, rounds), "latentcache", "frames/s, DINOv2-small", ".2f")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["decoder", "model"])
    parser.add_argument(
        "--source", type=Path, help="a LeRobot dataset, in place of synthetic video"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--loops", action="store_true", help="also time plain decoding loops")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if options.only != "model":
            dataset = options.source or av1_dataset(scratch / "long", episodes=3, length=200)
            decoder_bound(dataset, scratch, options.rounds, loops=options.loops)
        if options.only != "decoder":
            dataset = options.source or av1_dataset(scratch / "short", episodes=4, length=128)
            model_bound(dataset, scratch, options.rounds)


if __name__ == "__main__":
    main()
