import json

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import builders
import latentcache as lc
import models
from builders import TOP, WRIST, episode, episodes, write_lerobot
from support import encode_wan, export, tree


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def load(out, name, camera=TOP):
    return torch.load(out / "latents/chunk-000" / camera / f"{name}.pth", weights_only=True)


def decode(file):
    with av.open(str(file)) as container:
        frames = list(container.decode(video=0))
    return np.stack([f.to_ndarray(format="rgb24") for f in frames]), [f.time for f in frames]


def test_each_camera_and_segment_gets_a_file_with_every_field(tmp_path, cache, out, wan):
    made = [
        episode(0, 9),
        episode(1, 105, segments=[(20, 101, "lift the red cube"), (0, 9, "pull")]),
    ]
    source = write_lerobot(tmp_path / "data", made, codec="png", cameras=(TOP, WRIST))
    encode_wan(source, cache, wan, size="32x64", stride=2)

    export(cache, out, "lingbot-va")

    names = ["episode_000000_0_9", "episode_000001_0_9", "episode_000001_20_101"]
    assert sorted(out.glob("latents/*/*/*")) == [
        out / "latents/chunk-000" / camera / f"{name}.pth"
        for camera in (TOP, WRIST)
        for name in names
    ]
    saved = load(out, names[2], WRIST)
    latent, text = saved.pop("latent"), saved.pop("text_emb")
    assert saved == {
        "latent_num_frames": 11,
        "latent_height": 2,
        "latent_width": 4,
        "video_num_frames": 41,
        "video_height": 32,
        "video_width": 48,
        "text": "lift the red cube",
        "frame_ids": list(range(20, 101, 2)),
        "start_frame": 20,
        "end_frame": 101,
        "fps": 15,
        "ori_fps": 30,
    }
    expected = models.wan_latents(wan, made[1].frames[20:101:2], (32, 64))
    torch.testing.assert_close(latent, expected.permute(0, 2, 3, 1).reshape(-1, 48).bfloat16())
    torch.testing.assert_close(text, models.wan_text(wan, "lift the red cube").bfloat16())
    assert text[:5].all() and not text[5:].any()
    empty = torch.load(out / "empty_emb.pt", weights_only=True)
    torch.testing.assert_close(empty, models.wan_text(wan, "").bfloat16())
    # The loader's choice of actions: latent j gets the 4 * stride that lead up to it.
    actions = np.array(pq.read_table(builders.data_file(out, 1))["action"].to_pylist())[20:101, 0]
    chosen = np.r_[np.zeros(8), actions[saved["frame_ids"][0] - 20 :]][: 11 * 8].reshape(11, 8)
    assert (chosen[1:, -1] + 1 - 100).tolist() == saved["frame_ids"][4::4]


def test_238_frames_at_stride_2_give_the_released_shape(tmp_path, cache, out, wan):
    encode_wan(write_lerobot(tmp_path / "data", episodes(238)), cache, wan, size=256, stride=2)

    export(cache, out, "lingbot-va")

    saved = load(out, "episode_000000_0_238")
    assert (len(saved["frame_ids"]), saved["latent_num_frames"]) == (117, 30)
    assert saved["latent"].shape == (7680, 48)


@pytest.mark.parametrize(
    "options",
    [
        {"version": "v3.0", "codec": "libsvtav1"},
        {"version": "v3.0"},
        {"version": "v3.0", "joined": False},
        {"version": "v3.0", "codec": "png"},
        {"version": "v2.0"},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_the_copy_is_a_renumbered_v21_dataset_with_the_same_pixels(options, tmp_path, cache, wan):
    made = [episode(n, 7 + n, size=(64, 64), task=f"tâche {n % 2}") for n in range(4)]
    source, out = write_lerobot(tmp_path / "data", made, **options), tmp_path / "out"
    encode_wan(source, cache, wan, episodes=[1, 2, 3])

    export(cache, out, "lingbot-va")

    info = json.loads((out / "meta/info.json").read_text())
    assert (info["codebase_version"], info["total_episodes"], info["total_frames"]) == (
        "v2.1",
        3,
        27,
    )
    assert list(out.rglob("info.json")) == [out / "meta/info.json"]
    tasks = [row["task"] for row in lines(out / "meta/tasks.jsonl")]
    assert tasks == ["tâche 0", "tâche 1"]
    records, stats = lines(out / "meta/episodes.jsonl"), lines(out / "meta/episodes_stats.jsonl")
    for number, own in enumerate(made[1:]):
        pixels, times = decode(builders.video_file(out, number))
        assert builders.read_stamps(builders.block_means(pixels)) == own.stamps
        table = pq.read_table(builders.data_file(out, number)).to_pydict()
        np.testing.assert_allclose(times, table["timestamp"], atol=1e-6)
        assert [action[0] for action in table["action"]] == own.stamps
        assert set(table["episode_index"]) == {number} and tasks[table["task_index"][0]] == own.task
        whole = {"start_frame": 0, "end_frame": len(pixels), "action_text": own.task}
        assert records[number]["action_config"] == [whole]
        assert stats[number]["stats"]["action"]["max"][0] == own.stamps[-1]
        assert np.shape(stats[number]["stats"][TOP]["mean"]) == (3, 1, 1)
    encode_wan(out, tmp_path / "again", wan)
    assert (
        lc.open(tmp_path / "again").read("wan/top", 1) == lc.open(cache).read("wan/top", 2)
    ).all()
    assert export(cache, out, "lingbot-va").written == []


def test_an_export_into_its_v21_source_completes_it_and_stales_nothing(tmp_path, cache, wan):
    made = [episode(0, 9), episode(1, 12, segments=[(0, 6, "lift"), (6, 12, None)])]
    source = write_lerobot(tmp_path / "data", made)
    encode_wan(source, cache, wan)
    before = tree(source)

    export(cache, source, "lingbot-va")

    assert [name for name, data in before.items() if tree(source)[name] != data] == [
        "meta/episodes.jsonl"
    ]
    configs = [record["action_config"] for record in lines(source / "meta/episodes.jsonl")]
    assert [[tuple(s.values()) for s in own] for own in configs] == [
        [(0, 9, "push")],
        [(0, 6, "lift"), (6, 12, "push")],
    ]
    assert len(lines(source / "meta/episodes_stats.jsonl")) == 2
    assert lc.status(cache).ok and not encode_wan(source, cache, wan).published

    made[1].segments = [(2, 12, "lift")]
    write_lerobot(source, made)
    (mine := source / "latents" / "notes.txt").write_text("mine")
    encode_wan(source, cache, wan)
    outcome = export(cache, source, "lingbot-va")
    assert [name[-8:] for name in outcome.removed] == ["_0_6.pth", "6_12.pth"]
    assert len(list(source.glob("latents/*/*/*"))) == 2 and mine.exists()
    assert (source / "empty_emb.pt").exists()


def test_a_copy_that_becomes_a_source_keeps_its_data(dataset, cache, out, wan, tmp_path):
    encode_wan(dataset, cache, wan)
    export(cache, out, "lingbot-va")
    before = {name: data for name, data in tree(out).items() if not name.startswith(".")}
    encode_wan(out, tmp_path / "second", wan)

    export(tmp_path / "second", out, "lingbot-va")

    assert before.items() <= tree(out).items()


def test_a_segment_too_short_to_train_on_is_named_and_can_be_skipped(tmp_path, cache, out, wan):
    made = [episode(0, 20, segments=[(0, 8, "push"), (8, 20, "lift")])]
    encode_wan(write_lerobot(tmp_path / "data", made), cache, wan, stride=2)

    with pytest.raises(lc.CacheError, match="episode 0, 0 to 8: it has under 5 frames at stride 2"):
        export(cache, out, "lingbot-va")
    with pytest.warns(lc.LatentCacheWarning, match="Skipping 1 segment"):
        export(cache, out, "lingbot-va", skip_bad=True)

    [record] = lines(out / "meta/episodes.jsonl")
    assert [segment["start_frame"] for segment in record["action_config"]] == [8]


def test_what_the_trainer_cannot_take_is_refused(dataset, cache, out, wan, tmp_path):
    encode_wan(dataset, cache, wan, size=48, name="odd")
    encode_wan(dataset, cache, wan, clip_frames=5, name="windows")
    other = write_lerobot(tmp_path / "other", episodes(3))

    with pytest.raises(lc.UsageError, match="Choose with --stream"):
        export(cache, out, "lingbot-va")
    with pytest.raises(lc.CacheError, match="multiples of 32.*48x48.*episodes 0-3"):
        export(cache, out, "lingbot-va", streams="odd")
    with pytest.raises(lc.UsageError, match="would lose its segments"):
        export(cache, dataset, "lingbot-va", streams="windows")
    for folder in (other, write_lerobot(tmp_path / "v3", episodes(3), "v3.0")):
        with pytest.raises(lc.UsageError, match="would overwrite.*info.json"):
            export(cache, folder, "lingbot-va", streams="windows/top")
    with pytest.raises(lc.UsageError, match="belongs to a dataset"):
        export(cache, other, "lingbot-va", streams="windows", replace=True)


def test_a_filled_in_segment_follows_its_task_until_the_user_edits_it(dataset, cache, wan):
    def texts_after(file, old, new):
        (dataset / file).write_text((dataset / file).read_text().replace(old, new))
        encode_wan(dataset, cache, wan)
        export(cache, dataset, "lingbot-va")
        [segment] = lines(dataset / "meta/episodes.jsonl")[0]["action_config"]
        return segment["action_text"], load(dataset, "episode_000000_0_5")["text"]

    assert texts_after("meta/tasks.jsonl", "push", "pull") == ("pull", "pull")
    assert texts_after("meta/tasks.jsonl", "pull", "lift") == ("lift", "lift")
    assert texts_after("meta/episodes.jsonl", "lift", "open") == ("open", "open")
    assert texts_after("meta/tasks.jsonl", "lift", "close") == ("open", "open")


def test_another_scripts_latents_are_never_left_beside_ours(dataset, cache, wan):
    theirs = dataset / "latents/chunk-000" / WRIST / "episode_000000_0_5.pth"
    theirs.parent.mkdir(parents=True)
    theirs.write_text("theirs")
    encode_wan(dataset, cache, wan)

    with pytest.raises(lc.UsageError, match="would mix"):
        export(cache, dataset, "lingbot-va")
    assert list(dataset.glob("latents/*/*/*")) == [theirs]
    export(cache, dataset, "lingbot-va", replace=True)
    assert not theirs.parent.exists()


def test_a_source_that_lacks_files_gets_a_copy_only(dataset, cache, wan):
    encode_wan(dataset, cache, wan, episodes=[0])
    builders.video_file(dataset, 2).unlink()

    with pytest.raises(lc.UsageError, match="lacks some of its files"):
        export(cache, dataset, "lingbot-va")
