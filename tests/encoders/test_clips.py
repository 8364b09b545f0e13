import shutil
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import builders
import latentcache as lc
import models
from builders import TOP, WRIST, episode, write_lerobot
from latentcache.sources.lerobot.dataset import LeRobotSource
from support import blocks, contents, encode, encode_wan


def noisy(length, size=(32, 48), **options):
    made = episode(0, length, size=size, **options)
    made.frames = np.random.default_rng(length).integers(0, 256, made.frames.shape, np.uint8)
    return made


@pytest.mark.heavy
@pytest.mark.parametrize("version", ["2.1", "2.2"])
@pytest.mark.parametrize("chunk", [4, 12, None])
def test_streamed_latents_equal_one_shot_encodes_of_each_segment(version, chunk, tmp_path, cache):
    wan = models.write_wan(tmp_path / "wan", version)
    made = noisy(60, segments=[(20, 60, "lift"), (0, 31, "push"), (25, 36, "pull")])
    source = write_lerobot(tmp_path / "data", [made], codec="png")

    encode_wan(source, cache, wan, size="32x64", dtype="float32", batch_size=chunk)

    opened = lc.open(cache)
    assert [clip.text for clip in opened.clips("wan/top", 0)] == ["lift", "push", "pull"]
    for at, (start, end, _) in enumerate(made.segments):
        expected = models.wan_latents(wan, made.frames[start:end], (32, 64))
        np.testing.assert_allclose(opened.read("wan/top", 0, clip=at), expected, atol=1e-5, rtol=0)


def test_clips_are_trimmed_to_4k_plus_1_and_the_loss_is_reported(tmp_path, cache, wan, cli):
    source = write_lerobot(tmp_path / "data", builders.episodes(1, 4, 5, 31))

    planned = encode_wan(source, cache, wan, dry_run=True)
    done = cli("encode", source, cache, "--encoder", wan, "--size", 32)

    opened = lc.open(cache)
    assert [len(opened.read("wan/top", e)) for e in range(4)] == [1, 1, 2, 8]
    assert planned.trimmed == {1: 3, 3: 2}
    assert "Trimmed 5 frames" in done.out and "episodes 1, 3" in done.out
    assert opened.read("wan/top", 0).dtype.name == "bfloat16"
    stored = sum(stream["bytes"] for stream in lc.status(cache).streams.values())
    assert planned.new_bytes == stored + 12 * 5 * 8


def test_the_frames_behind_each_latent_are_on_record(tmp_path, cache, wan):
    source = write_lerobot(tmp_path / "data", [episode(0, 45, segments=[(20, 41, "lift")])])

    encode_wan(source, cache, wan, fps=15)

    [clip] = lc.open(cache).clips("wan/top", 0)
    assert (clip.start, clip.end, list(clip.frames)) == (20, 41, list(range(20, 37, 2)))
    assert [list(frames) for frames in clip.latent_frames] == [
        [20],
        [22, 24, 26, 28],
        [30, 32, 34, 36],
    ]


def test_windows_are_encoded_by_themselves_and_never_sliced(tmp_path, cache, wan):
    made = noisy(22)
    source = write_lerobot(tmp_path / "data", [made], codec="png")

    encode_wan(source, cache, wan, clip_frames=9, dtype="float32")

    opened = lc.open(cache)
    assert [(clip.start, clip.end) for clip in opened.clips("wan/top", 0)] == [(0, 9), (9, 18)]
    expected = models.wan_latents(wan, made.frames[9:18], (32, 32))
    np.testing.assert_allclose(opened.read("wan/top", 0, clip=1), expected, atol=1e-5)
    with pytest.raises(lc.UsageError, match="slice of a clip"):
        opened.samples({"z": lc.Window("wan/top", [0, 1])})


_SPANS = st.tuples(st.integers(0, 19), st.integers(1, 20)).filter(lambda s: s[0] < s[1])


@pytest.mark.heavy
@settings(max_examples=15)
@given(spans=st.lists(_SPANS, min_size=1, max_size=4), stride=st.integers(1, 4))
def test_an_own_clip_encoder_gets_exactly_each_segments_frames(spans, stride, tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    made = episode(0, 20, size=(128, 256), segments=[(*span, "push") for span in spans])
    source = write_lerobot(folder / "data", [made])

    encode(source, folder / "cache", kind="clips", stride=stride)

    opened = lc.open(folder / "cache")
    found = [opened.read("blocks/top", 0, clip=at) for at in range(len(spans))]
    assert [builders.read_stamps(rows) for rows in found] == [
        list(range(start, end, stride)) for start, end in spans
    ]


def test_an_episode_is_decoded_once_for_all_its_segments(tmp_path, cache, wan, monkeypatch):
    made = episode(0, 30, segments=[(0, 10, "a"), (5, 20, "b"), (20, 30, "a")])
    source = write_lerobot(tmp_path / "data", [made], cameras=(TOP, WRIST))
    decoded, original = [], LeRobotSource.frames
    monkeypatch.setattr(LeRobotSource, "frames", lambda *a: decoded.append(a[2]) or original(*a))

    encode_wan(source, cache, wan, size={"": 64, "wrist": (32, 64)})

    assert sorted(decoded) == [TOP, WRIST]
    assert lc.open(cache).read("wan/top", 0).shape[1:] == (48, 4, 4)
    assert lc.open(cache).read("wan/wrist", 0).shape[1:] == (48, 2, 4)


def test_the_text_model_and_the_vae_are_never_in_memory_together(dataset, cache, wan, monkeypatch):
    from latentcache.encoders import autoencoders
    from latentcache.encoders.families import language_models

    alive, counts = weakref.WeakSet(), []
    for module in (autoencoders, language_models):

        def load(*args, original=module.load_weights, **options):
            counts.append(len(alive))
            alive.add(model := original(*args, **options))
            return model

        monkeypatch.setattr(module, "load_weights", load)

    encode_wan(dataset, cache, wan)

    assert len(counts) >= 2 and not any(counts)


def test_each_change_redoes_just_what_it_touches(tmp_path, cache, wan):
    folder = shutil.copytree(wan, tmp_path / "wan")
    made = [episode(n, 12, segments=[(0, 6, "push"), (6, 12, "lift")]) for n in range(3)]
    source = write_lerobot(tmp_path / "data", made)
    encode_wan(source, cache, folder)

    assert encode_wan(source, cache, folder, batch_size=8).encoded == 0

    made[1].segments[1] = (6, 12, "pull")
    write_lerobot(source, made)
    assert "episode 1: the segments changed" in lc.status(cache).problems[0]
    caption = encode_wan(source, cache, folder)
    assert (caption.reasons, caption.texts, caption.frames) == ({1: "its text changed"}, 1, 0)

    made[2].segments[0] = (1, 6, "push")
    write_lerobot(source, made)
    moved = encode_wan(source, cache, folder)
    assert (list(moved.reasons), moved.texts, moved.frames) == ([2], 0, 10)

    for options, change in (({"stride": 2}, "stride: 1 -> 2"), ({"size": "32,top=64"}, "64x64")):
        with pytest.raises(lc.MismatchError, match=change):
            encode_wan(source, cache, folder, **options)
    models.write_wan(folder, seed=1)
    assert "weights" in lc.status(cache).problems[0]
    weights = encode_wan(source, cache, folder, replace=True)
    assert (set(weights.reasons.values()), weights.encoded) == ({"the recipe changed"}, 3)
    assert lc.status(cache).ok and lc.verify(cache, reencode=3, progress=False).ok


def test_clips_are_withdrawn_when_their_segments_move_while_the_video_is_away(tmp_path, cache):
    made = [episode(n, 12, segments=[(0, 6, "push")]) for n in range(2)]
    source = write_lerobot(tmp_path / "data", made)
    encode(source, cache, kind="clips")
    made[0].segments = [(6, 12, "lift")]
    write_lerobot(source, made)
    builders.video_file(source, 0).unlink()

    with pytest.warns(lc.LatentCacheWarning) as caught:
        encode(source, cache, kind="clips", skip_bad=True)

    assert any("for episode 0 were withdrawn" in str(warning.message) for warning in caught)
    assert lc.open(cache).episodes == [1]


@pytest.mark.parametrize(
    ("segments", "options", "error", "message"),
    [
        ([(4, 13, "a")], {}, lc.SourceError, "episode 1: its segment 4 to 13 runs past its 12"),
        ([(4, 4, "a")], {}, lc.SourceError, "episode 1: its segment 4 to 4 is empty"),
        (
            [(0, 4, "a")],
            {"clip_frames": 5},
            lc.SourceError,
            "episode 1: its segment 0 to 4 is too short",
        ),
        ([], {"size": 40}, lc.UsageError, "multiples of 16.*40x40 in episodes 0-1.*32x32"),
        ([], {"clip_frames": 8}, lc.UsageError, r"4k\+1"),
        ([], {"size": "32,48"}, lc.UsageError, "as 240x320"),
        ([], {"fps": 60}, lc.UsageError, "up to the source's 30"),
        ([], {"fps": 15, "stride": 2}, lc.UsageError, "without --stride"),
        ([], {"size": "side=32"}, lc.NotFoundError, TOP),
        ([], {"pool": "cls"}, lc.UsageError, "--pool does not apply"),
    ],
)
def test_bad_clips_are_refused_before_any_work(
    segments, options, error, message, tmp_path, cache, wan
):
    made = [episode(0, 12), episode(1, 12, segments=segments)]

    with pytest.raises(error, match=message):
        encode_wan(write_lerobot(tmp_path / "data", made), cache, wan, **options)

    assert not cache.exists()


def test_a_stride_is_for_clips_and_an_uneven_rate_is_rounded_aloud(dataset, cache):
    with pytest.raises(lc.UsageError, match="--kind clips"):
        encode(dataset, cache, stride=2)
    with pytest.warns(lc.LatentCacheWarning, match="stride 4, which gives 7.5 fps"):
        encode(dataset, cache, kind="clips", fps=8)


def test_an_interrupted_build_resumes_to_the_same_bytes(tmp_path, cache, wan, monkeypatch):
    from latentcache.pipeline.worker.writer import RowWriter

    source = write_lerobot(tmp_path / "data", builders.episodes(13, 13, 13))
    encode_wan(source, tmp_path / "clean", wan)
    original = RowWriter.write

    def interrupt(self, task, *rows):
        if task.clips and task.episode.number == 2:
            raise KeyboardInterrupt
        original(self, task, *rows)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RowWriter, "write", interrupt)
        encode_wan(source, cache, wan, threads=1)
    resumed = encode_wan(source, cache, wan)

    assert (list(resumed.reasons), resumed.texts) == ([2], 0)
    assert contents(cache) == contents(tmp_path / "clean")


def test_running_out_of_memory_shortens_the_chunks(tmp_path, cache, wan, monkeypatch):
    from latentcache.encoders.autoencoders import Wan

    made, original = noisy(41, (32, 32)), Wan.forward

    def small(self, pixels, state):
        latents = original(self, pixels, state)
        if len(pixels) > 8:
            raise torch.OutOfMemoryError
        return latents

    monkeypatch.setattr(Wan, "forward", small)
    with pytest.warns(lc.LatentCacheWarning, match="ran out of memory"):
        encode_wan(write_lerobot(tmp_path / "d", [made], codec="png"), cache, wan, dtype="float32")

    expected = models.wan_latents(wan, made.frames)
    np.testing.assert_allclose(lc.open(cache).read("wan/top", 0), expected, atol=1e-5)


def test_nan_in_a_clip_names_the_frame(tmp_path, cache):
    made = episode(0, 12, segments=[(0, 4, "a"), (4, 9, "b")])
    made.frames[6] = 255
    source = write_lerobot(tmp_path / "data", [made], codec="png")

    with pytest.raises(lc.EncoderError, match="episode 0, frame 8 of"):
        encode(source, cache, lambda x: blocks(x) / (x.amin((1, 2, 3)) < 1).all(), kind="clips")


def test_the_live_encoder_gives_a_clip_and_a_text_their_cached_rows(tmp_path, cache, wan):
    made = noisy(9)
    encode_wan(write_lerobot(tmp_path / "data", [made], codec="png"), cache, wan, dtype="float32")
    opened = lc.open(cache)

    live = opened.encoder("wan")

    np.testing.assert_allclose(live(made.frames), opened.read("wan/top", 0), atol=1e-5)
    np.testing.assert_allclose(live("push"), opened.read("wan/task", 0), atol=1e-5)
    for frames in (made.frames[:4], made.frames.reshape(3, 3, 32, 48, 3)):
        with pytest.raises(lc.UsageError, match=r"T is 4k\+1"):
            live(frames)


def test_a_replaced_recipe_keeps_the_streams_that_it_does_not_touch(tmp_path, cache, wan):
    source = write_lerobot(tmp_path / "data", builders.episodes(5), cameras=(TOP, WRIST))
    encode_wan(source, cache, wan)

    sized = encode_wan(source, cache, wan, size="32,wrist=64", replace=True)
    padded = encode_wan(source, cache, wan, size="32,wrist=64", text_padding="model", replace=True)

    assert (sized.frames, sized.texts, padded.frames, padded.texts) == (5, 0, 0, 2)
    assert sized.reasons == padded.reasons == {0: "the recipe changed"}
    assert lc.verify(cache, reencode=1, progress=False).ok
