"""Measures encoding 640x480 AV1 video with DINOv2 on a GPU, and delivering batches to the GPU.

Run it as `python -m benchmarks.gpu`. It downloads nothing: the model has DINOv2-small's layers and
random weights, which take the same arithmetic as trained ones.
"""

import argparse
import itertools
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from transformers import Dinov2Config, Dinov2Model

import latentcache as lc
from benchmarks.compare import print_table, rate_of, take_turns, timed
from benchmarks.datasets import av1_dataset, reference_latents
from benchmarks.encoding import SIZE, decode
from benchmarks.sampling import BATCH, FIELDS, PerItem
from latentcache._util.parallel import count_cores

FRAMES_A_BATCH = 128


def encoding(root: Path, options: argparse.Namespace) -> None:
    """Compare the speed of `encode` with a plain loop's, and with the model's alone."""
    device, frames = torch.device(options.device), options.episodes * options.length
    dataset = av1_dataset(root / "videos", options.episodes, options.length)
    model = Dinov2Model(Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518))
    model.save_pretrained(checkpoint := root / "dinov2-small")
    model.eval().to(device)
    ready = torch.randn(min(frames, FRAMES_A_BATCH), 3, SIZE, SIZE, device=device)

    @torch.inference_mode()
    def run(pixels: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=options.precision == "bfloat16"):
            return model(pixels).last_hidden_state[:, 0].half()

    def ours() -> float:
        shutil.rmtree(root / "cache", ignore_errors=True)
        chosen = {"pool": "cls", "size": SIZE, "precision": options.precision, "device": device}
        encode = partial(lc.encode, dataset, root / "cache", checkpoint, progress=False, **chosen)
        return frames / timed(encode)

    def plain_loop() -> None:
        for number, video in enumerate(sorted(dataset.glob("videos/**/*.mp4"))):
            latents = []
            for batch in torch.from_numpy(decode(video, 0)).split(FRAMES_A_BATCH):
                pixels = batch.to(device).permute(0, 3, 1, 2) / 255
                pixels = F.interpolate(pixels, SIZE, mode="bicubic", antialias=True)
                latents.append(run((pixels - 0.45) / 0.225))
            np.save(root / f"{number}.npy", torch.cat(latents).cpu().numpy())

    def model_alone() -> float:
        count = frames // len(ready)
        return (
            count * len(ready) / timed(lambda: torch.cat([run(ready) for _ in range(count)]).cpu())
        )

    ways = {
        "latentcache, model loading included": ours,
        "a plain loop": lambda: frames / timed(plain_loop),
        "limit: the model on ready tensors": model_alone,
    }
    print_table(
        take_turns(ways, options.rounds), next(iter(ways)), f"frames/s, {options.precision}"
    )


def delivery(root: Path, options: argparse.Namespace) -> None:
    """Compare how many samples per second reach the device from latentcache and a `DataLoader`."""
    files = reference_latents(root / "flat")
    lc.import_latents(files, root / "latents", format="flat-npy", progress=False)
    samples = lc.open(root / "latents").samples(FIELDS)
    batches = partial(samples.batches, BATCH, epochs=10**6, device=options.device)
    loader = DataLoader(
        PerItem(files),
        BATCH,
        shuffle=True,
        num_workers=min(count_cores(), 16),
        persistent_workers=True,
        pin_memory=options.device != "cpu",
    )
    loaded = (
        {name: values.to(options.device, non_blocking=True) for name, values in batch.items()}
        for _ in itertools.count()
        for batch in loader
    )

    def arrived(stream: Iterator[dict[str, torch.Tensor]]) -> Iterator[int]:
        for batch in stream:
            batch["goal"][0, 0].item()  # Reading a value waits until the batch is on the device.
            yield len(batch["goal"])

    ways = {
        "latentcache": batches(),
        "latentcache, resident": batches(resident=True),
        f"per-item `Dataset` in RAM, {loader.num_workers} workers": loaded,
    }
    rates = {name: rate_of(arrived(stream), 3) for name, stream in ways.items()}
    print_table(take_turns(rates, options.rounds), "latentcache", "samples/s on the device")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="bfloat16")
    parser.add_argument("--episodes", type=int, default=64)
    parser.add_argument("--length", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("torch sees no GPU. To try the script itself, pass --device cpu.")
    name = (
        torch.cuda.get_device_name(options.device) if "cuda" in options.device else options.device
    )
    print(f"{name}, {count_cores()} cores, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as scratch:
        encoding(Path(scratch), options)
        delivery(Path(scratch), options)


if __name__ == "__main__":
    main()
