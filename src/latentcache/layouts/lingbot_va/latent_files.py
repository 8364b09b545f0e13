"""Names LingBot-VA's latent files, and reads one so that an encoder can be compared with it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from latentcache._util.types import Array
from latentcache.errors import SourceError
from latentcache.layouts.array_files import load_torch

LATENTS = "latents"
EMPTY_TEXT = "empty_emb.pt"
"""The file that holds the embedding of the empty text."""
_GRID = ("latent_num_frames", "latent_height", "latent_width")


def latent_file(episode: int, chunk_size: int, camera: str, start: int, end: int) -> str:
    """Return the path of a segment's latent file, relative to the dataset's folder."""
    chunk = episode // chunk_size
    return f"{LATENTS}/chunk-{chunk:03d}/{camera}/episode_{episode:06d}_{start}_{end}.pth"


@dataclass(frozen=True, kw_only=True)
class ReferenceLatents:
    """The content of a latent file, or of `empty_emb.pt`, which has only a text's embedding."""

    path: Path
    video: Array | None = None
    """The latents, as float32 `[latents, channels, height, width]`."""
    frames: range = range(0)
    """The frames that were encoded."""
    episode: int | None = None
    """The episode's number, if the file or its name gives it."""
    start: int = 0
    """The frame at which the segment starts."""
    embedding: Array | None = None
    """The text's embedding, as float32 `[tokens, width]`, including any padding."""
    text: str | None = None


def read_reference(path: Path) -> ReferenceLatents:
    """Read a latent file. A file with a single tensor is taken as the empty text's embedding."""
    if not path.is_file():
        raise SourceError(f"There is no file {path}. Name a latent file, or empty_emb.pt.")
    saved = load_torch(path)
    try:
        if not isinstance(saved, dict):
            return ReferenceLatents(path=path, embedding=_to_matrix(saved), text="")
        ids = [int(frame) for frame in saved["frame_ids"]]
        frames = range(ids[0], ids[-1] + 1, ids[1] - ids[0] if len(ids) > 1 else 1)
        if list(frames) != ids or ids[0] < 0:
            raise ValueError("`frame_ids` do not ascend evenly from 0 or more")
        grid, tokens = [int(saved[name]) for name in _GRID], _to_matrix(saved["latent"])
        named = re.search(r"episode_(?P<episode>[0-9]+)_(?P<start>[0-9]+)_[0-9]+", path.name)
        return ReferenceLatents(
            path=path,
            video=tokens.reshape(*grid, tokens.shape[1]).transpose(0, 3, 1, 2),
            frames=frames,
            episode=int(named["episode"]) if named else saved.get("episode_index"),
            start=int(saved.get("start_frame", int(named["start"]) if named else ids[0])),
            embedding=None if saved.get("text_emb") is None else _to_matrix(saved["text_emb"]),
            text=None if saved.get("text") is None else str(saved["text"]),
        )
    except (KeyError, ValueError, TypeError, IndexError) as error:
        problem = f"it has no `{error.args[0]}`" if isinstance(error, KeyError) else error
        raise SourceError(
            f"{path} is not a lingbot-va latent file: {problem}. Name one, or empty_emb.pt."
        ) from error


def _to_matrix(value: Any) -> Array:
    """Convert a tensor or array to float32 `[rows, width]`, dropping a batch axis of size 1."""
    array = np.asarray(value.detach().float() if hasattr(value, "detach") else value, np.float32)
    array = array[0] if array.ndim == 3 and len(array) == 1 else array
    if array.ndim != 2 or not array.size:
        raise ValueError(f"a tensor has shape {list(array.shape)}, where rows are expected")
    return array
