"""Runs the tests marked `cuda` and the GPU benchmark on the first GPU, and saves what they print.

It installs and downloads nothing. It takes latentcache from this checkout, and every other package
from the Python that runs it. A step that takes too long is stopped, so the whole takes under eight
minutes.
"""

import argparse
import os
import platform
import re
import subprocess
import sys
import threading
import time
import tomllib
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SECONDS_IN_ALL, SECONDS_FOR_TESTS = 460, 200


def missing_packages() -> list[str]:
    """Return the packages that the tests need, and that this Python does not have."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    names = [re.split(r"[^\w-]", requirement)[0] for requirement in project["dependencies"]]
    needed = [*names, "hypothesis", "pytest"]
    return [name for name in needed if not any(metadata.distributions(name=name))]


def cuda_test_files() -> list[str]:
    """Return the files with tests marked `cuda`. The others may import what is not installed."""
    files = sorted(ROOT.glob("tests/**/test_*.py"))
    marked = (file for file in files if re.search(r"mark\.cuda|needs_cuda", file.read_text()))
    return [str(file.relative_to(ROOT)) for file in marked]


def run_step(arguments: list[str], seconds: float, say: Callable[[str], None]) -> str:
    """Run Python with `arguments`, pass each line that it prints to `say`, and return a verdict."""
    paths = filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"}
    # With several GPUs, every `encode` would spend seconds on starting a worker for each.
    environment["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    started = time.monotonic()
    with subprocess.Popen(
        [sys.executable, "-u", *arguments],
        cwd=ROOT,
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        timer = threading.Timer(seconds, process.kill)
        timer.daemon = True
        timer.start()
        for line in process.stdout:
            say(line.rstrip())
    timer.cancel()
    took = time.monotonic() - started
    if process.returncode == 0:
        return f"passed in {took:.0f} s"
    return f"{'was stopped' if took >= seconds else 'failed'} after {took:.0f} s"


def main() -> None:
    deadline = time.monotonic() + SECONDS_IN_ALL
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, default="gpu-check.txt", help="the file to write")
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="run the tests on a simulated GPU, and a small benchmark on the CPU",
    )
    options = parser.parse_args()
    if missing := missing_packages():
        sys.exit(
            f"Nothing was checked, as {sys.executable} lacks {' '.join(missing)}. Install them, "
            "add a folder that has them to PYTHONPATH, or use another Python."
        )
    import torch

    tests = ["-m", "pytest", "-v", "-m", "cuda", "--tb=short", "--continue-on-collection-errors"]
    benchmark = ["-m", "benchmarks.gpu"]
    if options.rehearse:
        device = "A rehearsal without a GPU"
        benchmark += ["--device=cpu", "--precision=float32", "--episodes=2", "--length=4"]
        benchmark += ["--rounds=1"]
    elif torch.cuda.is_available():
        device = f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"
        tests += ["--real-cuda"]
        benchmark += ["--episodes=32", "--rounds=2"]
    else:
        sys.exit(
            f"Nothing was checked, as torch {torch.__version__} in {sys.executable} sees no GPU. "
            "Use a machine with one, and a CUDA build of torch. To try this command without a "
            "GPU, pass --rehearse."
        )

    with options.out.open("w", encoding="utf-8") as results:

        def say(line: str) -> None:
            for stream in (sys.stdout, results):
                print(line, file=stream, flush=True)

        say(f"{device}, torch {torch.__version__}, Python {platform.python_version()}")
        verdicts = {"tests": run_step(tests + cuda_test_files(), SECONDS_FOR_TESTS, say)}
        verdicts["benchmark"] = run_step(benchmark, deadline - time.monotonic(), say)
        say("")
        for step, verdict in verdicts.items():
            say(f"The {step} {verdict}.")
    print(f"The results are in {options.out}.")
    sys.exit(0 if all(verdict.startswith("passed") for verdict in verdicts.values()) else 1)


if __name__ == "__main__":
    main()
