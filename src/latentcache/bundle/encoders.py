"""Copies a cache's encoders into a bundle, and loads them from there.

An encoder's folder is named by a digest of its model, so policies that use the same one share it.
"""

import json
import shutil
from dataclasses import asdict, fields
from pathlib import Path

import torch

from latentcache._util.hashing import DigestCache, Hasher, digest
from latentcache._util.import_graph import SourceFiles
from latentcache._util.types import Json
from latentcache._util.user_code import BundleImporter, explain_failure
from latentcache.bundle import module_state, serialization
from latentcache.bundle.checksums import path_inside
from latentcache.bundle.directory import RUNTIME, write_json
from latentcache.bundle.factory_call import FactoryCall
from latentcache.encoders.checkpoint import Checkpoint
from latentcache.encoders.families import family_of
from latentcache.encoders.loaded import LoadedEncoder
from latentcache.encoders.settings import Settings
from latentcache.encoders.spec import EncoderSpec
from latentcache.errors import BundleError

_WEIGHTS = "encoder.safetensors"


def store_encoder(loaded: LoadedEncoder, root: Path, scratch: Path, libraries: set[str]) -> Json:
    """Copy an encoder into the bundle at `root`, and return its entry in `Contract.encoders`.

    The entry has the cache's `recipe`, and the encoder's `folder` relative to `root`. For a user's
    own encoder it also has `blueprint`, the `FactoryCall` that builds it. The libraries that such
    an encoder imports are added to `libraries`.
    """
    spec, recipe = loaded.spec, loaded.recipe()
    entry: Json = {"recipe": _without_paths(recipe)}
    # Settings such as the image size are left out of the digest, as they need no other weights.
    model = {k: v for k, v in recipe.items() if k not in {field.name for field in fields(Settings)}}
    if spec.checkpoint:
        name = f"{spec.checkpoint.model_type}-{digest(model)[:12]}"
        if not (folder := root / "encoders" / name).exists():
            _copy_checkpoint(spec.checkpoint, folder, has_texts="tokenizer" in recipe)
        return entry | {"folder": f"encoders/{name}"}
    if not (spec.module and spec.factory):
        raise BundleError(
            f"The encoder {spec.label} is a Python object, and a bundle needs its source. Give "
            'encoder="file.py:factory", for a function without arguments that returns it.'
        )
    sources = SourceFiles()
    maker = f"{sources.add(spec.module)}:{spec.factory}"
    # The folder's name depends on its content, so it is written under a temporary name.
    (staged := scratch / "encoder").mkdir()
    sources.write(staged / RUNTIME)
    factory = FactoryCall.store(maker, spec.args, staged, all_files=True)
    libraries |= sources.libraries
    code = {str(name): Hasher(content).hexdigest() for name, content in sources.files.items()}
    name = f"{spec.factory}-{digest(model, asdict(factory), code)[:12]}"
    if (folder := root / "encoders" / name).exists():
        shutil.rmtree(staged)
    else:
        folder.parent.mkdir(exist_ok=True)
        staged.rename(folder)
        if not factory.has_files:  # If it has files, its weights are among them.
            serialization.write(folder / _WEIGHTS, dict(loaded.model().module.state_dict()))
    return entry | {"folder": f"encoders/{name}", "blueprint": asdict(factory)}


def load_encoder(entry: Json, root: Path, device: torch.device) -> LoadedEncoder:
    """Load the encoder for which `store_encoder` returned `entry`."""
    folder = path_inside(root, entry["folder"])
    settings = Settings.from_recipe(entry["recipe"])
    if "blueprint" not in entry:
        spec = EncoderSpec(checkpoint=Checkpoint(folder))
        return LoadedEncoder(spec, settings, device, DigestCache())
    factory = FactoryCall(**entry["blueprint"])
    remedy = "Have the factory get every file through an argument, and fetch nothing."
    with explain_failure(f"Making the encoder {factory.maker}", BundleError, remedy):
        model = factory.run(BundleImporter(folder / RUNTIME), folder)
    loaded = LoadedEncoder(EncoderSpec(model=model), settings, device, DigestCache())
    if not factory.has_files:
        module_state.restore(loaded.model().module, serialization.read(folder / _WEIGHTS))
        loaded.model().module.to(device)
    return loaded


def _copy_checkpoint(checkpoint: Checkpoint, target: Path, *, has_texts: bool) -> None:
    """Copy the files that are read of a pretrained model and of its text encoder, if it has one.

    They keep their layout. `has_texts` says whether the model itself needs a tokenizer.
    """
    for part in filter(None, (checkpoint, family_of(checkpoint).text_encoder(checkpoint))):
        folder = target / part.model_folder.relative_to(checkpoint.folder)
        folder.mkdir(parents=True)
        _copy_config(part.model_folder / "config.json", folder)
        for file in part.model_folder.glob("*processor_config.json"):
            _copy_config(file, folder)
        if has_texts or part is not checkpoint:
            tokenizer_folder = target if part is checkpoint else target / "tokenizer"
            tokenizer_folder.mkdir(exist_ok=True)
            for file in part.tokenizer_files():
                if file.name.endswith("config.json"):
                    _copy_config(file, tokenizer_folder)
                else:
                    shutil.copyfile(file, tokenizer_folder / file.name)
        weights = part.weight_files()
        if weights[0].suffix == ".safetensors":
            for file in (*weights, *part.model_folder.glob("*.safetensors.index.json")):
                shutil.copyfile(file, folder / file.name)
        else:  # The weights are pickled, and a bundle holds no pickle.
            shards = (torch.load(file, "cpu", weights_only=True) for file in weights)
            tensors = {name: tensor for shard in shards for name, tensor in shard.items()}
            stem = weights[0].stem if weights[0].stem.startswith("diffusion") else "model"
            serialization.write(folder / f"{stem}.safetensors", tensors)


def _copy_config(file: Path, folder: Path) -> None:
    write_json(folder / file.name, _without_paths(json.loads(file.read_bytes())))


def _without_paths(config: Json) -> Json:
    """Drop the entries in which libraries note the path that they loaded a model from."""
    return {
        name: _without_paths(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if name not in ("_name_or_path", "name_or_path")
    }
