"""Where LingBot-VA looks for latents."""

import re
from pathlib import Path

LATENTS = "latents"
LATENT_FILES = f"{LATENTS}/chunk-*/*/episode_*.pth"
EMPTY_TEXT = "empty_emb.pt"


def latent_file(episode: int, chunk_size: int, camera: str, start: int, end: int) -> str:
    chunk = episode // chunk_size
    return f"{LATENTS}/chunk-{chunk:03d}/{camera}/episode_{episode:06d}_{start}_{end}.pth"


def parse_latent_file(path: Path) -> tuple[int, int, int] | None:
    """The episode, start and end in a file's name."""
    match = re.search(r"episode_([0-9]+)_([0-9]+)_([0-9]+)", path.name)
    return (int(match[1]), int(match[2]), int(match[3])) if match else None
