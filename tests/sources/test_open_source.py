import logging
from contextlib import closing

import pytest
from omegaconf import OmegaConf

import builders
import latentcache as lc
import writers
from latentcache.sources import open_source
from support import encode


def test_a_hydra_config_gives_the_same_source_as_a_dict(tmp_path):
    path = writers.write_aloha(tmp_path / "data", builders.episodes(3, 4))
    config = OmegaConf.create({"verb": "push", "args": {"task": "${verb} it", "fps": 25}})

    with (
        closing(open_source(path, config.args)) as source,
        closing(open_source(path, {"task": "push it", "fps": 25})) as expected,
    ):
        episode = source.episodes[0]
        assert source.fps == 25
        assert source.rows(episode).tasks == [(0, "push it")]
        assert source.locate(episode, None) == expected.locate(episode, None)
    with pytest.raises(lc.UsageError, match="has no option rate"):
        open_source(path, OmegaConf.create({"rate": 25}))


def test_the_detected_format_is_logged(tmp_path, caplog):
    path = writers.write_aloha(tmp_path / "data", builders.episodes(3))

    with caplog.at_level(logging.INFO, "latentcache"):
        open_source(path).close()

    assert caplog.messages == [f"Opened {path} in the format aloha"]


@pytest.mark.parametrize(
    "write", [builders.write_zarr, builders.write_hdf5, builders.write_lerobot]
)
def test_every_format_takes_a_frame_rate(tmp_path, cache, write):
    write(tmp_path / "data.h5", builders.episodes(3, 4))

    encode(tmp_path / "data.h5", cache, source_args={"fps": 12.5})

    assert lc.open(cache).fps == 12.5
