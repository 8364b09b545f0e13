"""`hf://` sources, against a stand-in for the Hub."""

import shlex
import shutil

import pytest
from huggingface_hub import constants

import builders
import latentcache as lc
from builders import TOP, WRIST, episodes
from hub import NAME, Hub, point_client_at, serving
from support import DATA, encode, stamps
from writers import with_actions, write_aloha, write_folder

ADDRESS = f"hf://{NAME}"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(Hub()) as server:
        point_client_at(server.url, monkeypatch)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub cache"))
        yield server


def write(root, made):
    return builders.write_lerobot(root, made, cameras=(TOP, WRIST))


def test_only_the_cameras_and_episodes_asked_for_are_fetched(hub, tmp_path, cache, monkeypatch):
    made = episodes(3, 4, 5, 6)
    hub.push(write(tmp_path / "upstream", made))

    encode(ADDRESS, cache, cameras="wrist", episodes="1,3")

    assert hub.data_served() == [
        f"{folder}/episode_00000{number}.{suffix}"
        for folder, suffix in (("data/chunk-000", "parquet"), (f"videos/chunk-000/{WRIST}", "mp4"))
        for number in (1, 3)
    ]
    assert stamps(cache, "blocks/wrist") == {n: made[n].stamps for n in (1, 3)}
    hub.served.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert encode(ADDRESS, cache, cameras="wrist", episodes="1,3").reused == 2
    assert (hub.served, lc.status(cache).ok) == ([], True)
    with pytest.raises(lc.SourceError, match=f"Hub did not serve {ADDRESS}"):
        encode(ADDRESS, cache, cameras="wrist")


def test_a_v3_dataset_in_a_folder_gives_only_the_files_that_hold_the_episode(hub, cache):
    hub.push(DATA / "upstream")

    encode(f"hf://datasets/{NAME}@main/lerobot_v3_video", cache, cameras="top", episodes=2)

    assert hub.data_served() == [
        "lerobot_v3_video/data/chunk-000/file-000.parquet",
        f"lerobot_v3_video/videos/{TOP}/chunk-000/file-001.mp4",
    ]
    assert lc.open(cache).length(2) == 90


def test_a_later_commit_is_checked_for_all_that_the_cache_holds(hub, tmp_path, cache, cli):
    made = episodes(3, 3, 3)
    first = hub.push(write(tmp_path / "upstream", made))
    encode(ADDRESS, cache, cameras="top", episodes="0:2")
    made[0].frames = builders.stamped([7, 8, 9])
    hub.push(write(tmp_path / "upstream", made))

    assert f"give --source {ADDRESS}" in cli("status", cache).out
    assert cli("status", cache, "--source", f"{ADDRESS}@{first}").code == 0
    assert cli("status", cache, "--source", ADDRESS).code == 1
    assert hub.data_served() == [f"videos/chunk-000/{TOP}/episode_000000.mp4"]
    with pytest.warns(lc.LatentCacheWarning, match="episode 0"):
        encode(ADDRESS, cache, cameras="top", episodes=2)
    with pytest.raises(lc.NotFoundError, match="withdrawn"):
        lc.open(cache).read("blocks/top", 0)


def test_aloha_files_are_fetched_by_episode_and_other_formats_whole(hub, tmp_path, cache):
    made = episodes(2, 2, 2)
    write_aloha(tmp_path / "upstream/aloha", made)
    builders.write_hdf5(tmp_path / "upstream/flat.h5", made)
    hub.push(tmp_path / "upstream")

    encode(f"{ADDRESS}/aloha", cache, episodes=1)
    encode(f"{ADDRESS}/flat.h5", tmp_path / "flat", episodes=1)

    assert hub.data_served() == ["aloha/episode_1.hdf5", "flat.h5"]
    assert stamps(cache, "blocks/cam_high") == {1: made[1].stamps}


def test_aloha_episodes_are_the_commits_and_not_those_that_were_fetched(hub, tmp_path, cache):
    hub.push(write_aloha(tmp_path / "upstream", episodes(2, 2, 2)))
    encode(ADDRESS, cache, episodes="0:2")
    encode(ADDRESS, tmp_path / "validation", episodes=2)
    assert lc.status(cache).ok

    shutil.rmtree(constants.HF_HUB_CACHE)
    encode(ADDRESS, tmp_path / "validation", episodes=2)
    assert lc.status(cache).ok
    encode(ADDRESS, cache, episodes=2, prune=True)
    assert lc.open(cache).episodes == [0, 1, 2]

    hub.push(write_aloha(tmp_path / "upstream", episodes(2, 2, 2, 2)))
    assert lc.status(cache, source=ADDRESS).problems == ["The source has gained episode 3."]
    assert "episode_3.hdf5" not in hub.data_served()


def test_a_file_comes_with_those_that_are_read_beside_it(hub, tmp_path, cache):
    made, root = episodes(2, 2), tmp_path / "upstream"
    builders.write_frames_npy(root / "npy", made)
    builders.write_labels(root / "beliefs/labels.json", builders.samples(2))
    with_actions(write_folder(root, made, "clip{episode}.mp4"), made, "clip{episode}.npz")
    hub.push(root)

    found = [
        lc.inspect(f"{ADDRESS}/{name}", progress=False)
        for name in ("npy/frames.npy", "beliefs/labels.json", "clip1.mp4")
    ]

    assert [(each.ok, min(each.columns)) for each in found] == [
        (True, "actions"),
        (True, "tta"),
        (True, "action"),
    ]
    assert not [name for name in hub.data_served() if name.startswith("clip0")]


def test_a_camera_that_a_later_commit_lacks_does_not_block_the_others(hub, tmp_path, cache):
    made = episodes(2, 3)
    hub.push(write(tmp_path / "upstream", made))
    encode(ADDRESS, cache, cameras="top")
    hub.push(builders.write_lerobot(tmp_path / "later", made, cameras=(WRIST,)))

    encode(ADDRESS, cache, cameras="wrist")

    assert stamps(cache, "blocks/wrist") == {n: made[n].stamps for n in (0, 1)}


def test_inspect_fetches_a_few_episodes_and_advises_on_all(hub, tmp_path, cli):
    hub.push(write(tmp_path / "upstream", episodes(*[2] * 5)))

    found = cli("inspect", ADDRESS, "--json").json()

    assert (found["ok"], found["episodes"], found["inspected"]) == (True, 5, 3)
    assert {name.split("_")[1][:6] for name in hub.data_served()} == {"000000", "000001", "000002"}
    assert found["cache_bytes"]["cls"] == 5 * 2 * 2 * 768
    assert shlex.split(found["command"])[2] == ADDRESS


@pytest.mark.parametrize(
    ("address", "code", "message"),
    [
        ("hf://lab/other", 1, "did not serve hf://lab/other"),
        (f"{ADDRESS}@v9", 1, "did not serve"),
        (f"{ADDRESS}/nowhere", 1, "There is nothing at"),
        ("hf://lab", 2, "Write hf://OWNER/NAME"),
        (f"{ADDRESS}/../other", 2, "Write hf://OWNER/NAME"),
    ],
)
def test_a_wrong_address_is_explained(address, code, message, hub, dataset, cli):
    hub.push(dataset)

    result = cli("inspect", address)

    assert (result.code, message in result.err) == (code, True)


@pytest.fixture
def grown(hub, tmp_path, cache, monkeypatch):
    """The Hub, after its dataset has gained a third episode that the cache does not have."""
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    hub.push(write(tmp_path / "upstream", episodes(3, 3)))
    encode(ADDRESS, cache, cameras="top")
    hub.push(write(tmp_path / "upstream", episodes(3, 3, 3)))
    return hub


@pytest.mark.parametrize("status", [401, 429, 503])
def test_a_failing_hub_is_never_taken_for_an_unchanged_dataset(grown, cache, status):
    grown.failures = [status] * 100

    with pytest.raises(lc.SourceError, match=f"(?s)Hub did not serve.*{status}.*HF_HUB_OFFLINE"):
        encode(ADDRESS, cache, cameras="top")

    assert (len(grown.failures) == 99) == (status == 401)  # Only a refusal is not tried again.


@pytest.mark.parametrize("failures", [[429], [503, 502], [None, 503]])
def test_a_hub_that_recovers_gives_the_newest_commit(grown, cache, failures):
    grown.failures = list(failures)

    assert encode(ADDRESS, cache, cameras="top").encoded == 1


def test_without_a_connection_the_earlier_copy_is_used_with_a_warning(grown, cache):
    grown.shutdown()
    grown.server_close()

    with pytest.warns(lc.LatentCacheWarning, match="cannot be reached.*may be out of date"):
        assert encode(ADDRESS, cache, cameras="top").reused == 2


@pytest.mark.parametrize(
    ("revision", "written"),
    [("refs/pr/3", "refs/pr/3"), ("refs/pr/3", "refs%2Fpr%2F3"), ("fix/arm", "fix%2Farm")],
)
def test_a_revision_may_have_slashes(hub, tmp_path, cache, revision, written):
    write(tmp_path / "proposed/pick", episodes(3, 4))
    hub.refs[revision] = hub.push(tmp_path / "proposed")
    hub.push(write(tmp_path / "upstream", episodes(3)))

    assert encode(f"{ADDRESS}@{written}/pick", cache, cameras="top").encoded == 2
    assert lc.status(cache, source=lc.status(cache).source["hub"]).ok


def test_a_lerobot_tag_that_holds_other_data_than_main_is_named(hub, tmp_path, cache):
    hub.refs["v2.1"] = hub.push(write(tmp_path / "upstream", episodes(3)))
    (tmp_path / "upstream/README.md").write_text("A card changes no data.")
    hub.push(tmp_path / "upstream")
    encode(ADDRESS, cache, cameras="top")
    hub.push(write(tmp_path / "upstream", episodes(3, 4)))

    with pytest.warns(lc.LatentCacheWarning, match=f"LeRobot reads its tag v2.1.*{ADDRESS}@v2.1"):
        assert encode(ADDRESS, cache, cameras="top").encoded == 1
    assert encode(f"{ADDRESS}@v2.1", tmp_path / "tagged", cameras="top").encoded == 1
