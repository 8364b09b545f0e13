"""A cache's encoders, into a bundle and out of it. Each set of weights is stored once."""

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
from latentcache.bundle.checksums import inside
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
    """Returns its entry in a contract. Adds to `libraries` those that its source imports."""
    spec, recipe = loaded.spec, loaded.recipe()
    entry: Json = {"recipe": _without_paths(recipe)}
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
    sources, draft = SourceFiles(), scratch / "encoder"
    maker = f"{sources.add(spec.module)}:{spec.factory}"
    draft.mkdir()
    sources.write(draft / RUNTIME)
    blueprint = FactoryCall.store(maker, spec.args, draft, all_files=True)
    libraries |= sources.libraries
    code = {str(name): Hasher(content).hexdigest() for name, content in sources.files.items()}
    name = f"{spec.factory}-{digest(model, asdict(blueprint), code)[:12]}"
    if (folder := root / "encoders" / name).exists():
        shutil.rmtree(draft)
    else:
        folder.parent.mkdir(exist_ok=True)
        draft.rename(folder)
        if not blueprint.has_files:  # Or else its weights are among them.
            serialization.write(folder / _WEIGHTS, dict(loaded.model().module.state_dict()))
    return entry | {"folder": f"encoders/{name}", "blueprint": asdict(blueprint)}


def load_encoder(entry: Json, root: Path, device: torch.device) -> LoadedEncoder:
    folder, settings = inside(root, entry["folder"]), Settings.from_recipe(entry["recipe"])
    if "blueprint" not in entry:
        return LoadedEncoder(
            EncoderSpec(checkpoint=Checkpoint(folder)), settings, device, DigestCache()
        )
    blueprint = FactoryCall(**entry["blueprint"])
    remedy = "Have the factory get every file through an argument, and fetch nothing."
    with explain_failure(f"Making the encoder {blueprint.maker}", BundleError, remedy):
        model = blueprint.make(BundleImporter(folder / RUNTIME), folder)
    loaded = LoadedEncoder(EncoderSpec(model=model), settings, device, DigestCache())
    if not blueprint.has_files:
        module_state.restore(loaded.model().module, serialization.read(folder / _WEIGHTS))
        loaded.model().module.to(device)
    return loaded


def _copy_checkpoint(checkpoint: Checkpoint, target: Path, *, has_texts: bool) -> None:
    """All that is read of it, laid out as it was."""
    for part in filter(None, (checkpoint, family_of(checkpoint).text_encoder(checkpoint))):
        folder = target / part.model_folder.relative_to(checkpoint.folder)
        folder.mkdir(parents=True)
        # The name under which it was saved is often a path.
        _copy_json(part.model_folder / "config.json", folder)
        for file in part.model_folder.glob("*processor_config.json"):
            _copy_json(file, folder)
        if has_texts or part is not checkpoint:
            home = target if part is checkpoint else target / "tokenizer"
            home.mkdir(exist_ok=True)
            for file in part.tokenizer_files():
                is_config = file.name.endswith("config.json")
                _copy_json(file, home) if is_config else shutil.copyfile(file, home / file.name)
        weights = part.weight_files()
        if weights[0].suffix == ".safetensors":
            for file in (*weights, *part.model_folder.glob("*.safetensors.index.json")):
                shutil.copyfile(file, folder / file.name)
        else:
            tensors = {
                n: t for f in weights for n, t in torch.load(f, "cpu", weights_only=True).items()
            }
            stem = weights[0].stem if weights[0].stem.startswith("diffusion") else "model"
            serialization.write(folder / f"{stem}.safetensors", tensors)


def _copy_json(file: Path, folder: Path) -> None:
    content = json.loads(file.read_bytes())
    write_json(folder / file.name, _without_paths(content))


def _without_paths(config: Json) -> Json:
    """Libraries note where they loaded a model from."""
    return {
        name: _without_paths(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if name not in ("_name_or_path", "name_or_path")
    }
