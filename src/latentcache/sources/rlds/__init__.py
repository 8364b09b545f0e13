"""Read RLDS, the format of Open X-Embodiment, without TensorFlow."""

from pathlib import Path

from latentcache.sources import Source, names


def detect(path: Path) -> Source | None:
    """Open `path` if it is an RLDS dataset, or holds one version of one, such as `1.0.0`."""
    descriptions = [*path.glob("dataset_info.json")] or [*path.glob("*.*.*/dataset_info.json")]
    folders = [file.parent for file in descriptions if file.with_name("features.json").exists()]
    if (folder := names.at_most_one(folders, path, "versions")) is None:
        return None
    from latentcache.sources.rlds.source import RldsSource

    return RldsSource(path, folder)
