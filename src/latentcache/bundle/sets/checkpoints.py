"""Reads the checkpoints of training runs, and writes the pickles of `--write-pickles`.

A pickle names the classes of its objects, and a bundle imports the user's modules under private
names. Reading and writing therefore both translate those names. No pickle is read or written
unless the user has passed a flag for it.
"""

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
from latentcache.bundle.policy import PolicyCaller
from latentcache.bundle.save import validate
from latentcache.bundle.state_diff import unwrap
from latentcache.encoders.canary import Canary
from latentcache.encoders.compare import CANARY_TOLERANCE
from latentcache.errors import BundleError
from latentcache.sampling.samples import Samples
from latentcache.store.tensorfile import TensorFile

_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")
"""The prefixes that data parallelism and `torch.compile` add to the names in a `state_dict`."""


class TrainingCheckpoint(NamedTuple):
    """The content of the file that a training run saved."""

    model: nn.Module | dict[str, Any]
    """The whole module, or its `state_dict`."""
    epoch: int
    """The last completed epoch, counted from 0."""
    wandb_run_id: str | None
    sha256: str


def require_allowed(file: Path, *, allow_pickle: bool) -> None:
    """Raise if the checkpoint is a pickle, and the user has not allowed those."""
    if file.suffix != ".safetensors" and not allow_pickle:
        raise BundleError(
            f"{file} is a pickle, and reading one can run any code. If you made it or trust who "
            "did, pass --allow-pickle."
        )


def read_checkpoint(file: Path, importer: BundleImporter, main: str) -> TrainingCheckpoint:
    """Read a pickled or a safetensors checkpoint. See `_unpickle` for `importer` and `main`."""
    try:
        # Training may replace the file at any time. It is opened only once, so that the checksum
        # and the weights are those of one version.
        with file.open("rb") as opened:
            sha256 = hashlib.file_digest(opened, "sha256").hexdigest()
            opened.seek(0)
            if file.suffix == ".safetensors":
                stored = TensorFile(Path(f"/dev/fd/{opened.fileno()}"))
                weights = {name: to_tensor(stored.read(name)) for name in stored.specs}
                content: Any = {**stored.metadata, "model": weights}
            else:
                content = _unpickle(opened, importer, main)
    except Exception as error:
        raise BundleError(
            f"Cannot read {file} ({type(error).__name__}: {error}). If it is damaged, take another "
            "snapshot. If it needs a module of yours, add that to `files`."
        ) from error
    entries = content if isinstance(content, Mapping) else {}
    model, epoch, run_id = (entries.get(name) for name in ("model", "epoch", "wandb_run_id"))
    if not (isinstance(model, nn.Module | Mapping) and re.fullmatch(r"\d+", str(epoch))):
        raise BundleError(
            f"{file} holds {text.listing(map(str, entries))}. Save a dict of `model`, which is a "
            "module or its state_dict, and `epoch`, a whole number."
        )
    if isinstance(model, nn.Module):
        model = unwrap(model)
    else:
        is_wrapped = all(_WRAPPERS.match(name) for name in model)
        model = {_WRAPPERS.sub("", name) if is_wrapped else name: model[name] for name in model}
    return TrainingCheckpoint(model, int(str(epoch)), run_id and str(run_id), sha256)


def _unpickle(file: IO[bytes], importer: BundleImporter, main: str = "__main__") -> Any:
    """Load a torch pickle, taking the user's classes from the bundle's copy of their source.

    A class that the training script itself defined is looked for in the module `main`.
    """

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            module = main if module == "__main__" else module
            if importer.holds(module):
                return importer.find(f"{module}:{name}")
            found = super().find_class(module, name)
            # `_round_trip` writes the user's classes as calls of `pkgutil.resolve_name`.
            return importer.find if found is pkgutil.resolve_name else found

    return torch.load(file, "cpu", _pickle_with(Unpickler=Unpickler), weights_only=False)


def write_pickles(
    folder: Path, policy: PolicyCaller, samples: Samples, importer: BundleImporter
) -> None:
    """Write `policy.pt` and `encoder.pt` into a policy's folder, and check each by loading it."""
    copy = _round_trip(folder / "policy.pt", policy.module.eval(), importer)
    validate.require_same_actions(policy, copy, samples)

    key = next(key for key in policy.contract.keys.values() if key.kind == "frames")
    entry = policy.contract.encoders[str(key.encoder)]
    loaded = load_encoder(entry, folder.parent, torch.device("cpu"))
    model = loaded.model()
    for part in model.module.eval().modules():
        if hasattr(part, "name_or_path"):  # transformers notes where it loaded a model from.
            vars(part)["name_or_path"] = vars(part.config)["_name_or_path"] = ""
    before = Canary(loaded).output(*key.canary_input)
    encoder_importer = BundleImporter(folder.parent / entry["folder"] / RUNTIME)
    model.call = _round_trip(folder / "encoder.pt", model.call, encoder_importer)
    if Canary(loaded).error(before, *key.canary_input) > CANARY_TOLERANCE:
        raise BundleError("The encoder is another after pickling. Leave out --write-pickles.")


def _round_trip(file: Path, model: object, importer: BundleImporter) -> Any:
    """Pickle a model to `file`, and return the copy that loading the file gives.

    The user's classes are written under their public names, so the file loads in any program that
    has the bundle's `runtime/` on its path.
    """

    class Pickler(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            # A lambda or a local class has "<" in its name, and cannot be imported.
            if isinstance(value, type | FunctionType) and "<" not in value.__qualname__:
                module = public_name(str(value.__module__))
                if module != str(value.__module__):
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
        return _unpickle(opened, importer)


def _pickle_with(**classes: type) -> Any:
    """Return a stand-in for the `pickle` module with other classes, for torch's `pickle_module`."""
    return SimpleNamespace(**vars(pickle) | classes)
