"""`load_bundle`: checksums first, then code, then the proof."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import yaml
from torch import Tensor

from latentcache._util import text
from latentcache._util.types import Json
from latentcache._util.user_code import BundleImporter
from latentcache.bundle import directory, module_state, serialization
from latentcache.bundle.contract import Contract
from latentcache.bundle.directory import Bundle, explain_damage
from latentcache.bundle.encoders import load_encoder
from latentcache.bundle.factory_call import FactoryCall
from latentcache.bundle.policy import Policy, explain_policy
from latentcache.bundle.run.observations import FrameRows, ObservationEncoder
from latentcache.bundle.run.runner import History, Runner
from latentcache.encoders import compare
from latentcache.encoders.canary import Canary, CanaryOutput
from latentcache.encoders.devices import pick_device
from latentcache.errors import BundleError, EncoderError, UsageError
from latentcache.sampling.stats import Stats
from latentcache.store.tensorfile import TensorFile

if TYPE_CHECKING:
    import torch


def load_bundle(
    path: str | os.PathLike[str],
    *,
    trust_code: bool = False,
    device: "str | torch.device" = "auto",
    any_size: bool = False,
    any_range: bool = False,
) -> Runner:
    """Load a bundle, or one policy's folder in a set, and prove that it acts as it did.

    The bundle's code runs only with `trust_code`. `any_size` accepts frames of another size than
    training's, and resizes them by the recipe. `any_range` accepts values far from training's.
    """
    bundle = Bundle(path)
    bundle.require_intact()
    if len(labels := bundle.labels()) > 1:
        raise UsageError(
            f"{bundle.root} is a set. Load one of its folders: {text.listing(labels)}."
        )
    if not trust_code:
        raise BundleError(
            f"Loading {bundle.root} runs the code in it. Its checksums hold, but do not say who "
            "wrote it. If you trust that, pass trust_code=True."
        )
    return load_and_replay(bundle, labels[0], device, any_size=any_size, any_range=any_range)[0]


def load_and_replay(
    bundle: Bundle,
    label: str,
    device: "str | torch.device",
    *,
    any_size: bool = False,
    any_range: bool = False,
) -> tuple[Runner, "Replay"]:
    target = pick_device(device)
    try:
        with explain_damage(bundle.root / label):
            contract = Contract.from_json(bundle.read(f"{label}/{directory.CONTRACT}"))
            stats, ranges = _statistics(bundle, label, contract)
            encoders = {
                n: load_encoder(e, bundle.root, target) for n, e in contract.encoders.items()
            }
            senses = ObservationEncoder(
                contract=contract,
                encoders=encoders,
                ranges=ranges,
                any_size=any_size,
                any_range=any_range,
            )
            policy = _policy(bundle, label, contract, stats, target)
            recording = serialization.read(bundle.path(f"{label}/{directory.RECORDING}"))
            card = yaml.safe_load(bundle.path(f"{label}/{directory.CARD}").read_bytes())
            return Runner(senses, policy, stats, card), replay(recording, senses, policy, stats)
    except (BundleError, EncoderError) as error:
        changes = bundle.version_changes()
        since = f"\nThese changed since the export:{text.bullets(changes)}" if changes else ""
        raise BundleError(f"{label}: {error}{since}") from error


def _policy(
    bundle: Bundle, label: str, contract: Contract, stats: dict[str, Stats], device: "torch.device"
) -> Policy:
    runtime, blueprint = (
        BundleImporter(bundle.root / directory.RUNTIME),
        FactoryCall(**contract.policy),
    )
    with explain_policy(f"Making the policy {blueprint.maker}"):
        module = blueprint.make(runtime, bundle.root)
        call = runtime.find(contract.call) if contract.call else None
    module_state.restore(
        module, serialization.read(bundle.path(f"{label}/{directory.WEIGHTS}"), device)
    )
    return Policy(module.eval(), call, contract, stats, device)


def _statistics(bundle: Bundle, label: str, contract: Contract) -> tuple[dict[str, Stats], Json]:
    """A name that is absent is an error, and never turns normalisation off."""
    file = TensorFile(bundle.path(f"{label}/{directory.STATISTICS}"))
    feeds = (feed for port in (*contract.inputs, contract.target) for feed in port)
    fields = {feed.name for feed in feeds if feed.normalized}
    columns = [name for name, key in contract.keys.items() if key.kind == "column"]
    try:
        stats = {n: Stats(*(file.read(f"fields/{n}/{m}") for m in ("mean", "std"))) for n in fields}
        ends = "low", "mean", "high"
        return stats, {n: {end: file.read(f"columns/{n}/{end}") for end in ends} for n in columns}
    except KeyError as error:
        raise BundleError(
            f"Its statistics lack {error}, and hold {text.listing(file.layout)}. Export it again."
        ) from None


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
