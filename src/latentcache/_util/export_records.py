"""The records that `export` leaves in a folder about what it wrote there.

Sources read them so that they do not mistake exported files for part of the dataset.
"""

import json
from pathlib import Path

EXPORT_RECORD = ".latentcache-exports.json"
"""The name of the file that lists the paths that each export wrote."""
FILLED_SEGMENTS = ".latentcache-segments.json"
"""The name of the file that records the `action_config` that exports added to a dataset.

For each episode, `wrote` holds the new value and `was` holds the value that it replaced.
"""


def read_export_record(folder: Path) -> dict[str, list[str]]:
    """Return the paths that each export wrote, relative to the folder.

    Paths that lead out of the folder are dropped. A missing or damaged record counts as empty.
    """
    try:
        exports = json.loads((folder / EXPORT_RECORD).read_bytes())
        return {export: list(filter(_is_inside, names)) for export, names in exports.items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def exported_files(folder: Path) -> set[str]:
    """Return the relative paths of all files that exports wrote into the folder."""
    return {name for names in read_export_record(folder).values() for name in names}


def _is_inside(name: str) -> bool:
    return not {"", ".", ".."} & set(name.split("/"))
