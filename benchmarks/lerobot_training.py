"""Compares `latentcache lerobot-train` with stock `lerobot-train`, on 480x640 video in float32.

Each trainer runs in a process of its own, and waits before each step until it is told what to
measure. So the trainers take turns, and never compete for the cores. Run this in an environment
that has LeRobot, with `PYTHONPATH=tests:tests/integrations`. All policies have random weights.
"""

import argparse
import itertools
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import lerobot_runs
import numpy as np
import torch
from lerobot_runs import COMMON, TOP, WRIST

from benchmarks.compare import print_table, rate_of, take_turns, timed

RANDOM_RESNET = "--policy.pretrained_backbone_weights=null"
STOP_AT_FILL = "--job_name=fill"
SMOLVLM = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
POLICIES = {
    "smolvla": (["--policy.type=smolvla"], {"latents": []}),
    "act": (
        ["--policy.type=act", RANDOM_RESNET],
        {"--freeze": ["--freeze"], "--frames": ["--frames"]},
    ),
    "diffusion": (["--policy.type=diffusion", RANDOM_RESNET], {"--freeze": ["--freeze"]}),
}
"""Each policy's flags for both trainers, and the ways in which it can use a cache."""
SHORT, MEDIUM, LONG = 4, 600, 2400
"""The datasets' lengths in frames. SmolVLA takes seconds for each image on two cores."""


def frames_of(video: Path) -> Iterator[np.ndarray]:
    """Yield a video's frames over and over."""
    import av

    while True:
        with av.open(video) as container:
            yield from (frame.to_ndarray(format="rgb24") for frame in container.decode(video=0))


def dataset(options: argparse.Namespace, length: int) -> str:
    """Record two cameras with LeRobot's default video settings, and return the dataset's flag."""
    from lerobot.datasets import LeRobotDataset

    root = options.scratch / f"data-{length}"
    if not root.exists():
        camera = {
            "dtype": "video",
            "shape": (480, 640, 3),
            "names": ["height", "width", "channels"],
        }
        vector = {"dtype": "float32", "shape": (6,), "names": None}
        features = {TOP: camera, WRIST: dict(camera), "observation.state": vector, "action": vector}
        made = LeRobotDataset.create(
            "lab/pick", 30, features, root=root, streaming_encoding=True, encoder_queue_maxsize=300
        )
        random = np.random.default_rng(0)
        for number, frame in enumerate(itertools.islice(frames_of(options.video), length), start=1):
            state, action = random.normal(size=(2, 6)).astype(np.float32)
            row = {"observation.state": state, "action": action, "task": "Pick up the bottle."}
            made.add_frame(row | {TOP: frame, WRIST: frame[:, ::-1].copy()})
            if number % 300 == 0 or number == length:
                made.save_episode()
        made.finalize()
    return f"--dataset.root={root}"


def narrow_smolvla(options: argparse.Namespace) -> list[str]:
    """Return the flags of a SmolVLA that is quick to run, and has rows of the real size."""
    folder = lerobot_runs.write_smolvlm(options.scratch / "smolvlm", patch_size=2, text_width=960)
    return [*lerobot_runs.smolvla(folder), "--policy.chunk_size=50"]


class Trainer:
    """A trainer in a child process. `own` has our command's flags, and is None for stock."""

    def __init__(self, stack: ExitStack, flags: list[str], own: list[str] | None = None) -> None:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        words = [*COMMON, f"--output_dir={folder}/output", "--steps=100000", *flags]
        words = words if own is None else ["--cache", f"{folder}/cache", *own, *words]
        self._log = folder / "log"
        self._child = stack.enter_context(
            subprocess.Popen(
                [sys.executable, "-m", "benchmarks.lerobot_training", "child", *words],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stack.enter_context(self._log.open("w")),
                text=True,
            )
        )

    def measure(self, what: str) -> float:
        """Return the result of one of `Child`'s methods."""
        print(what, file=self._child.stdin, flush=True)
        for line in self._child.stdout:
            if line.startswith("result "):
                return float(line.split()[1])
        sys.exit(self._log.read_text()[-3000:])

    def estimate(self) -> str:
        return "".join(re.findall("A step takes .*", self._log.read_text()))


class Child:
    """Takes the place of the training loop's iterator, and runs a measurement for each request."""

    def __init__(self, words: list[str]) -> None:
        from lerobot.scripts import lerobot_train

        from latentcache.cli import run
        from latentcache.integrations.lerobot import setup

        self._fill, make = setup.fill, lerobot_train.make_policy

        def make_policy(**options):
            self.policy = make(**options).float()
            return self.policy

        if STOP_AT_FILL in words:
            mock.patch.object(setup, "fill", self._serve_fills).start()
        mock.patch.multiple(lerobot_train, cycle=self._serve, make_policy=make_policy).start()
        sys.argv[1:] = words
        run(["lerobot-train", *words]) if "--cache" in words else lerobot_train.main()

    def _serve_fills(self, *arguments) -> None:
        self._fill_arguments = arguments
        next(self._serve(loader=()))

    def _serve(self, loader) -> Iterator[dict]:
        self._loader = loader
        self._batches = (batch for _ in itertools.count() for batch in loader)
        for request in map(str.strip, sys.stdin):
            result = getattr(self, request)()
            result = (yield from result) if isinstance(result, Iterator) else result
            print("result", result, file=sys.__stdout__, flush=True)
        sys.exit()

    def step(self) -> Iterator[dict]:
        started = time.perf_counter()
        yield next(self._batches)
        return 1 / (time.perf_counter() - started)

    def step_in_memory(self) -> Iterator[dict]:
        """Take a step of SmolVLA with nothing to load, and with its tower's output at hand."""
        batch = next(self._batches)
        rows = torch.randn(len(batch["index"]), 64, 960)
        with mock.patch.object(self.policy.model.vlm_with_expert, "embed_image", lambda _: rows):
            started = time.perf_counter()
            yield batch
            return 1 / (time.perf_counter() - started)

    def epoch(self) -> float:
        return sum(1 for _ in self._loader)

    def load(self) -> float:
        for _ in range(self._loader.num_workers * 4):  # These were loaded while the child waited.
            next(self._batches)
        rate = rate_of((len(batch["index"]) for batch in self._batches), seconds=2)()
        time.sleep(0.5)  # The workers refill their queues before the next trainer has its turn.
        return rate

    def fill(self) -> float:
        """Fill a new cache with one camera. The time leaves out the check of the encoder."""
        from latentcache.pipeline.build import Build

        contents, decoder, step, options, say = self._fill_arguments
        results, run = [], Build.run
        with (
            mock.patch.object(Build, "run", lambda b: results.append(run(b)) or results[-1]),
            mock.patch("latentcache.encoders.canary.Canary.require_repeatable"),
        ):
            self._fill(contents[:1], decoder, step, options, say)
        shutil.rmtree(options.cache)
        return results[0].frames / results[0].seconds

    @torch.no_grad()
    def tower(self) -> float:
        pixels = torch.rand(self._fill_arguments[0][0].options["batch_size"], 3, 512, 512)
        return len(pixels) / timed(lambda: self.policy.model.vlm_with_expert.embed_image(pixels))

    def peak(self) -> float:
        return (
            int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 976.5625
        )


def steps(options: argparse.Namespace, stack: ExitStack) -> None:
    policy, ways = POLICIES[options.policy]
    flags = [*policy, dataset(options, SHORT), f"--batch_size={options.batch_size or 2}"]
    trainers = {"stock": Trainer(stack, flags)}
    for name, own in ways.items():
        trainers[name] = Trainer(stack, flags, own)
        trainers[name].measure("peak")  # This waits for the fill, so that it has the cores.
    rates = {name: partial(trainer.measure, "step") for name, trainer in trainers.items()}
    if options.policy == "smolvla":
        rates["rows in memory"] = partial(trainers["stock"].measure, "step_in_memory")
    results = take_turns(rates, options.rounds)
    for name in ways:
        print_table(results, name, "steps/s", ".3f")
    for name, trainer in trainers.items():
        print(
            f"{name}: peak memory {trainer.measure('peak'):,.0f} MB. {trainer.estimate()}",
            flush=True,
        )


def fill(options: argparse.Namespace, stack: ExitStack) -> None:
    """Fill one camera with SmolVLA's real tower. Its language model is narrow, to start quickly."""
    import transformers

    folder = lerobot_runs.write_smolvlm(options.scratch / "tower", text_width=960)
    config = transformers.AutoConfig.from_pretrained(folder)
    config.vision_config = transformers.AutoConfig.from_pretrained(SMOLVLM).vision_config
    config.scale_factor = 4
    config.save_pretrained(folder)
    flags = [*lerobot_runs.smolvla(folder), "--policy.resize_imgs_with_padding=[512,512]"]
    flags += [dataset(options, SHORT), f"--batch_size={options.batch_size or 2}"]
    trainer = Trainer(stack, [*flags, STOP_AT_FILL], [])
    rates = {name: partial(trainer.measure, name) for name in ("fill", "tower")}
    print_table(take_turns(rates, options.rounds), "fill", "images/s", ".3f")


def loader(options: argparse.Namespace, stack: ExitStack) -> None:
    flags = [*narrow_smolvla(options), dataset(options, MEDIUM), "--num_workers=2"]
    flags += [f"--batch_size={options.batch_size or 32}"]
    trainers = {
        way: Trainer(stack, flags, own)
        for way, own in (("latents", []), ("--frames", ["--frames"]))
    }
    for backend in options.backends:
        trainers[backend] = Trainer(stack, [*flags, f"--dataset.video_backend={backend}"])
    results = take_turns(
        {n: partial(t.measure, "load") for n, t in trainers.items()}, options.rounds
    )
    for subject in ("latents", "--frames"):
        print_table(results, subject, "samples/s")


def memory(options: argparse.Namespace, stack: ExitStack) -> None:
    policy = narrow_smolvla(options)
    for name, own in (("latents", []), ("--frames", ["--frames"])):
        trainers = {n: Trainer(stack, [*policy, dataset(options, n)], own) for n in (MEDIUM, LONG)}
        for length, trainer in trainers.items():
            *_, peak = map(trainer.measure, ("step", "step", "epoch", "peak"))
            print(f"{name}, {length} frames: peak memory {peak:,.0f} MB", flush=True)


def main() -> None:
    if sys.argv[1:2] == ["child"]:
        Child(sys.argv[2:])
        return
    parts = {part.__name__: part for part in (steps, fill, loader, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--policy", choices=POLICIES, default="smolvla", help="for steps")
    parser.add_argument("--video", type=Path, required=True, help="a 480x640 video")
    parser.add_argument("--scratch", type=Path, help="a folder that keeps the datasets")
    parser.add_argument("--backends", nargs="+", default=["pyav"], help="for loader")
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with ExitStack() as stack:
        options.scratch = options.scratch or Path(
            stack.enter_context(tempfile.TemporaryDirectory())
        )
        parts[options.part](options, stack)


if __name__ == "__main__":
    main()
