"""Times the quick commands from start to exit, and compares them with `import torch`.

The cache has the size of PushT.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import latentcache as lc
from benchmarks.compare import print_table, take_turns, timed
from benchmarks.datasets import reference_latents


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        cache = Path(folder, "cache")
        lc.import_latents(reference_latents(Path(folder, "flat")), cache, format="flat-npy")
        commands = {
            "`import torch`": ["-c", "import torch"],
            "`latentcache --help`": ["-m", "latentcache", "--help"],
            "`latentcache status`": ["-m", "latentcache", "status", str(cache)],
            "`lc.open`": ["-c", f"import latentcache as lc; lc.open({str(cache)!r}).keys()"],
        }

        def seconds(words: list[str]) -> float:
            command = [sys.executable, *words]
            return timed(lambda: subprocess.run(command, check=True, capture_output=True))

        results = take_turns({name: lambda w=w: seconds(w) for name, w in commands.items()}, 11)
        print_table(results, "`import torch`", "seconds", ".2f", inverse=True)


if __name__ == "__main__":
    main()
