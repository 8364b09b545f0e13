"""The list that exports keep of their files, so that no one takes those for a dataset's own."""

import json
from pathlib import Path

RECEIPT = ".latentcache-exports.json"
FILLED_SEGMENTS = ".latentcache-segments.json"
"""By episode, the `action_config` that an export `wrote` into a dataset, and what there `was`."""


def read_receipt(folder: Path) -> dict[str, list[str]]:
    """By export, the paths that it wrote, relative to the folder and inside it."""
    try:
        exports = json.loads((folder / RECEIPT).read_bytes())
        return {export: list(filter(_is_inside, names)) for export, names in exports.items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def exported_files(folder: Path) -> set[str]:
    return {name for names in read_receipt(folder).values() for name in names}


def _is_inside(name: str) -> bool:
    return not {"", ".", ".."} & set(name.split("/"))
