"""Times Wan's encoding of clips, from 640x480 AV1 video to exported files, against plain loops.

Each episode has two cameras and four segments. The models are the real classes, but narrow and with
random weights. The times include loading them.

latentcache picks a faster convolution than torch does. Some of the loops use it too, to separate
its gain from the gain of the rest of the pipeline.
"""

import argparse
import json
import shutil
import tempfile
from contextlib import nullcontext
from functools import partial
from itertools import islice
from pathlib import Path

import av
import numpy as np
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan
from transformers import AutoTokenizer, UMT5EncoderModel

import latentcache as lc
from benchmarks.compare import print_table, take_turns, timed
from benchmarks.datasets import av1_dataset
from latentcache.encoders.devices import fast_conv3d
from tests import builders, models

CAMERAS = builders.TOP, builders.WRIST
TEXTS = "open the drawer", "lift the red cube", "push it onto the target", "close the drawer"
SEGMENT, SIZE, STRIDE = 66, 256, 2


def decode(video: Path, frames: range, *, seek: bool) -> np.ndarray:
    """Decode these frames, either by seeking to the first or by decoding the whole video."""
    with av.open(str(video)) as container:
        stream = container.streams.video[0]
        stream.thread_type = "AUTO"
        if not seek:
            whole = [frame.to_ndarray(format="rgb24") for frame in container.decode(stream)]
            return np.stack([whole[number] for number in frames])
        container.seek(int(frames.start / builders.FPS / stream.time_base), stream=stream)
        wanted = (f for f in container.decode(stream) if round(f.time * builders.FPS) in frames)
        return np.stack([frame.to_ndarray(format="rgb24") for frame in islice(wanted, len(frames))])


@torch.inference_mode()
def loop(dataset: Path, wan: Path, out: Path, *, seek: bool, borrow: bool) -> None:
    """Run a plain loop that encodes each segment's text once, then each of its cameras.

    `seek` is passed to `decode`. With `borrow`, the loop uses latentcache's faster convolution.
    """
    vae = AutoencoderKLWan.from_pretrained(wan / "vae")
    tower = UMT5EncoderModel.from_pretrained(wan / "text_encoder")
    tokenizer = AutoTokenizer.from_pretrained(wan / "tokenizer")
    mean, std = torch.tensor(vae.config.latents_mean), torch.tensor(vae.config.latents_std)
    out.mkdir(exist_ok=True)
    for record in map(json.loads, (dataset / "meta/episodes.jsonl").read_text().splitlines()):
        for segment in record["action_config"]:
            start, end, words = segment.values()
            tokens = tokenizer(words, padding="max_length", max_length=512, return_tensors="pt")
            rows = tower(tokens.input_ids, tokens.attention_mask).last_hidden_state[0]
            text = (rows * tokens.attention_mask[0, :, None]).bfloat16()
            for camera in CAMERAS:
                video = builders.video_file(dataset, record["episode_index"], camera)
                frames = torch.from_numpy(decode(video, range(start, end, STRIDE), seek=seek))
                pixels = F.interpolate(frames.permute(0, 3, 1, 2).float(), SIZE, mode="bilinear")
                with fast_conv3d(vae.device) if borrow else nullcontext():
                    mu = vae.encode((pixels / 127.5 - 1).transpose(0, 1)[None]).latent_dist.mean[0]
                latent = ((mu.flatten(1).T - mean) / std).bfloat16()
                name = f"{camera}_{video.stem}_{start}_{end}.pth"
                torch.save({"latent": latent, "text_emb": text}, out / name)


def ours(dataset: Path, wan: Path, cache: Path) -> None:
    """Encode and export with latentcache, starting from an empty cache."""
    for folder in (cache, dataset / "latents"):
        shutil.rmtree(folder, ignore_errors=True)
    lc.encode(dataset, cache, wan, size=SIZE, stride=STRIDE, device="cpu", progress=False)
    lc.export(cache, dataset, format="lingbot-va", progress=False)


@torch.inference_mode()
def vae_alone(wan: Path, clips: int) -> None:
    """Run only the VAE, on clips that are already tensors. No pipeline can be faster."""
    vae = AutoencoderKLWan.from_pretrained(wan / "vae")
    video = torch.rand(1, 3, SEGMENT // STRIDE, SIZE, SIZE)
    with fast_conv3d(vae.device):
        for _ in range(clips):
            vae.encode(video)


def megabytes(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    segments = [(SEGMENT * at, SEGMENT * (at + 1), words) for at, words in enumerate(TEXTS)]
    with tempfile.TemporaryDirectory() as folder:
        cache, files, dataset = (Path(folder, name) for name in ("cache", "files", "data"))
        wan = models.write_wan(Path(folder, "wan"), text_width=256)
        av1_dataset(dataset, options.episodes, 4 * SEGMENT, cameras=CAMERAS, segments=segments)
        theirs = partial(loop, dataset, wan, files)
        works = {
            "latentcache": partial(ours, dataset, wan, cache),
            "loop, decoding the whole video": partial(theirs, seek=False, borrow=False),
            "the same with our convolution": partial(theirs, seek=False, borrow=True),
            "loop, seeking to the segment": partial(theirs, seek=True, borrow=False),
            "seeking, with our convolution": partial(theirs, seek=True, borrow=True),
            "limit: the VAE on ready tensors": partial(vae_alone, wan, 8 * options.episodes),
        }
        timings = {name: partial(timed, work) for name, work in works.items()}
        print_table(take_turns(timings, options.rounds), "latentcache", "s", ".1f", inverse=True)
        sizes = {"the cache": cache, "its export": dataset / "latents", "the loop's files": files}
        print("\n" + ", ".join(f"{name}: {megabytes(f):.2f} MB" for name, f in sizes.items()))


if __name__ == "__main__":
    main()
