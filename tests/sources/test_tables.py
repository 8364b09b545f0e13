"""Zipped zarr, and Lance."""

import json
import sys

import numpy as np
import pyarrow as pa
import pytest

import builders
import latentcache as lc
from builders import episodes
from support import encode, expected_stamps, stamps
from writers import lance_rows, write_lance, write_zipped_zarr


def as_umi(root):
    """A JPEG XL chunk for each frame, as UMI's recorder describes them."""
    import imagecodecs
    import zarr

    frames, folder = zarr.open_array(root / "data/img")[:], root / "data/img"
    codec = {"id": "imagecodecs_jpegxl", "level": 99, "effort": None, "numthreads": 1}
    description = json.loads((folder / ".zarray").read_text()) | {"compressor": codec}
    (folder / ".zarray").write_text(json.dumps(description))
    for at, frame in enumerate(frames):
        (folder / f"{at}.0.0.0").write_bytes(imagecodecs.jpegxl_encode(frame, level=99))


def test_umis_jpeg_xl_frames_decode_or_name_their_extra(tmp_path, cache, monkeypatch):
    made = episodes(4, 3)
    source = write_zipped_zarr(tmp_path / "umi.zarr.zip", made, edit=as_umi, chunk=1)

    encode(source.parent, cache)

    assert stamps(cache, "blocks/img") == expected_stamps(made)
    monkeypatch.setitem(sys.modules, "imagecodecs.numcodecs", None)
    with pytest.raises(lc.SourceError, match=r"pip install '.\[imagecodecs\]'"):
        lc.inspect(source)


def test_a_chunk_that_a_zip_lacks_is_not_read_as_black(tmp_path, cache):
    def lose(root):
        (root / "data/img/1.0.0.0").unlink()

    source = write_zipped_zarr(tmp_path / "a.zarr.zip", episodes(7, 7, 7), edit=lose)

    with pytest.raises(lc.SourceError, match="1 bad episode:\n  episode 1: .*data/img/1.0.0.0"):
        encode(source, cache)


def test_zipping_a_buffer_encodes_nothing_again(tmp_path, cache):
    encode(builders.write_zarr(tmp_path / "a.zarr", episodes(7, 5)), cache)

    assert encode(write_zipped_zarr(tmp_path / "a.zarr.zip", episodes(7, 5)), cache).encoded == 0


def test_lance_rows_are_ordered_by_what_they_state_through_appends_and_deletes(tmp_path, cache):
    import lance

    made, table = episodes(4, 5, 3, 6), tmp_path / "steps.lance"
    rows = lance_rows(made[:3])
    lance.write_dataset(rows.take(np.random.default_rng(0).permutation(len(rows))), table)
    encode(table, cache)
    lance.write_dataset(lance_rows(made[3:], first=3), table, mode="append")
    lance.dataset(table).delete("episode_idx = 1")

    assert not lc.status(cache).ok
    assert encode(table, cache, prune=True).reasons == {3: "new"}
    assert stamps(cache, "blocks/pixels") == {n: made[n].stamps for n in (0, 2, 3)}

    lance.write_dataset(lance_rows(made[:1]), table, mode="append")
    with pytest.raises(lc.SourceError, match="episode 0.*`step_idx`"):
        encode(table, cache)


def test_lance_videos_are_counted_and_take_their_texts_from_beside(tmp_path, cache):
    made = [builders.episode(0, 4, task="push"), builders.episode(1, 5, task="pull")]
    made[0].frames = made[0].frames[:3]

    with pytest.warns(lc.LatentCacheWarning, match="episode 0: .*3 frames for 4 rows"):
        encode(write_lance(tmp_path / "data", made, videos=True), cache, skip_bad=True)

    assert lc.open(cache).task(1) == "pull"


def test_lance_without_its_library_names_the_extra(tmp_path, monkeypatch):
    source = write_lance(tmp_path / "data", episodes(2))
    monkeypatch.setitem(sys.modules, "lance", None)

    with pytest.raises(lc.SourceError, match=r"pip install '.\[lance\]'"):
        lc.inspect(source)


def test_a_lance_table_is_followed_into_the_one_beside_it(tmp_path, cache):
    import lance

    table = tmp_path / "steps.lance"
    lance.write_dataset(lance_rows(episodes(2)).drop(["task"]), table)

    for task in ("push", "pull"):
        texts = pa.table({"episode_idx": [0], "task": [task]})
        mode = "overwrite" if task == "pull" else "create"
        lance.write_dataset(texts, tmp_path / "steps_episodes.lance", mode=mode)
        encode(table, cache)
        assert lc.open(cache).task(0) == task


def test_ragged_rows_cost_only_their_own_episode_its_column(tmp_path, cache):
    import lance

    points = pa.array([[1.0] * (1024 if row < 190 else 1000) for row in range(200)])
    rows = lance_rows(episodes(50, 50, 50, 50)).append_column("points", points)
    lance.write_dataset(rows, tmp_path / "steps.lance")

    with pytest.warns(lc.LatentCacheWarning, match="points is left out of episode 3,"):
        encode(tmp_path / "steps.lance", cache)

    assert lc.open(cache).read("points", 2).shape == (50, 1024)
