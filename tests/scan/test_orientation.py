"""A new cache honours the orientation that a file states, and an existing one keeps its pixels."""

import io
import json
from contextlib import closing

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

import builders
import latentcache as lc
from latentcache.sources import open_source
from latentcache.store.manifest_checks import add_checksum
from recordings import save_with_exif, set_display_matrix
from support import contents, encode, expected_stamps, stamps
from writers import write_folder

MADE = builders.episodes(3, 3)
KEPT = "video in episode 1 say that .* The stored pixels are used"


def read(path):
    with closing(open_source(path)) as source:
        episode, camera = source.episodes[0], source.cameras[0]
        frames = np.concatenate(list(source.frames(episode, camera)))
        assert source.probe(episode, camera)[1:] == frames.shape[1:3]
        return frames


@pytest.fixture
def phone(tmp_path):
    """Two videos, of which the second is stored upside down and says so."""
    source = write_folder(tmp_path / "data", MADE, "ep{episode}.mp4")
    builders.write_video(source / "ep1.mp4", np.rot90(MADE[1].frames, 2, (1, 2)).copy())
    set_display_matrix(source / "ep1.mp4", -1, 0, 0, -1)
    return source


@pytest.mark.parametrize(
    ("matrix", "turn"),
    [
        ((0, 1, -1, 0), lambda frames: np.rot90(frames, -1, (1, 2))),
        ((0, -1, 1, 0), lambda frames: np.rot90(frames, 1, (1, 2))),
        ((-1, 0, 0, -1), lambda frames: np.rot90(frames, 2, (1, 2))),
        ((-1, 0, 0, 1), lambda frames: frames[:, :, ::-1]),
        ((1, 0, 0, -1), lambda frames: frames[:, ::-1]),
        ((0, 1, 1, 0), lambda frames: frames.swapaxes(1, 2)),
    ],
)
@pytest.mark.parametrize("version", [None, "v3.0"])
def test_a_video_is_turned_by_its_display_matrix(matrix, turn, version, tmp_path):
    if version:
        builders.write_lerobot(tmp_path, MADE[1:], version, joined=False)
    else:
        write_folder(tmp_path, MADE[1:], "ep{episode}.mp4")
    [file] = tmp_path.rglob("*.mp4")
    with av.open(str(file)) as container:
        stored = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode()])
    set_display_matrix(file, *matrix)

    np.testing.assert_array_equal(read(tmp_path), turn(stored))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientations", [(1, 2, 3, 4, 0), (5, 6, 7, 8)])
def test_each_image_is_turned_as_pillow_turns_it(suffix, orientations, tmp_path):
    files = [tmp_path / f"{number}.{suffix}" for number in range(len(orientations))]
    for file, orientation in zip(files, orientations, strict=True):
        save_with_exif(file, MADE[1].frames[1], orientation)

    images = (Image.open(io.BytesIO(file.read_bytes())) for file in files)
    expected = [np.array(ImageOps.exif_transpose(image)) for image in images]

    np.testing.assert_array_equal(read(tmp_path), expected)


def test_a_new_cache_is_upright_and_stays_so_as_it_grows(phone, cache):
    encode(phone, cache, episodes=0)
    encode(phone, cache)

    assert stamps(cache, "blocks/video") == expected_stamps(MADE)
    assert lc.verify(cache, progress=False).ok
    assert "episode 1 say that their frames are rotated" in lc.inspect(phone).notes[0]

    set_display_matrix(phone / "ep1.mp4", 1, 0, 0, 1)
    assert not lc.status(cache).ok


def test_a_cache_without_a_record_keeps_its_pixels_until_told_otherwise(phone, cache):
    with pytest.warns(lc.LatentCacheWarning, match=KEPT):
        encode(phone, cache, source_args={"upright": False})
    [file] = cache.glob("versions/*.json")
    manifest = json.loads(file.read_text())
    del manifest["source"]["args"], manifest["source"]["defaults"], manifest["checksum"]
    file.chmod(0o644)
    file.write_bytes(add_checksum(json.dumps(manifest, indent=1).encode()))
    before = contents(cache)

    with pytest.warns(lc.LatentCacheWarning, match=KEPT):
        assert encode(phone, cache).encoded == 0
    assert lc.status(cache).ok
    assert contents(cache) == before

    assert encode(phone, cache, source_args={"upright": True}).encoded == 1
    assert stamps(cache, "blocks/video") == expected_stamps(MADE)


@pytest.mark.parametrize("replace", [False, True])
def test_rotate_turns_the_stored_pixels(replace, phone, cache):
    if replace:
        encode(phone, cache)

    with pytest.warns(lc.LatentCacheWarning, match=KEPT):
        encode(phone, cache, rotate=180, replace=replace)

    assert stamps(cache, "blocks/video")[1] == MADE[1].stamps
    assert lc.status(cache).ok


def test_flip_outdates_no_other_encoder_of_an_upright_cache(phone, cache):
    encode(phone, cache)

    with pytest.warns(lc.LatentCacheWarning, match="turned upright, before any --rotate or --flip"):
        encode(phone, cache, name="mirrored", flip="horizontal")

    assert stamps(cache, "blocks/video") == expected_stamps(MADE)
