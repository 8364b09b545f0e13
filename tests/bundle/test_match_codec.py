"""`match_codec` gives a live frame the losses of the video that training's frames came from."""

import av
import numpy as np
import pytest

import builders
import latentcache as lc
from latentcache.bundle.coding import Coding, read_coding
from support import DATA

ROWS, COLUMNS = np.mgrid[:64, :64]
RINGS = np.stack([np.hypot(ROWS - at, COLUMNS - 20) * 9 % 200 for at in (5, 30, 60)], -1)
FRAME = (RINGS + np.random.default_rng(0).integers(0, 40, RINGS.shape)).astype(np.uint8)


def decoded(file):
    with av.open(str(file)) as container:
        return next(container.decode(video=0)).to_ndarray(format="rgb24")


def difference(first, second):
    return np.abs(first.astype(int) - second).mean()


@pytest.mark.parametrize(
    ("encoder", "codec", "crf"),
    [("libx264", "h264", 20), ("libx264", "h264", 35), ("libsvtav1", "av1", 30)],
)
def test_a_videos_quality_is_found_and_its_losses_are_repeated(encoder, codec, crf, tmp_path):
    options = {"crf": str(crf), "g": "2"} | ({"preset": "12"} if codec == "av1" else {})
    builders.write_video(file := tmp_path / "video.mp4", [FRAME], encoder, options)

    coding = read_coding(file)

    assert (coding.codec, coding.crf) == (codec, pytest.approx(crf, abs=4))
    coded, loss = coding.apply(FRAME), difference(FRAME, decoded(file))
    assert difference(FRAME, coded) == pytest.approx(loss, rel=0.1)
    assert difference(coded, decoded(file)) < 0.7 * loss


@pytest.mark.parametrize("codec", ["av1", "h264", "hevc"])
@pytest.mark.parametrize("colours", [{}, {"full_range": True, "bt709": True}])
def test_a_frame_keeps_its_colours_and_an_odd_size(codec, colours):
    frame = np.full((65, 67, 3), (200, 90, 30), np.uint8)[::-1]

    coded = Coding(codec=codec, crf=10, pix_fmt="yuv420p", **colours).apply(frame)

    np.testing.assert_allclose(coded, frame, atol=3)


def test_a_lossless_video_has_no_coding(tmp_path):
    builders.write_video(tmp_path / "video.mkv", [FRAME], "ffv1")

    assert read_coding(tmp_path / "video.mkv") is None


def test_the_card_names_the_codec_and_a_matched_frame_acts_as_a_coded_one(lab):
    episodes = builders.episodes(4, 4, 4, size=(64, 64))
    for episode in episodes:
        episode.frames = np.repeat(FRAME[None], 4, 0)
    lab.dataset, lab.root = builders.write_lerobot(lab.root / "videos", episodes), lab.root / "new"
    lab.encode("load", name="conv")
    lab.prepare({"z": lc.Window("conv/top"), "a": lc.Window("action", [0], normalize="zscore")})
    lab.save()
    plain, matching = lab.load(), lab.load(match_codec=True)
    coded = read_coding(builders.video_file(lab.dataset, 0)).apply(FRAME)

    action = matching.step({"top": FRAME})

    assert plain.card["lossy"] == {builders.TOP: "h264"}
    np.testing.assert_array_equal(action, plain.step({"top": coded}))
    assert (action != plain.step({"top": FRAME})).all()


def test_without_a_video_there_is_nothing_to_match(lab):
    lab.prepare()
    lab.save()

    with pytest.warns(lc.LatentCacheWarning, match="match_codec leaves top unchanged"):
        assert "lossy" not in lab.load(match_codec=True).card


def test_a_bundle_of_the_release_does_not_know_its_codec():
    with pytest.raises(lc.UsageError, match="does not record. Save it again"):
        lc.load_bundle(DATA / "bundle-1", trust_code=True, match_codec=True)
