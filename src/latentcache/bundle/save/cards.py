"""What people and a robot's launcher read about a policy."""

import copy
from collections.abc import Mapping

import numpy as np

from latentcache._util.types import Array, Json
from latentcache.bundle.contract import Contract, FieldKind
from latentcache.errors import UsageError
from latentcache.store.snapshot import Snapshot

_GIVEN_ONCE: dict[str, FieldKind] = {"task": "text", "goal": "goal"}
_MOST_EPISODES_TIMED = 100
_PLAUSIBLE_HZ = 0.1, 2000
"""Outside it, the timestamps are not in seconds."""


def card_of(contract: Contract) -> Json:
    windows, keys = list(contract.feeds("window")), contract.keys
    seeing = [feed for feed in windows if keys[feed.keys[0]].kind == "frames"]
    offsets = (seeing or windows)[0].offsets if windows else [0]
    cameras = [keys[key] for feed in seeing for key in feed.keys]
    columns = (key for feed in windows for key in feed.keys if keys[key].kind == "column")
    while cameras and cameras[0].parent:
        cameras[0] = keys[cameras[0].parent]
    entry = contract.encoders[str(cameras[0].encoder)] if cameras else {}
    recipe = entry.get("recipe", {})
    size = recipe.get("size") or (cameras[0].frame_size if cameras else None)
    return {
        "views": list(dict.fromkeys(camera.input for camera in cameras)),
        "img_size": size[0] if size and size[0] == size[1] else size,
        "frame_sizes": {key.input: key.frame_size for key in keys.values() if key.frame_size},
        "feature_key": recipe.get("pool") or entry.get("folder", "").split("/")[-1] or None,
        "obs_horizon": len(offsets),
        "stride": abs(offsets[-1] - offsets[-2]) if offsets[1:] else contract.hold,
        "chunk": len(contract.target[0].chunk),
        "exec_n": contract.exec_n,
        "action_hz": contract.action_hz,
        "step_hz": contract.step_hz,
        "act_fields": contract.actions,
        "proprio_fields": [key for key in dict.fromkeys(columns) if key not in contract.actions],
        "needs": [what for what, kind in _GIVEN_ONCE.items() if any(contract.feeds(kind))],
    }


def runner_config(base: Mapping[str, object], card: Json, folder: str) -> Json:
    config: Json = copy.deepcopy(dict(base))
    hz = card["action_hz"]
    own = {
        "policy": {"ckpt_dir": folder, "chunk": card["chunk"], "exec_n": card["exec_n"]},
        "action": {"hz": hz, "preview_time": 1 / hz} if hz else {},
        "cameras": {"wrist": len(card["views"]) > 1},
    }
    for section, values in own.items():
        if not isinstance(given := config.get(section) or {}, dict):
            raise UsageError(f"The runner config's `{section}` is {given!r}. Make it a mapping.")
        config[section] = given | values
    return config


def measure_rate(snapshot: Snapshot, episodes: Array) -> float | None:
    """Frames a second: by the recorded timestamps if there are any, or else as declared."""
    declared: float | None = snapshot.manifest.source["fps"]
    if "timestamp" not in snapshot.keys:
        return declared
    rows = snapshot.rows("timestamp")
    timed = episodes[rows.present[episodes]][:_MOST_EPISODES_TIMED]
    each = (np.diff(rows.episode(at).ravel().astype(float)) for at in timed.tolist())
    gaps = np.concatenate([[], *each])
    if not len(gaps := gaps[gaps > 0]):
        return declared
    # The mean evens out jitter and rounding, and the median tells which gaps are pauses.
    rate = 1 / float(gaps[gaps < 1.5 * np.median(gaps)].mean())
    return rate if _PLAUSIBLE_HZ[0] < rate < _PLAUSIBLE_HZ[1] else declared
