"""`inspect`, which must agree with `encode`."""

import shlex
import subprocess
import sys

import numpy as np
import pytest
from omegaconf import OmegaConf

import builders
import latentcache as lc
from builders import TOP, WRIST, episodes
from support import DATA, edit_json, edit_parquet
from writers import write_folder, write_robomimic


def set_column(root, number, name, values):
    def change(table):
        return table.set_column(table.column_names.index(name), name, [values])

    edit_parquet(builders.data_file(root, number), change)


def follow_the_advice(cli, printed, factory):
    """With a light encoder in place of the backbone."""
    words = shlex.split(printed.out.splitlines()[-1])
    words[words.index("--encoder") + 1] = factory
    return cli(*words[1:], "--json")


@pytest.mark.heavy
def test_it_reports_what_the_upstream_reader_sees_and_imports_no_torch():
    source = DATA / "upstream/lerobot_v3_video"
    expected = np.load(source.with_suffix(".expected.npz"))

    found = lc.inspect(source, deep=True, progress=False)

    assert (found.format, found.version, found.episodes, found.frames) == (
        "lerobot",
        "v3.0",
        6,
        299,
    )
    assert (found.fps, found.measured_fps, found.lengths) == (10, 10, [30, 42, 90])
    assert found.cameras == {TOP: [[96, 96]], WRIST: [[64, 96]]}
    assert found.tasks == dict.fromkeys(expected["tasks"].tolist(), 3)
    low, high = expected["action"].min(), expected["action"].max()
    assert found.columns["action"] == {"dtype": "float32", "shape": [2], "min": low, "max": high}
    assert (found.ok, found.cache_bytes["4x4"]) == (True, 2 * 299 * 12_288)
    [warning] = found.warnings
    assert "nothing moves, in episode 5: longest in frames 18-37" in warning
    assert np.ptp(expected["state"][-20:], axis=0).max() < 1
    program = (
        "import sys; from latentcache.cli import run\n"
        "codes = [run(['inspect', source, '--deep']) for source in sys.argv[1:]]\n"
        "sys.exit(any(codes) or 'torch' in sys.modules)"
    )
    sources = filter(lambda path: path.is_dir(), (DATA / "upstream").iterdir())
    subprocess.run([sys.executable, "-c", program, *sources], check=True, capture_output=True)


def test_every_fault_is_named_and_the_advised_command_gets_past_them(
    tmp_path, cli, factory, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    source = builders.write_lerobot(
        tmp_path / "it's $HOME", episodes(4, 4, 4), cameras=(TOP, WRIST)
    )
    builders.video_file(source, 0).unlink()
    builders.write_video(builders.video_file(source, 1), builders.stamped(range(3)))
    for number in range(3):
        builders.video_file(source, number, WRIST).write_bytes(b"")

    printed = cli("inspect", source)

    assert printed.code == cli("encode", source, "c", "--encoder", factory).code == 1
    assert f"Episode 0: camera {TOP}: a file is missing (videos/" in printed.out
    assert f"Episode 1: camera {TOP}: it has 3 frames for 4 rows. Fetch it again" in printed.out
    done = follow_the_advice(cli, printed, factory).json()
    assert (done["encoded"], done["keys"]) == (1, [f"blocks/{TOP}"])
    assert cli("inspect", source, "--episodes", "2:", "--cameras", "top").code == 0


@pytest.mark.parametrize(("lost", "ending"), [(range(7), f"--cameras {TOP}"), ([7], "--skip-bad")])
def test_the_advice_drops_a_camera_or_episodes_whichever_loses_less(lost, ending, tmp_path):
    made = episodes(*[2] * 8)
    made[1].frames = made[0].frames
    source = builders.write_lerobot(tmp_path / "data", made, cameras=(TOP, WRIST))
    for number in lost:
        builders.video_file(source, number, WRIST).unlink()

    found = lc.inspect(source, deep=True)

    assert found.command.endswith(f"dinov2-small {ending}")
    assert any("same frames are in episodes 0-1" in line for line in found.warnings)


def test_the_advice_keeps_options_and_turns_libero_upright(tmp_path, cli, factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = episodes(2, 2, 2)
    source = write_robomimic(tmp_path / "a.hdf5", made, libero="lift", masks={"valid": [1]})

    printed = cli("inspect", source, "--source-arg", "task=lift; ls", "--episodes", "valid")
    assert (printed.code, follow_the_advice(cli, printed, factory).code) == (0, 0)

    cache = lc.open("cache")
    assert builders.read_stamps(cache.read("blocks/agentview_rgb", 1)) == made[1].stamps
    assert (cache.episodes, cache.task(1)) == ([1], "lift; ls")


def test_hydra_configs_give_the_same_result_as_dicts_and_lists(tmp_path):
    source = write_robomimic(tmp_path / "a.hdf5", episodes(2, 2, 2))
    options = {"source_args": {"fps": 5}, "cameras": ["agentview_rgb"], "episodes": [0, 2]}

    found = lc.inspect(source, **OmegaConf.create(options), progress=False)

    assert found == lc.inspect(source, **options, progress=False)
    assert found.command.endswith("--source-arg fps=5 --cameras agentview_rgb --episodes 0,2")


def test_a_label_file_gets_a_prompt_and_a_dataset_without_frames_no_command(tmp_path, dataset, cli):
    samples = [s | {"metadata": {"author": "x", **s["metadata"]}} for s in builders.samples(3)]
    labels = builders.write_labels(tmp_path / "train.json", samples)
    edit_json(dataset / "meta/info.json", lambda info: info.update(features={}))

    assert lc.inspect(labels).command.endswith("--prompt '{goal}'")
    printed = cli("inspect", dataset)
    assert (printed.code, printed.out.splitlines()[-1]) == (1, "Nothing can be encoded as it is.")


@pytest.mark.parametrize("tick", [0.04, 40, 40_000_000], ids=["s", "ms", "ns"])
def test_odd_columns_and_clocks_are_warnings(tick, tmp_path):
    made = episodes(6, 6, 6, 6)
    for each in made:
        each.action[:, 1] = 7
    made[3].action[2:4, 0] = np.nan
    source = builders.write_lerobot(tmp_path / "data", made)
    for number, ticks in enumerate([range(6), [0, 1, 2, 6, 7, 8], [0, 1, 3, 2, 3, 4], range(6)]):
        set_column(source, number, "timestamp", np.array(ticks) * tick)

    found = lc.inspect(source)

    assert (found.ok, found.measured_fps) == (True, 25)
    starts = [
        "The times within a row differ: timestamp and observation.images.top by up to 0.153 s",
        "timestamp has gaps in episodes 1-2, of up to 0.16 s.",
        "Its timestamps run at 25 fps, and it states 30.",
        "timestamp stands still or runs backwards in episode 2.",
        "action has NaN or infinity in 2 rows of episode 3.",
        "Constant: action (element 1).",
    ]
    assert [
        line[: len(start)] for line, start in zip(found.warnings, starts, strict=True)
    ] == starts


def test_deep_finds_black_and_frozen_cameras_duplicates_and_damage(tmp_path):
    made = episodes(*[20] * 6)
    made[0].frames[5:8] = 0
    made[1].frames[6:] = made[1].frames[6]
    made[3].frames = made[2].frames
    made[5].frames = np.random.default_rng(0).integers(0, 256, made[5].frames.shape, np.uint8)
    source = write_folder(tmp_path / "data", made, "top/{episode}.mp4")
    content = bytearray((source / "top/5.mp4").read_bytes())
    content[4500:7500] = bytes(3000)
    (source / "top/5.mp4").write_bytes(content)

    quick, deep = (lc.inspect(source, deep=deep) for deep in (False, True))

    assert (quick.ok, quick.warnings) == (True, [])
    assert [line.partition(". ")[0] for line in deep.warnings] == [
        "top is black in 3 frames of episode 0",
        "top is frozen, or nothing moves, in episode 1: longest in frames 6-19 of episode 1",
        "The same frames are in episodes 2-3",
    ]
    assert (deep.bad, "does not decode" in deep.problems[0]) == ([5], True)


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["\x1b]0;owned\x07", "top\nProblems: none", "\u202etop"])
def test_names_and_tasks_stay_text_in_the_terminal_and_the_command(name, tmp_path, cli):
    source = builders.write_hdf5(tmp_path / f"{name}.h5", episodes(2, task=name), cameras=(name,))

    printed = cli("inspect", source).out

    assert printed.replace("\n", "").isprintable() and "\nProblems" not in printed
    echo = ["bash", "-c", f'latentcache() {{ printf %s "$2"; }}; {printed.splitlines()[-1]}']
    assert subprocess.run(echo, capture_output=True, text=True).stdout == str(source)
