"""Summarises a contract as the card, which `Runner.card` explains."""

from latentcache._util.types import Json
from latentcache.bundle.columns import column_uses, dims_taken, width
from latentcache.bundle.contract import Contract


def make_card(contract: Contract, codings: Json) -> Json:
    """Return the summary in `card.yaml`. `reference.py` describes `codings`."""
    windows, keys = contract.input_fields("window"), contract.keys
    visual = [field for field in windows if any(keys[k].encoder for k in field.keys)]
    offsets = (visual or windows)[0].offsets if windows else [0]
    cameras = [contract.root_key(k) for field in visual for k in field.keys if keys[k].encoder]
    columns = (key for key in contract.offsets("window") if keys[key].kind == "column")
    # The card has room for one image size and one kind of feature: those of the first camera.
    encoder = contract.encoders[str(cameras[0].encoder)] if cameras else {}
    recipe = encoder.get("recipe", {})
    size = recipe.get("size") or (cameras[0].frame_size if cameras else None)
    needs = {"task": contract.takes_task, "goal": contract.input_fields("goal")}
    uses, goal_uses = column_uses(contract, "window"), column_uses(contract, "goal")
    target = [contract.builder(field) for field in contract.target]
    predicted = {key: dims_taken(target, key) for key in contract.actions}
    optional = {
        "dims": _partial(contract, {key: use.taken for key, use in uses.items()}),
        "goal_dims": _partial(contract, {key: use.taken for key, use in goal_uses.items()}),
        "act_dims": {k: v for k, v in predicted.items() if v != [*range(width(keys[k].shape))]},
        "lossy": {camera: coding["codec"] for camera, coding in codings.items()},
    }
    return {
        "views": list(dict.fromkeys(camera.input for camera in cameras)),
        "img_size": size[0] if size and size[0] == size[1] else size,
        "frame_sizes": {key.input: key.frame_size for key in keys.values() if key.frame_size},
        "feature_key": recipe.get("pool") or encoder.get("folder", "").split("/")[-1] or None,
        "obs_horizon": len(offsets),
        "stride": abs(offsets[-1] - offsets[-2]) if len(offsets) > 1 else contract.hold,
        "chunk": len(contract.target[0].chunk),
        "exec_n": contract.exec_n,
        "action_hz": contract.action_hz,
        "step_hz": contract.action_hz and round(contract.action_hz * contract.hold, 2),
        "act_fields": contract.actions,
        "proprio_fields": [key for key in columns if key not in contract.actions],
        "needs": [name for name in needs if needs[name]],
    } | {name: entry for name, entry in optional.items() if entry}


def _partial(contract: Contract, dims: dict[str, list[int]]) -> dict[str, list[int]]:
    """Keep the columns of which only some dimensions are listed."""
    return {key: dims[key] for key in dims if len(dims[key]) < width(contract.keys[key].shape)}
