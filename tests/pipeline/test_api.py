"""`lc.encode` from the outside: its options, the command that it records, and its log."""

import json
import logging
import subprocess
import sys

import pytest
from omegaconf import OmegaConf

import latentcache as lc
from support import AT_SCALE, blocks, contents, encode


def test_hydra_configs_give_the_same_cache_as_dicts_and_lists(source, tmp_path):
    options = {
        "args": {"pause": 0},
        "cameras": ["top"],
        "episodes": [0, 2],
        "size": [32, 48],
        "source_args": {},
    }
    encode(source, tmp_path / "plain", AT_SCALE, **options)

    encode(source, tmp_path / "hydra", AT_SCALE, **OmegaConf.create(options))

    assert contents(tmp_path / "hydra") == contents(tmp_path / "plain")
    assert encode(source, tmp_path / "hydra", AT_SCALE, **options).encoded == 0


def test_an_interrupted_job_records_its_options_as_flags(source, cache):
    def interrupted(pixels):
        if len(pixels) > 2:
            raise KeyboardInterrupt
        return blocks(pixels)

    options = {"threads": 1, "device": "cpu", "batch_size": 4, "prune": True, "skip_bad": True}
    options |= {"episodes": iter([2, 0]), "cameras": "top", "kind": "frames", "fit": "pad"}
    with pytest.raises(KeyboardInterrupt):
        encode(source, cache, interrupted, size=32, **options)

    [record] = (json.loads(path.read_text()) for path in cache.glob("jobs/*.json"))
    assert record["command"][:4] == ["latentcache", "encode", str(source), None]
    assert " ".join(record["command"][4:]) == (
        "--encoder interrupted --as blocks --cameras top --size 32x32 --fit pad --kind frames "
        "--episodes 0,2 --skip-bad --prune --batch-size 4 --device cpu --threads 1"
    )


def test_no_episodes_are_not_taken_for_all_of_them(source, cache):
    encode(source, cache)

    with pytest.raises(lc.NotFoundError, match="no episodes in that selection"):
        encode(source, cache, episodes=[])


def test_the_steps_of_a_build_are_logged(source, cache, caplog):
    with caplog.at_level(logging.INFO, "latentcache.pipeline"):
        encode(source, cache, device="cpu")

    steps = [r.getMessage() for r in caplog.records if r.name.startswith("latentcache.pipeline")]
    assert steps[0] == "The source has 7 episodes."
    assert steps[1] == "The encoder blocks runs on cpu."
    assert "Planning again, because the tasks have been run." in steps
    assert steps[-1] == "Published version 1."


@pytest.mark.heavy
def test_a_process_that_only_sends_calls_to_workers_does_not_import_torch():
    program = "import sys, latentcache.pipeline.api, latentcache.pipeline.executors.processes; "

    subprocess.run(
        [sys.executable, "-c", program + "assert 'torch' not in sys.modules"], check=True
    )
