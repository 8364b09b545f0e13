"""`load_bundle`: checksums first, then code, then the proof."""

import os
from typing import TYPE_CHECKING

import yaml

from latentcache._util import text
from latentcache._util.types import Json
from latentcache._util.user_code import BundleImporter
from latentcache.bundle import directory, module_state, serialization
from latentcache.bundle.contract import Contract
from latentcache.bundle.directory import Bundle, explain_damage
from latentcache.bundle.encoders import load_encoder
from latentcache.bundle.factory_call import FactoryCall
from latentcache.bundle.policy import Policy, explain_policy
from latentcache.bundle.run.observations import ObservationEncoder
from latentcache.bundle.run.replay import Replay, replay
from latentcache.bundle.run.runner import Runner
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
) -> tuple[Runner, Replay]:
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
