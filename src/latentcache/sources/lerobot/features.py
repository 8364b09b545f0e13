"""Which of the declared features are RGB cameras."""

from collections.abc import Mapping

from latentcache._util.types import Json
from latentcache.sources import names
from latentcache.sources.base import is_image


def sort_features(features: Mapping[str, Json]) -> tuple[dict[str, str], dict[str, str]]:
    """By camera name: the feature of each camera, and why each other picture is left out."""
    cameras, left_out = {}, {}
    for feature, entry in sorted(features.items()):
        name, dtype, shape = feature.replace("/", "."), entry.get("dtype"), _shape(entry)
        is_raw = dtype == "uint8" and is_image(shape) and len(shape) == 3 and 3 in shape[::2]
        is_camera = is_raw or dtype in ("video", "image")
        if not (is_camera or is_image(shape) or ("shape" not in entry and ".images." in feature)):
            continue
        if _is_flagged_as_depth(entry):
            left_out[name] = "it is a depth map, not an RGB camera"
        elif names.is_depth(name):
            left_out[name] = names.NAMED_AS_DEPTH
        elif is_camera:
            cameras[name] = feature
        else:
            left_out[name] = (
                f"it looks like a camera, but its dtype in meta/info.json is {dtype!r}, not "
                "'video' or 'image'"
            )
    return cameras, left_out


def _shape(entry: Json) -> list[int]:
    shape = entry.get("shape")
    return (
        [side if isinstance(side, int) else 0 for side in shape] if isinstance(shape, list) else []
    )


def _is_flagged_as_depth(entry: Json) -> bool:
    infos = (info for key in ("info", "video_info") if isinstance(info := entry.get(key), dict))
    return any(info.get("is_depth_map") or info.get("video.is_depth_map") for info in infos)
