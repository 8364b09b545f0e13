"""The snapshots that training runs leave."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from latentcache._util import text
from latentcache._util.arrays import to_tensor
from latentcache._util.user_code import BundleImporter
from latentcache.bundle.sets.pickles import unpickle
from latentcache.bundle.state_diff import unwrap
from latentcache.errors import BundleError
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
