"""Times `encode` on 640x480 AV1 video at 224 pixels, from the call until the cache is published.

With DINOv2-small, the model limits the speed. With an encoder that costs almost nothing, the video
decoder does.
"""

import argparse
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import torch
import torch.nn.functional as F

import latentcache as lc
from benchmarks.compare import print_table, take_turns, timed
from benchmarks.datasets import av1_dataset

MODEL, SIZE = "facebook/dinov2-small", 224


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


def decode_only_rate(videos: list[Path]) -> float:
    """Return the upper limit in frames per second: every core decodes a video and discards it."""

    def count(video: Path) -> int:
        with av.open(str(video)) as container:
            container.streams.video[0].thread_count = 1
            return sum(1 for _ in container.decode(video=0))

    counts: list[int] = []
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        seconds = timed(lambda: counts.extend(pool.map(count, videos)))
    return sum(counts) / seconds


def decoder_bound(dataset: Path, scratch: Path, rounds: int) -> None:
    """Compare speeds when the video decoder is the bottleneck."""
    videos = sorted(dataset.glob("videos/**/*.mp4"))
    contenders = {
        "latentcache": lambda: encode_rate(dataset, scratch / "cache", near_free),
        "plain loop, threaded decoder": lambda: plain_loop_rate(videos, scratch, threads=0),
        "plain loop, one decoder thread": lambda: plain_loop_rate(videos, scratch, threads=1),
        "limit: decoding alone": lambda: decode_only_rate(videos),
    }
    print_table(take_turns(contenders, rounds), "latentcache", "frames/s, near-free encoder")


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
        "--source", type=Path, help="a LeRobot v2 dataset, in place of synthetic video"
    )
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if options.only != "model":
            dataset = options.source or av1_dataset(scratch / "long", episodes=12, length=300)
            decoder_bound(dataset, scratch, options.rounds)
        if options.only != "decoder":
            dataset = options.source or av1_dataset(scratch / "short", episodes=4, length=128)
            model_bound(dataset, scratch, options.rounds)


if __name__ == "__main__":
    main()
