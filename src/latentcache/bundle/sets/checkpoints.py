"""The snapshots that training runs leave."""

import hashlib
import pickle
import pkgutil
import re
from collections.abc import Mapping
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import IO, Any, NamedTuple

import torch
from torch import nn

from latentcache._util import text
from latentcache._util.arrays import to_tensor
from latentcache._util.user_code import BundleImporter, public_name
from latentcache.bundle.directory import RUNTIME
from latentcache.bundle.encoders import load_encoder
from latentcache.bundle.policy import Policy
from latentcache.bundle.save import validate
from latentcache.bundle.state_diff import unwrap
from latentcache.encoders.canary import Canary
from latentcache.encoders.compare import CANARY_TOLERANCE
from latentcache.errors import BundleError
from latentcache.sampling.samples import Samples
from latentcache.store.tensorfile import TensorFile

_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")


class TrainingCheckpoint(NamedTuple):
    model: nn.Module | dict[str, Any]
    """The whole module, or its `state_dict`."""
    epoch: int
    """Counted from 0."""
    wandb_run_id: str | None
    sha256: str


def require_readable(file: Path, *, allow_pickle: bool) -> None:
    if file.suffix != ".safetensors" and not allow_pickle:
        raise BundleError(
            f"{file} is a pickle, and reading one can run any code. If you made it or trust who "
            "did, pass --allow-pickle."
        )


def read_checkpoint(file: Path, runtime: BundleImporter, main: str) -> TrainingCheckpoint:
    """Pickled classes come from `runtime`, and those of the training script from `main`."""
    try:
        # Training may replace the file at any time, and an open one stays what it was.
        with file.open("rb") as opened:
            digest = hashlib.file_digest(opened, "sha256").hexdigest()
            opened.seek(0)
            if file.suffix == ".safetensors":
                stored = TensorFile(Path(f"/dev/fd/{opened.fileno()}"))
                weights = {name: to_tensor(stored.read(name)) for name in stored.layout}
                content: Any = {**stored.metadata, "model": weights}
            else:
                content = unpickle(opened, runtime, main)
    except Exception as error:
        raise BundleError(
            f"Cannot read {file} ({type(error).__name__}: {error}). If it is damaged, take another "
            "snapshot. If it needs a module of yours, add that to `files`."
        ) from error
    entries = content if isinstance(content, Mapping) else {}
    model, epoch, run = (entries.get(name) for name in ("model", "epoch", "wandb_run_id"))
    if not (isinstance(model, nn.Module | Mapping) and re.fullmatch(r"\d+", str(epoch))):
        raise BundleError(
            f"{file} holds {text.listing(map(str, entries))}. Save a dict of `model`, which is a "
            "module or its state_dict, and `epoch`, a whole number."
        )
    if isinstance(model, nn.Module):
        return TrainingCheckpoint(unwrap(model), int(str(epoch)), run and str(run), digest)
    is_wrapped = all(_WRAPPERS.match(name) for name in model)
    weights = {_WRAPPERS.sub("", name) if is_wrapped else name: model[name] for name in model}
    return TrainingCheckpoint(weights, int(str(epoch)), run and str(run), digest)


def unpickle(file: IO[bytes], runtime: BundleImporter, main: str = "__main__") -> Any:
    """Classes come from `runtime`, and those of the training script from its module `main`."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            module = main if module == "__main__" else module
            if runtime.holds(module):
                return runtime.find(f"{module}:{name}")
            found = super().find_class(module, name)
            return runtime.find if found is pkgutil.resolve_name else found

    return torch.load(file, "cpu", _pickle_with(Unpickler=Unpickler), weights_only=False)


def write_for_older_runners(
    home: Path, policy: Policy, samples: Samples, runtime: BundleImporter
) -> None:
    """`policy.pt` and `encoder.pt`, each read back and tried."""
    again = _round_trip(home / "policy.pt", policy.module.eval(), runtime)
    validate.require_same_actions(policy, again, samples)

    key = next(key for key in policy.contract.keys.values() if key.kind == "frames")
    entry = policy.contract.encoders[str(key.encoder)]
    loaded = load_encoder(entry, home.parent, torch.device("cpu"))
    model = loaded.model()
    for part in model.module.eval().modules():
        if hasattr(part, "name_or_path"):  # transformers notes where it loaded a model from.
            vars(part)["name_or_path"] = vars(part.config)["_name_or_path"] = ""
    before = Canary(loaded).output(*key.canary_input)
    own = BundleImporter(home.parent / entry["folder"] / RUNTIME)
    model.call = _round_trip(home / "encoder.pt", model.call, own)
    if Canary(loaded).error(before, *key.canary_input) > CANARY_TOLERANCE:
        raise BundleError("The encoder is another after pickling. Leave out --write-pickles.")


def _round_trip(file: Path, model: object, runtime: BundleImporter) -> Any:
    """Its classes get their own names again, so that it loads with `runtime/` on the path."""

    class Pickler(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            is_named = isinstance(value, type | FunctionType) and "<" not in value.__qualname__
            if is_named and (module := public_name(str(value.__module__))) != str(value.__module__):
                return pkgutil.resolve_name, (f"{module}:{value.__qualname__}",)
            return NotImplemented

    with file.open("wb+") as opened:
        try:
            torch.save(model, opened, _pickle_with(Pickler=Pickler))
        except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
            raise BundleError(
                f"{file.name} cannot be pickled: {error}. Leave out --write-pickles."
            ) from error
        opened.seek(0)
        return unpickle(opened, runtime)


def _pickle_with(**classes: type) -> Any:
    return SimpleNamespace(**vars(pickle) | classes)
