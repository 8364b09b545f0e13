"""Only faults of the data make an episode bad."""

import pytest

import builders
import latentcache as lc
from latentcache.encoders import preprocess
from latentcache.sources.lerobot.dataset import LeRobotSource
from support import encode, first_and_last


def fail_in_episode_1(monkeypatch, method, error):
    original = getattr(LeRobotSource, method)

    def failing(source, episode, *camera):
        if episode.number == 1:
            raise error
        return original(source, episode, *camera)

    monkeypatch.setattr(LeRobotSource, method, failing)


@pytest.mark.parametrize("method", ["rows", "probe", "frames"])
@pytest.mark.parametrize("error", [TypeError, AttributeError, ImportError])
def test_a_bug_in_a_reader_skips_no_episode(dataset, cache, monkeypatch, method, error):
    fail_in_episode_1(monkeypatch, method, error("got an unexpected keyword"))

    with pytest.raises(lc.LatentCacheError, match=r"test_blame.py:\d+ with") as raised:
        encode(dataset, cache, skip_bad=True)

    assert "not in the data" in str(raised.value)
    assert isinstance(raised.value.__cause__, error)
    assert not list(cache.glob("versions/*"))


def test_a_decoder_that_finds_damage_still_skips_the_episode(dataset, cache, monkeypatch):
    fail_in_episode_1(monkeypatch, "frames", ValueError("invalid data"))

    with pytest.warns(lc.LatentCacheWarning, match="episode 1: .*invalid data"):
        encode(dataset, cache, skip_bad=True)

    assert lc.open(cache).episodes == [0, 2, 3]


def test_a_bug_in_opening_a_dataset_does_not_advise_fetching_it(dataset, cache, monkeypatch):
    monkeypatch.setattr(LeRobotSource, "__init__", lambda self: None)

    with pytest.raises(lc.SourceError, match="TypeError") as raised:
        encode(dataset, cache)

    assert "fetch it again" not in str(raised.value)


@pytest.mark.parametrize("error", [TypeError, RuntimeError])
@pytest.mark.parametrize("kind", ["frames", "samples"])
def test_a_failed_resize_skips_no_episode(dataset, cache, tmp_path, monkeypatch, kind, error):
    resize, bad_frame = preprocess._resize, builders.stamped([3])[0]

    def failing(frames, *args):
        is_canary = frames.shape[1:] != bad_frame.shape
        if not is_canary and (abs(frames - 1.0 * bad_frame) < 20).all((1, 2, 3)).any():
            raise error("no kernel")
        return resize(frames, *args)

    monkeypatch.setattr(preprocess, "_resize", failing)
    labels = builders.write_labels(tmp_path / "labels.json", builders.samples(5))
    source, options = (labels, {"encoder": first_and_last}) if kind == "samples" else (dataset, {})

    with pytest.raises(lc.EncoderError, match="no kernel\n.*the dataset is not at fault"):
        encode(source, cache, size=16, skip_bad=True, **options)
