"""Collects what a runner compares a robot's input with. It is the recording's `reference`.

The reference is a dict with these keys, which are part of the format:

- `episodes`: the number of training episodes.
- `cameras`: for each camera of a step, a dict of:
    - `key`: one of its keys that is computed straight from the frame.
    - `positions`: which values of that key's flattened row are kept.
    - `rows` and `episodes`: those values of some training rows, and each one's episode.
- `codings`: for each camera whose files are lossy, the attributes of its `Coding`.
"""

from dataclasses import asdict

import numpy as np

from latentcache._util.arrays import to_tensor
from latentcache._util.types import Json
from latentcache.bundle.coding import Coding, read_coding
from latentcache.bundle.contract import Contract
from latentcache.bundle.save.describe import TrainingData
from latentcache.sources import Episode, Source, names
from latentcache.sources.base import explain_read_errors

_ROWS, _MOST_VALUES = 64, 8192


def make_reference(data: TrainingData, contract: Contract, source: Source, sample: Episode) -> Json:
    """Return the reference. `sample` is a training episode whose files `source` still has."""
    stepped = {contract.keys[key].input for key in contract.offsets("window")}
    keys: dict[str, str] = {}
    # A posterior's spread says less about the image than its mean does.
    for name, key in sorted(contract.keys.items(), key=lambda each: each[1].output == "logvar"):
        if key.kind == "frames" and not key.parent:
            keys.setdefault(key.input, name)
    with explain_read_errors(source.path):
        codings = {camera: _coding(source, sample, camera) for camera in keys}
    return {
        "episodes": len(data.episodes),
        "cameras": {camera: _rows(data, key) for camera, key in keys.items() if camera in stepped},
        "codings": {camera: asdict(coding) for camera, coding in codings.items() if coding},
    }


def _rows(data: TrainingData, key: str) -> Json:
    """Return a key's entry in `cameras`, with rows that are evenly spaced over all of training."""
    stored = data.snapshot.stored_key(key)
    counts = stored.counts[data.episodes]
    ends = counts.cumsum()
    numbers = np.unique(np.linspace(0, ends[-1] - 1, _ROWS).astype(int))
    owners = ends.searchsorted(numbers, "right")
    episodes, frames = data.episodes[owners], numbers - (ends - counts)[owners]
    # Evenly spaced positions could all fall on the same few channels.
    order = np.random.default_rng(0).permutation(int(np.prod(stored.spec.shape)))
    positions = np.sort(order[:_MOST_VALUES]).astype(np.int32)
    rows = [
        to_tensor(stored.episode(episode)[frame].ravel()[positions]).float().numpy()
        for episode, frame in zip(episodes.tolist(), frames.tolist(), strict=True)
    ]
    numbered = data.snapshot.numbers[episodes]
    return {"key": key, "positions": positions, "rows": np.stack(rows), "episodes": numbered}


def _coding(source: Source, episode: Episode, camera: str) -> Coding | None:
    """Return how a camera's files were compressed, if they are lossy videos or JPEG images."""
    for file in source.locate(episode, camera).files[:1]:
        if names.is_video(file.name):
            return read_coding(file)
        if file.suffix.lower() in (".jpg", ".jpeg"):
            return Coding(codec="jpeg")
    return None
