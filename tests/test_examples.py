"""The scripts in `examples/`, run with the flags that their users type."""

import re

import builders
from support import encode, run_example


def test_a_head_learns_actions_that_the_frames_show(tmp_path, cache, capsys):
    made = builders.episodes(*[30] * 12)
    for episode in made:
        episode.action = builders.block_means(episode.frames)[:, 2, -2:, 0]
    encode(builders.write_hdf5(tmp_path / "data.h5", made), cache)

    run_example("train_head", cache, "--latents", "blocks/pixels", "--epochs", 60)

    head, _, mean = map(float, re.findall(r"\d\.\d{3}", capsys.readouterr().out))
    assert head < mean / 4
