"""Reading one of LingBot-VA's latent files, as a reference to reproduce."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from latentcache._util.types import Array
from latentcache.errors import SourceError
from latentcache.layouts.array_files import load_torch

LATENTS = "latents"
LATENT_FILES = f"{LATENTS}/chunk-*/*/episode_*.pth"
EMPTY_TEXT = "empty_emb.pt"
_GRID = ("latent_num_frames", "latent_height", "latent_width")


def latent_file(episode: int, chunk_size: int, camera: str, start: int, end: int) -> str:
    chunk = episode // chunk_size
    return f"{LATENTS}/chunk-{chunk:03d}/{camera}/episode_{episode:06d}_{start}_{end}.pth"


def parse_latent_file(path: Path) -> tuple[int, int, int] | None:
    """The episode, start and end in a file's name."""
    match = re.search(r"episode_([0-9]+)_([0-9]+)_([0-9]+)", path.name)
    return (int(match[1]), int(match[2]), int(match[3])) if match else None


@dataclass(frozen=True, kw_only=True)
class Reference:
    path: Path
    video: Array | None = None
    """Float32 `[latents, channels, height, width]`."""
    frames: range = range(0)
    episode: int | None = None
    start: int = 0
    embedding: Array | None = None
    """Float32 `[rows, width]`, padding included."""
    text: str | None = None


def read_reference(path: Path) -> Reference:
    """A bare tensor is the embedding of the empty text."""
    if not path.is_file():
        raise SourceError(f"There is no file {path}. Name a latent file, or empty_emb.pt.")
    saved = load_torch(path)
    try:
        if not isinstance(saved, dict):
            return Reference(path=path, embedding=_matrix(saved), text="")
        ids = [int(frame) for frame in saved["frame_ids"]]
        frames = range(ids[0], ids[-1] + 1, ids[1] - ids[0] if len(ids) > 1 else 1)
        if list(frames) != ids or ids[0] < 0:
            raise ValueError("`frame_ids` do not ascend evenly from 0 or more")
        grid, tokens = [int(saved[name]) for name in _GRID], _matrix(saved["latent"])
        episode, start, _ = parse_latent_file(path) or (saved.get("episode_index"), ids[0], 0)
        return Reference(
            path=path,
            video=tokens.reshape(*grid, tokens.shape[1]).transpose(0, 3, 1, 2),
            frames=frames,
            episode=episode,
            start=int(saved.get("start_frame", start)),
            embedding=None if saved.get("text_emb") is None else _matrix(saved["text_emb"]),
            text=None if saved.get("text") is None else str(saved["text"]),
        )
    except (KeyError, ValueError, TypeError, IndexError) as error:
        fault = f"it has no `{error.args[0]}`" if isinstance(error, KeyError) else error
        raise SourceError(
            f"{path} is not a lingbot-va latent file: {fault}. Name one, or empty_emb.pt."
        ) from error


def _matrix(value: Any) -> Array:
    array = np.asarray(value.detach().float() if hasattr(value, "detach") else value, np.float32)
    array = array[0] if array.ndim == 3 and len(array) == 1 else array
    if array.ndim != 2 or not array.size:
        raise ValueError(f"a tensor has shape {list(array.shape)}, where rows are expected")
    return array
