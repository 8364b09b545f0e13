"""What is read along with a source that is named by one of its files or tables."""

import glob
from pathlib import PurePath

from latentcache.sources.folders.shots import is_video


def companions(name: str) -> list[str]:
    """Glob patterns for the files and folders beside `name`, whether or not they exist yet."""
    stem = glob.escape(PurePath(name).stem)
    if name == "frames.npy":
        return ["*.npy", "latent_meta*.json"]
    if is_video(name):
        return [stem, f"{stem}.np[yz]", f"{stem}.txt"]
    return [f"{stem}_videos.lance", f"{stem}_episodes.lance"]


def is_label_file(name: str) -> bool:
    """Its companions are whatever it names."""
    return name.lower().endswith((".json", ".jsonl", ".ndjson"))
