"""Faults that users of other caches have met, each with the input that showed it."""

import json
import os
import random
import resource
import shutil
import sys
from pathlib import Path

import av
import ml_dtypes
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader

import builders
import latentcache as lc
from builders import TOP, episodes, write_hdf5, write_lerobot
from faults import exit_code, start
from latentcache.bundle import serialization
from support import AT_SCALE, DATA, MADE, blocks, contents, encode, expected_stamps, gather, stamps

needs_proc = pytest.mark.skipif(not Path("/proc/self").exists(), reason="needs /proc")
STALLING = """
import time
from pathlib import Path

from encoders_at_scale import blocks


def load(log):
    '''Whoever gets episode 0 waits until all {others} frames of the others are through.'''
    folder, logging = Path(log).parent, blocks(log)

    def seen():
        lines = " ".join(file.read_text() for file in folder.glob("log-*")).split()
        return [int(line) for line in lines if line != "load"]

    def encode(pixels):
        means, deadline = logging(pixels), time.monotonic() + 120
        while (means[:, :4] == 0).flatten(1).all(1).any() and len(seen()) < 5 + {others}:
            assert time.monotonic() < deadline, "the other worker has stopped too"
            time.sleep(0.01)
        return means

    return encode
"""


def numbered(count):
    """Episodes of two frames, stamped with their number and the next."""
    own = ([number, number + 1] for number in range(count))
    return [builders.Episode(builders.stamped(s), np.float32([s, s]), stamps=s) for s in own]


def mapped_files():
    return {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}


def encode_by_seeded_weights(source, cache):
    """Returns the result, and the sizes of the batches other than the canary's one or two."""
    torch.manual_seed(0)
    module, sizes = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 8, 8), torch.nn.Flatten()), []
    module.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    return encode(source, cache, module, device="cpu"), [size for size in sizes if size > 2]


@pytest.mark.heavy
def test_the_same_weights_in_another_process_encode_nothing(source, cache):
    assert exit_code(start(encode_by_seeded_weights, source, cache)) == 0

    result, batches = encode_by_seeded_weights(source, cache)

    assert (result.encoded, result.reused, result.published, batches) == (0, 7, False, [])


def test_an_eleventh_episode_is_the_only_one_encoded(tmp_path, cache):
    made = episodes(*[3] * 11)
    encode(write_lerobot(tmp_path / "data", made[:10], "v3.0"), cache)

    result = encode(write_lerobot(tmp_path / "data", made, "v3.0"), cache)

    assert (result.reasons, result.frames, result.reused) == ({10: "new"}, 3, 10)
    assert stamps(cache) == expected_stamps(made)


def test_metadata_that_points_past_a_joined_videos_end_is_an_error(tmp_path, cache):
    made = episodes(20, 20)
    source = write_lerobot(tmp_path / "data", made, "v3.0")
    builders.join_videos(next(source.rglob("*.mp4")), [made[0].frames, made[1].frames[:19]], "h264")

    with pytest.raises(lc.SourceError, match=f"1: camera {TOP}: .*19 frames for 20 rows"):
        encode(source, cache)

    assert not cache.exists()


@needs_proc
def test_av1_decodes_without_a_system_ffmpeg(tmp_path, cache, monkeypatch):
    made = episodes(5, 7, size=(64, 64))
    source = write_lerobot(tmp_path / "data", made, "v3.0", codec="libsvtav1")
    monkeypatch.setenv("PATH", "")
    for decoder in ("torchcodec", "torchvision", "decord", "cv2"):
        monkeypatch.setitem(sys.modules, decoder, None)

    encode(source, cache)

    assert stamps(cache) == expected_stamps(made)
    codecs = [Path(file) for file in mapped_files() if "libavcodec" in file or "libdav1d" in file]
    assert {file.parents[1] for file in codecs} == {Path(av.__file__).resolve().parents[1]}


@pytest.mark.parametrize("codec", ["libx264", "libsvtav1"])
def test_v21_and_v30_of_the_same_episodes_give_the_same_latents(codec, tmp_path):
    made = episodes(5, 12, 9, size=(64, 64))

    for version in ("v2.1", "v3.0"):
        source = write_lerobot(tmp_path / version, made, version, codec=codec)
        encode(source, tmp_path / f"cache-{version}", dtype="float32")

    assert contents(tmp_path / "cache-v2.1") == contents(tmp_path / "cache-v3.0")
    assert stamps(tmp_path / "cache-v3.0") == expected_stamps(made)


def test_a_head_trains_without_the_videos_the_encoder_or_a_decoder(
    tmp_path, cache, factory, monkeypatch
):
    made = episodes(16, 16)
    for each in made:
        each.action = np.float32(each.stamps)[:, None] % 2
    encode(write_lerobot(tmp_path / "data", made), cache, factory)
    for folder in ("data/videos", "code"):
        shutil.rmtree(tmp_path / folder)
    monkeypatch.delattr(av, "open")
    samples = lc.open(cache).samples({"z": lc.Window("blocks/top"), "a": lc.Window("action")})
    weights = torch.zeros(192, 1, requires_grad=True)

    for batch in samples.batches(32, epochs=100):
        loss = ((batch["z"].flatten(1) / 255 @ weights - batch["a"]) ** 2).mean()
        weights.data -= 0.01 * torch.autograd.grad(loss, weights)[0]

    assert loss < 0.25 / 10  # The best constant gets 0.25.


def encode_and_watch(source, cache, log):
    """Writes the open files and the resident bytes at each batch of real frames."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    readings = []

    def watching(pixels):
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        files = len(list(Path("/proc/self/fd").iterdir()))
        readings.extend([(files, pages * resource.getpagesize())] * (len(pixels) > 2))
        return blocks(pixels)

    encode(source, cache, watching, batch_size=10, threads=2, device="cpu")
    np.save(log, readings)


@pytest.mark.heavy
@needs_proc
@pytest.mark.parametrize("count", [160, pytest.param(5000, marks=pytest.mark.slow)])
def test_open_files_and_memory_level_off_while_videos_are_decoded(count, tmp_path, cache):
    source = write_lerobot(tmp_path / "data", made := numbered(count))

    assert exit_code(start(encode_and_watch, source, cache, tmp_path / "log.npy")) == 0

    early, *_, late = (part.max(0) for part in np.array_split(np.load(tmp_path / "log.npy"), 4))
    files, memory = late - early
    assert files <= 8 and memory < 16e6
    assert stamps(cache) == expected_stamps(made)


@needs_proc
def test_bfloat16_takes_two_bytes_a_value_and_is_read_through_a_map(source, cache):
    encode(source, cache, lambda pixels: blocks(pixels) * 2.0**100, dtype="bfloat16")
    means = builders.block_means(np.concatenate([each.frames for each in MADE]))
    expected = (means * 2.0**100).astype(ml_dtypes.bfloat16).tobytes()

    samples = lc.open(cache).samples({"z": lc.Window("blocks/top")})
    [batch] = samples.batches(99, shuffle=False, dtype=torch.bfloat16)

    assert batch["z"].view(torch.int16).numpy().tobytes() == expected
    [shard] = [file for file in cache.glob("shards/*/*") if expected in file.read_bytes()]
    assert shard.stat().st_size < 2 * means.size + 8192
    assert str(shard.resolve()) in mapped_files()


@pytest.mark.parametrize("count", [500, pytest.param(20_000, marks=pytest.mark.slow)])
def test_many_short_episodes_make_no_more_files_to_list_or_open_than_a_few(count, tmp_path, cache):
    encode(write_hdf5(tmp_path / "few.h5", numbered(10)), tmp_path / "few")

    encode(write_hdf5(tmp_path / "many.h5", made := numbered(count)), cache)

    assert len(list(cache.rglob("*"))) == len(list((tmp_path / "few").rglob("*"))) < 50
    assert stamps(cache, "blocks/pixels") == expected_stamps(made)


@pytest.mark.heavy
def test_a_worker_does_all_the_other_episodes_while_one_is_stalled(source, cache, tmp_path):
    shutil.copy(AT_SCALE.rpartition(":")[0], tmp_path)
    (tmp_path / "stall.py").write_text(STALLING.format(others=86))
    args = {"log": str(tmp_path / "log")}

    encode(source, cache, f"{tmp_path}/stall.py:load", args=args, workers=2)

    shares = sorted(file.read_text().split()[1:] for file in tmp_path.glob("log-*"))
    assert [list(map(int, share)) for share in shares] == [
        MADE[0].stamps,
        [stamp for each in MADE[1:] for stamp in each.stamps],
    ]
    assert stamps(cache) == expected_stamps(MADE)


def encode_the_second_shard(source, cache):
    result = encode(source, cache, shard="1/2", device="cpu")
    assert (result.encoded, result.waiting, result.published) == (4, 3, False)


@pytest.mark.heavy
def test_a_shard_finishes_while_another_is_stalled(source, cache):
    codes = []

    def stalling(pixels):
        if len(pixels) > 2 and not codes:
            codes.append(exit_code(start(encode_the_second_shard, source, cache)))
        return blocks(pixels)

    result = encode(source, cache, stalling, shard="0/2", device="cpu")

    assert (codes, result.encoded, result.published) == ([0], 3, True)
    assert stamps(cache) == expected_stamps(MADE)


def test_neither_windows_nor_goals_cross_from_one_episode_to_the_next(flat_cache):
    opened, window = flat_cache(1, 3, 10), {"z": lc.Window("latents", range(3))}

    windows = gather(opened.samples(window))["z"][..., 0]
    goals = gather(opened.samples(window | {"goal": lc.Goal("latents")}), epochs=100)

    firsts = [1000, *range(2000, 2008)]
    assert sorted(windows.tolist()) == [[t, t + 1, t + 2] for t in firsts]
    assert set(zip(goals["z"][:, 0, 0], goals["goal"][:, 0], strict=True)) == {
        (t, goal) for t in firsts for goal in range(t + 1, 1003 if t < 2000 else 2010)
    }


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_four_loader_workers_draw_what_none_do_and_each_epoch_draws_anew(flat_cache):
    samples = flat_cache(30, 20).samples({"goal": lc.Goal("latents")})

    def goals(workers, epoch):
        (data := samples.dataset(seed=3)).set_epoch(epoch)
        loader = DataLoader(data, 6, num_workers=workers, collate_fn=data.collate)
        return torch.cat([batch["goal"][:, 0] for batch in loader]).tolist()

    assert goals(4, 0) == goals(0, 0) != goals(0, 1) == goals(4, 1)


def test_ranks_with_their_own_global_seeds_share_one_split_and_its_statistics(
    flat_cache, monkeypatch
):
    path, splits, seen = flat_cache(*[8] * 20).path, set(), []
    monkeypatch.setenv("WORLD_SIZE", "8")

    for rank in range(8):
        monkeypatch.setenv("RANK", str(rank))
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(rank)
        train, val = lc.open(path).split(0.25)
        splits.add((tuple(train.episodes), tuple(val.episodes)))
        samples = train.samples({"a": lc.Window("action")})
        seen += gather(samples, 2, rank=rank, world_size=8)["a"][:, 0].tolist()
        rows = [1000 * episode + t for episode in train.episodes for t in range(8)]
        for stats in (train.stats("action"), val.stats("action")):
            assert (stats.mean[0], stats.std[0]) == pytest.approx((np.mean(rows), np.std(rows)))

    [(training, held_out)] = splits
    assert held_out and sorted(training + held_out) == list(range(20))
    assert sorted(seen) == rows


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)


def ship_latents(lab, frames):
    """A bundle whose action is its latent, which is the frame at 4x6 pixels in 0..255."""
    (lab.repo / "plain.py").write_text(
        "from torch import nn\n"
        "see = lambda: lambda pixels: 255 * pixels.flatten(1)\n"
        "act = nn.Identity\n"
    )
    made = [builders.Episode(frames, np.zeros((len(frames), 72), np.float32))]
    source, cache = write_hdf5(lab.root / "large.h5", made, ("top",)), lab.root / "large"
    encode(source, cache, f"{lab.repo}/plain.py:see", size="4x6", interpolation="bilinear")
    samples = lc.open(cache).samples({"z": lc.Window("blocks/top"), "a": lc.Window("action")})
    ports = {"inputs": ["z"], "target": "a", "build": f"{lab.repo}/plain.py:act"}
    lc.save_bundle(lab.out, torch.nn.Identity(), samples=samples, action_hz=10, **ports)
    return lc.open(cache).read("blocks/top", 0)


def patches(height, width):
    """Two frames of colours that change within each of the 4x6 pixels, so that resizes differ."""
    return noise(2, 12, 16).repeat(height // 12, axis=1).repeat(width // 16, axis=2)


def shrunk(frame):
    small = Image.fromarray(frame).resize((6, 4), Image.Resampling.BILINEAR)
    return np.asarray(small).transpose(2, 0, 1).ravel()


@pytest.mark.filterwarnings("ignore:Preflight. action")  # The policy returns its latent.
def test_a_720p_frame_gets_the_same_latent_from_the_cache_and_the_bundle(lab):
    frames = patches(720, 1280)
    cached = ship_latents(lab, frames)

    live = lab.load().step({"top": frames[1]})

    np.testing.assert_allclose(live, cached[1], rtol=1e-3)  # The documented float16 rounding.
    np.testing.assert_allclose(live, shrunk(frames[1]), atol=1.01)


@pytest.mark.filterwarnings("ignore:Preflight. action")  # The policy returns its latent.
def test_a_frame_of_twice_the_trained_size_is_refused_or_gets_the_recorded_resize(lab):
    ship_latents(lab, patches(360, 480))
    large = patches(720, 960)[0]

    with pytest.raises(lc.UsageError, match="720x960, and was 360x480"):
        lab.load().step({"top": large})
    live = lab.load(any_size=True).step({"top": large})

    np.testing.assert_allclose(live, shrunk(large), atol=1.01)


@pytest.mark.heavy
def test_layers_that_another_transformers_named_otherwise_fail_with_both_versions(lab):
    import transformers

    lab.encode(DATA / "format-1/model", name="dino")
    lab.prepare({"z": lc.Window("dino/top"), "a": lc.Window("action")})
    lab.save()
    [file] = lab.out.glob("encoders/*/model.safetensors")
    save_file({n.replace("mlp", "ffn"): t.clone() for n, t in load_file(file).items()}, file)
    marker = json.loads((lab.out / "bundle.json").read_text())
    marker["versions"]["transformers"] = "4.0.0"
    (lab.out / "bundle.json").write_text(json.dumps(marker))
    lab.reseal()

    with pytest.raises(
        lc.BundleError, match=f"transformers 4.0.0 then.*{transformers.__version__}"
    ):
        lab.load()


def step_without_pickles_or_sockets(bundle, frame, expected):
    def forbid(event, _):
        if event in ("pickle.find_class", "socket.connect", "socket.getaddrinfo"):
            os._exit(9)

    sys.addaudithook(forbid)
    torch.load = None  # Its own unpickler raises no event.
    action = lc.load_bundle(bundle, trust_code=True).step({"top": frame})
    np.testing.assert_allclose(action, expected, atol=1e-2)


@pytest.mark.heavy
def test_another_process_loads_a_bundle_without_the_repository_a_pickle_or_a_socket(lab):
    policy = lab.prepare({"z": lc.Window("conv/top"), "a": lc.Window("action")})
    expected = policy(torch.tensor(lab.cache.read("conv/top", 2)))[0].tolist()
    lab.save()
    for folder in (lab.repo, lab.cache.path):
        shutil.rmtree(folder)

    process = start(step_without_pickles_or_sockets, lab.out, lab.observation(0)["top"], expected)

    assert exit_code(process) == 0


@pytest.mark.parametrize("result", ["out", "out + torch.randn_like(out)"], ids=["plain", "noisy"])
def test_actions_recorded_on_another_device_are_compared_or_the_limit_is_stated(result, lab):
    """Only the device's name is changed, so this says nothing of CUDA's arithmetic."""
    extra = "\nclass Own(Head):\n    def forward(self, z):\n        out = super().forward(z)\n"
    lab.prepare(extra=f"{extra}        return {result}\n", kind="Own")
    lab.save()
    file = lab.out / "policy/recording.safetensors"
    serialization.write(file, serialization.read(file) | {"device": "cuda"})
    lab.reseal()

    report = lc.check_bundle(lab.out, trust_code=True, device="cpu")

    error, stated = report.policies[0]["action_error"], "only its latents" in str(report.notes)
    assert report.ok and (error < 1e-3 and not stated if result == "out" else stated)
