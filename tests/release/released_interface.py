"""Describe the public interface, and compare such a description with the release's.

A description maps each name to a list of facts about it, such as "position 0" or "default None".
A later version may add names and facts. It may not lose any, or require a new argument.
"""

import contextlib
import inspect
import json
import runpy
import shutil
import warnings
from collections.abc import Mapping
from importlib import import_module
from numbers import Real
from pathlib import Path

import numpy as np
import released_files as released
import torch

import builders
import latentcache as lc
from latentcache.cli import app

REQUIRED = "required"
_SPECIAL_METHODS = ("__call__", "__getitem__", "__getitems__", "__iter__", "__len__", "__next__")
_MADE_BY_THE_LIBRARY = ("Cache", "Samples", "Source")
"""Users never call these classes, so their constructors are not part of the interface."""
_DEEPEST = 3
"""This ends the description of attributes that a later version adds, if they form a cycle."""
_BLOCKS = "released_encoders.py:blocks"


def breaks(old, new):
    """List each way in which `new` would break a program that was written against `old`."""
    found = []
    for name, facts in old.items():
        if name not in new:
            found.append(f"{name} is gone")
        elif lost := [fact for fact in facts if fact not in (*new[name], REQUIRED)]:
            found.append(f"{name} had {lost}, and now has {new[name]}")
    for name, facts in new.items():
        owner = name.rpartition(": ")[0]
        if REQUIRED in facts and owner in old and REQUIRED not in old.get(name, ()):
            found.append(f"{name} is now required")
    return found


def describe_function(name, function):
    found = {name: ["callable"]}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        kind, facts = parameter.kind, []
        if kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) or parameter.name == "self":
            continue
        if kind != parameter.KEYWORD_ONLY:
            facts.append(f"position {position}")
        if kind != parameter.POSITIONAL_ONLY:
            facts.append("by name")
        has_default = parameter.default is not parameter.empty
        facts.append(f"default {parameter.default!r}" if has_default else REQUIRED)
        found[f"{name}: {parameter.name}"] = facts
    return found


def describe_class(name, kind):
    if issubclass(kind, BaseException):
        return {name: [f"derives from {base.__name__}" for base in kind.__mro__[1:-2]]}
    is_called = name.rpartition(".")[2] not in _MADE_BY_THE_LIBRARY
    found = describe_function(name, kind) if is_called else {}
    found[name] = ["class", "tuple"] if issubclass(kind, tuple) else ["class"]
    declared = {each for base in kind.__mro__ for each in inspect.get_annotations(base)}
    for member in sorted({*dir(kind), *declared} - {*dir(tuple)}):
        if inspect.isroutine(value := getattr(kind, member, None)) and member[0] != "_":
            found |= describe_function(f"{name}.{member}", value)
        elif member[0] != "_":
            found[f"{name}.{member}"] = []
    return found


def describe_value(name, value, found):
    """Add a result to `found`, with its attributes, its methods and the records inside it."""
    facts = found.setdefault(name, [])
    kinds = {bool: "bool", Real: "number", str: "text", Mapping: "mapping", list: "list"}
    kinds |= {tuple: "tuple", range: "range", slice: "slice", Path: "path"}
    if (kind := next((k for t, k in kinds.items() if isinstance(value, t)), None)) not in facts:
        facts += [kind] if kind else []
    if kind == "mapping":
        for key, item in value.items():
            describe_value(f"{name}[{key!r}]", item, found)
    elif kind in ("list", "tuple"):
        for item in value:
            if isinstance(item, Mapping) or _is_ours(item):
                describe_value(f"{name}[]", item, found)
    elif _is_ours(value) and name.count(".") < _DEEPEST:
        facts += [m for m in _SPECIAL_METHODS if m in dir(value) and m not in facts]
        if callable(value):
            found |= describe_function(f"{name}()", value)
        for member in (member for member in dir(value) if member[0] != "_"):
            try:
                item = getattr(value, member)
            except Exception:  # If the release had this attribute, it is reported as gone.
                continue
            if inspect.isroutine(item):
                found |= describe_function(f"{name}.{member}", item)
            elif isinstance(item, lc.Cache | lc.Samples):
                found[f"{name}.{member}"] = [type(item).__name__]
            else:
                describe_value(f"{name}.{member}", item, found)
    return found


def _is_ours(value):
    return type(value).__module__.startswith("latentcache")


def names():
    found = describe_value("latentcache.__version__", lc.__version__, {})
    for path in ("latentcache", "latentcache.sources", "latentcache.layouts"):
        module = import_module(path)
        for name in module.__all__:
            if inspect.isclass(value := getattr(module, name)):
                found |= describe_class(f"{path}.{name}", value)
            elif inspect.isroutine(value):
                found |= describe_function(f"{path}.{name}", value)
    errors = import_module("latentcache.errors")
    same = (name for name in lc.__all__ if getattr(errors, name, None) is getattr(lc, name))
    return found | {f"latentcache.errors.{name}": [] for name in same}


def commands(command=app, name="latentcache"):
    found = {name: []}
    for word in command:
        if word.startswith("-"):
            found[f"{name}: {word}"] = []
        else:
            found |= commands(command[word], f"{name} {word}")
    if command.default_command is None:
        return found
    for argument in command.assemble_argument_collection(default_parameter=app.default_parameter):
        if argument.children:  # This is a group of options, and each of them is listed as well.
            continue
        count, repeats = argument.token_count()
        facts = ["takes a value" if count else "takes no value", *(["repeats"] if repeats else [])]
        facts += [f"choice {choice}" for choice in argument.get_choices() or ()]
        default = argument.field_info.default
        default = None if default in ((), []) else getattr(default, "value", default)
        facts.append(REQUIRED if argument.required else f"default {default}")
        spellings = [each for each in argument.names if each.startswith("-")]
        if argument.index is not None:
            spellings.append(f"argument {argument.index}")
        for spelling in spellings:
            found[f"{name}: {spelling}"] = facts
    return found


@contextlib.contextmanager
def _workspace(name):
    """Work in a new folder with the release's files, so that no part changes another's input."""
    with contextlib.chdir(released.copy_to(name)), warnings.catch_warnings():
        warnings.simplefilter("ignore", lc.LatentCacheWarning)
        shutil.copytree("datasets/episodes", "damaged")
        builders.video_file(Path("damaged"), 0).unlink()
        yield


def _damage(cache):
    """Change one bit in the rows of the stream that `_BLOCKS` made."""
    rows = lc.open(cache).read("blocks/top", 1).tobytes()
    [shard] = (file for file in Path(cache).glob("shards/*/*") if rows in file.read_bytes())
    shard.chmod(0o644)
    shard.write_bytes(shard.read_bytes().replace(rows, bytes([rows[0] ^ 1]) + rows[1:]))


def _reference():
    lc.export("caches/episodes", "lingbot", format="lingbot-va", streams="wan", progress=False)
    return min(Path("lingbot").rglob("*.pth"))


def _cache_to_probe():
    """A report only fits probes if there are enough episodes to hold some out."""
    latents = np.random.default_rng(0).normal(size=(400, 2)).astype(np.float32)
    files = builders.write_flat_npy(Path("many"), latents, 2 * latents, np.full(20, 20))
    lc.import_latents(files, "probed", format="flat-npy", progress=False)
    return "probed"


def _while_a_build_runs(look):
    """Return what `look` gave during the last call of a build's encoder."""
    seen = []

    def encoder(pixels):
        with contextlib.suppress(lc.LatentCacheError):  # At first, there is no cache.
            seen.append(look())
        return pixels.mean((2, 3))

    lc.encode("datasets/episodes", "running", encoder, name="slow", device="cpu", progress=False)
    return seen[-1]


def results():
    """Call every public function, and describe what it returns."""
    found, quiet, on_cpu = {}, {"progress": False}, {"trust_code": True, "device": "cpu"}

    def add(name, value):
        describe_value(name, value, found)
        return value

    with _workspace("results"):
        add("inspect()", lc.inspect("datasets/episodes", deep=True, **quiet))
        add("encode()", lc.encode("damaged", "new", _BLOCKS, skip_bad=True, device="cpu", **quiet))
        add("status()", lc.status("new", **quiet))
        add("status()", _while_a_build_runs(lambda: lc.status("running", **quiet)))
        add("verify()", lc.verify("new", reencode=1, **on_cpu, **quiet))
        against = {"against": _reference(), "name": "wan"}
        add("verify()", lc.verify("caches/episodes", **against, **on_cpu, **quiet))
        add("report()", lc.report(_cache_to_probe(), "report.html", **quiet))
        add("export()", lc.export("new", "flat", format="flat-npy", **quiet))
        add("import_latents()", lc.import_latents("flat", "again", format="flat-npy", **quiet))

        cache = add("open()", lc.open("new"))
        add("open().encoder()", cache.encoder("blocks", **on_cpu))
        add("open().clips()", lc.open("caches/episodes").clips("wan/top", 1))
        add("open().stats()", cache.stats("action"))
        training, validation = cache.split([2])
        fields = {
            "z": lc.Window("blocks/top"),
            "a": lc.Window("action", [0, 1], normalize="zscore"),
        }
        samples = add("samples()", training.samples(fields))
        add("batches().state_dict()", add("batches()", samples.batches(2)).state_dict())
        if isinstance(add("dataset()", samples.dataset()), torch.utils.data.Dataset):
            found["dataset()"].append("torch Dataset")

        policy = runpy.run_path("released_policy.py", run_name="released_policy")["Policy"]()
        ports = {"inputs": ["z"], "target": "a", "build": "released_policy.py:Policy"}
        saving = {"samples": samples, "held_out": validation, "trust_code": True}
        add("save_bundle()", lc.save_bundle("ship", policy, **ports, **saving))
        add("check_bundle()", lc.check_bundle("ship"))
        add("load_bundle()", lc.load_bundle("ship", **on_cpu))
        file = released.write_set(Path(), {"run": {"encoder": _BLOCKS}})
        add("build_bundle()", lc.build_bundle(file, "built", allow_pickle=True, **quiet))

        _damage("new")
        add("verify()", lc.verify("new", repair=True, **on_cpu, **quiet))
        add("drop()", lc.drop("new", "blocks"))
        add("gc()", lc.gc("new", keep=0))
    return found


def outputs():
    """Run every command but `demo`, and describe its exit status and its `--json` object."""
    found = {}

    def add(name, command, done=None):
        done = done or released.run(*command.split(), "--json")
        describe_value(name, json.loads(done.out), found)
        found[f"latentcache {command}"] = [f"exit status {done.code}"]

    with _workspace("outputs"):
        encode = f"encode damaged new --device cpu --encoder {_BLOCKS}"
        trusted = "--trust-code --device cpu"
        add("inspect", "inspect datasets/episodes --deep")
        add("inspect", "inspect damaged")
        add("refusal", encode)
        add("encode --dry-run", f"{encode} --skip-bad --dry-run")
        add("encode", f"{encode} --skip-bad")
        add("refusal", f"{encode} --skip-bad --size 8")
        add("refusal", "status absent")
        add("refusal", "drop new absent")
        add("wrong usage", f"{encode} --size large")
        add("wrong usage", f"{encode} --fit badly")
        add("wrong usage", "encode damaged new")
        add("wrong usage", "status new --no-such-flag")
        add("wrong usage", "no-such-command")
        add("status", "status new")
        add("status", "status new --source datasets/episodes")
        running = _while_a_build_runs(lambda: released.run("status", "running", "--json"))
        add("status", "status running", running)
        add("verify", f"verify new --reencode 1 {trusted}")
        add("verify", f"verify caches/episodes --as wan --against {_reference()} --device cpu")
        add("report", f"report {_cache_to_probe()} --out report.html")
        add("export", "export new flat --format flat-npy")
        add("import", "import flat again --format flat-npy")

        released.write_set(Path(), {"run": {"encoder": _BLOCKS}})
        add("refusal", "bundle build set.yaml --out built")
        add("bundle build", "bundle build set.yaml --out built --allow-pickle")
        add("bundle check", f"bundle check built {trusted}")
        Path("set/blocks_e0001/card.yaml").unlink()
        add("bundle check", "bundle check set")

        _damage("new")
        add("verify", "verify new")
        add("verify", f"verify new --repair {trusted}")
        add("drop", "drop new blocks")
        add("gc", "gc new --keep 0")
    return found


PARTS = {"names": names, "commands": commands, "results": results, "outputs": outputs}
