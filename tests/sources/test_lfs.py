"""Datasets that were cloned without their large files."""

import pytest

import builders
import latentcache as lc
import writers
from support import encode

MADE = builders.episodes(3, 3)
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 4712\n"


@pytest.mark.parametrize(
    ("write", "large"),
    [
        (builders.write_lerobot, "**/*.parquet"),
        (builders.write_lerobot, "**/episode_000001.mp4"),
        (builders.write_lerobot, "meta/episodes.jsonl"),
        (lambda path, made: builders.write_lerobot(path, made, "v3.0"), "**/*.parquet"),
        (builders.write_zarr, "data/img/0*"),
        (builders.write_frames_npy, "*.npy"),
        (writers.write_aloha, "*.hdf5"),
        (writers.write_aloha, "episode_1.hdf5"),
        (lambda path, made: writers.write_robomimic(path / "a.hdf5", made), "*.hdf5"),
        (lambda path, made: writers.write_zipped_zarr(path / "a.zarr.zip", made), "*.zip"),
        (lambda path, made: writers.write_folder(path, made, "{episode}.mp4"), "*.mp4"),
        (lambda path, made: writers.write_folder(path, made, "{episode}/{frame}.png"), "*/*.png"),
    ],
)
def test_git_lfs_is_named_with_its_command(write, large, tmp_path, cache):
    (source := tmp_path / "data").mkdir()
    write(source, MADE)
    for file in source.glob(large):
        file.write_text(POINTER)

    with pytest.raises(lc.SourceError, match="Git LFS.*git lfs pull"):
        encode(source, cache)
