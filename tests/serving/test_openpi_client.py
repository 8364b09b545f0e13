"""openpi's own client, in a Python 3.10 environment that `make test-openpi` builds."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

import latentcache as lc
from latentcache.demo import env, run_demo
from served import serving_process

TESTS = Path(__file__).parents[1]


@pytest.mark.peers
@pytest.mark.filterwarnings("ignore::latentcache.LatentCacheWarning")
def test_it_drives_the_demos_simulator_as_the_runner_does(tmp_path, monkeypatch):
    sizes = {"episodes": 8, "steps": 20, "trials": 1, "timing_seconds": 0.01}
    bundle = run_demo(tmp_path, device="cpu", say=print, **sizes).bundle
    runner = lc.load_bundle(bundle, trust_code=True, device="cpu")
    start = env.ReachEnv(2, np.random.default_rng(1))
    expected = env.roll_out(start, lambda frame: runner.step({"frames": frame}), runner.reset)
    monkeypatch.setenv("LATENTCACHE_API_KEY", "secret")

    with serving_process(bundle) as (_, address):
        robot = TESTS.parent / ".venv-openpi/bin/python", TESTS / "peers/openpi_robot.py"
        printed = subprocess.check_output([*robot, env.__file__, *address.split(":")])

    assert np.ptp(expected.paths, axis=1).max() > 0.1
    np.testing.assert_allclose(json.loads(printed), expected.paths, atol=1e-5)
