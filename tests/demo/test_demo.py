import pytest
from PIL import Image

from latentcache.demo import run_demo


@pytest.mark.heavy
def test_a_short_demo_runs_every_stage(tmp_path):
    lines = []

    result = run_demo(
        tmp_path,
        device="cpu",
        say=lines.append,
        episodes=8,
        steps=20,
        trials=2,
        timing_seconds=0.01,
    )

    assert [line[:3] for line in lines if not line.startswith(" ")] == [
        f"{n}/6" for n in range(1, 7)
    ]
    assert Image.open(result.picture).width > 300


@pytest.mark.slow
def test_the_whole_demo_learns_the_task(cli, tmp_path):
    result = cli("demo", tmp_path, "--json").json()

    assert result["successes"] >= 30 and result["random_successes"] <= 10
