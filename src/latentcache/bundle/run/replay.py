"""The proof: recorded pixels give the cache's latents, and those the trained policy's actions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from latentcache._util.types import Json
from latentcache.bundle.policy import Policy
from latentcache.bundle.run.history import History
from latentcache.bundle.run.observations import FrameRows, ObservationEncoder
from latentcache.encoders import compare
from latentcache.encoders.canary import Canary, CanaryOutput
from latentcache.errors import BundleError
from latentcache.sampling.stats import Stats

_POLICY_ERROR = {True: 1e-4, False: 0.05}
"""That another device can give an action, by whether the weights are float32."""
_GAIN = 20
"""How much a head or a policy may magnify the rounding of its latents."""


@dataclass
class Replay:
    """The worst relative errors."""

    case: Json
    latents: float = 0.0
    actions: float | None = None
    """From pixels. None for a policy that samples, on another kind of device than at export."""


def replay(
    recording: Json, senses: ObservationEncoder, policy: Policy, stats: Mapping[str, Stats]
) -> Replay:
    """Raises at the first stage that differs."""
    senses, contract = replace(senses, any_size=True, any_range=True), senses.contract
    _require_canaries(recording["canaries"], senses)
    result, allowed = Replay(recording["cases"][0]), _allowed_errors(senses)
    for case in recording["cases"]:
        cached, live = History(contract, stats), History(contract, stats)
        cached.frames = {at: step["rows"] for at, step in case["steps"].items()}
        cached.goal, cached.text = case["goal"]["rows"], case["text"]
        live.frames = {at: _encode(senses, step) for at, step in case["steps"].items()}
        live.goal, live.text = _encode(senses, case["goal"]), senses.read(case["task"])
        for key, found, expected in _pairs(live, cached):
            error = compare.relative_error(found.cpu().double().numpy(), expected.double().numpy())
            result.latents = max(result.latents, error if key in allowed else 0)
            if error > allowed.get(key, np.inf):
                raise _differs(f"{key}, from its recorded input,", "the cache", error, allowed[key])
        if case["draws_noise"] and policy.device.type != recording["device"]:
            continue
        exact = _POLICY_ERROR[policy.exact]
        rounded = exact + _GAIN * max(allowed.values(), default=0)
        for history, origin, most in ((cached, "cached rows", exact), (live, "pixels", rounded)):
            error = compare.relative_error(
                policy.act_seeded(history.inputs(case["frame"]))[0], case["actions"]
            )
            if error > most:
                raise _differs(f"The action from recorded {origin}", "the trained one", error, most)
        result.actions = max(result.actions or 0, error)
    return result


def _require_canaries(canaries: Mapping[str, CanaryOutput], senses: ObservationEncoder) -> None:
    checks = {name: Canary(loaded) for name, loaded in senses.encoders.items()}
    for name, stored in canaries.items():
        key = senses.contract.keys[name]
        error = checks[str(key.encoder)].error(stored, *key.canary_input)
        exact = senses.encoders[str(key.encoder)].exact
        if error > (compare.CANARY_TOLERANCE if exact else compare.HALF_PRECISION_CANARY_TOLERANCE):
            raise BundleError(
                f"The encoder {key.encoder!r} is not the one that made the cache: its output for "
                f"fixed input differs by a relative error of {error:.2g}. Its weights, code, "
                "resize or a library has changed. Restore that, or export again."
            )


def _allowed_errors(senses: ObservationEncoder) -> dict[str, float]:
    allowed: dict[str, float] = {}
    for name, key in senses.contract.keys.items():  # Parents come first.
        if key.encoder:
            loaded = senses.encoders[key.encoder]
            inherited = _GAIN * allowed[key.parent] if key.parent else 0
            allowed[name] = compare.rounding_error(loaded.settings, exact=loaded.exact) + inherited
    return allowed


def _encode(senses: ObservationEncoder, moment: Json) -> FrameRows:
    return senses.encode(senses.accept(moment["observation"], moment["rows"]), moment["rows"])


def _pairs(live: History, cached: History) -> Iterator[tuple[str, Tensor, Tensor]]:
    sides = ([*each.frames.values(), each.goal, each.text] for each in (live, cached))
    for found, expected in zip(*sides, strict=True):
        yield from ((key, found[key], expected[key]) for key in expected)


def _differs(what: str, standard: str, error: float, most: float) -> BundleError:
    return BundleError(
        f"{what} differs from {standard} by a relative error of {error:.2g}, where rounding allows "
        f"{most:.2g}. The code, the statistics, a library, or state that was not carried is not "
        "as in training. Restore that, or export again."
    )
