"""Writing policies into a bundle, which is proved before it takes its place."""

import itertools
import math
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from importlib import metadata
from numbers import Real
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import yaml
from torch import nn

from latentcache._util import text
from latentcache._util.import_graph import SourceFiles, is_installed
from latentcache._util.paths import absolute, find_location
from latentcache._util.types import Array, Json
from latentcache._util.user_code import BundleImporter, parse_reference, public_name
from latentcache.bundle import check, checksums, directory, module_state, serialization
from latentcache.bundle.contract import Contract, card_of
from latentcache.bundle.directory import Bundle, write_json
from latentcache.bundle.encoders import store_encoder
from latentcache.bundle.factory_call import FactoryCall
from latentcache.bundle.policy import Policy, explain_policy
from latentcache.bundle.save import recording, validate
from latentcache.bundle.save.describe import Description, measure_rate, statistics_of
from latentcache.bundle.save.staging import staged
from latentcache.encoders.factories import has_run
from latentcache.encoders.spec import EncoderLike
from latentcache.errors import BundleError, UsageError, require_choice, require_whole
from latentcache.pipeline.identity import load_verified_encoder
from latentcache.scan.location import source_path
from latentcache.store import tensorfile
from latentcache.store.snapshot import Snapshot

Output = Literal["normalized", "raw"]


@dataclass(frozen=True, kw_only=True)
class Options:
    build: str
    args: Mapping[str, Any] = field(default_factory=dict)
    call: str | None = None
    files: Sequence[str | Path] = ()
    ignore: Sequence[str] = ()
    output: Output | None = None
    exec_n: int = 1
    action_hz: float | None = None
    hold: int | None = None
    """The source frames that an action lasts, where the target has one offset and cannot say."""
    encoder: EncoderLike | Mapping[str, EncoderLike] | None = None
    source: str | os.PathLike[str] | None = None
    trust_code: bool = False

    def __post_init__(self) -> None:
        require_choice("output", self.output or "raw", ("normalized", "raw"))
        require_whole(1, exec_n=self.exec_n or 0)
        hz = self.action_hz
        if hz is not None and not (isinstance(hz, Real) and 0 < hz < math.inf):
            raise UsageError(f"action_hz cannot be {hz!r}. Give a rate above 0.")
        if not isinstance(self.args, Mapping):
            raise UsageError(f"args cannot be {self.args!r}. Give a dict of `build`'s arguments.")
        for name in ("files", "ignore"):
            if isinstance(value := getattr(self, name), str | os.PathLike):
                object.__setattr__(self, name, [value])


_ALWAYS_USED = ("numpy", "torch", "transformers", "diffusers")


@dataclass(frozen=True)
class Code:
    """A policy's source, once it is in the bundle."""

    blueprint: FactoryCall
    call: str | None
    runtime: BundleImporter


@contextmanager
def writing(out: str | os.PathLike[str]) -> Iterator["Writer"]:
    if BundleImporter.importing:
        raise BundleError(
            f"{BundleImporter.importing[-1]} exports a bundle when it is imported. Move the "
            'policy to a file of its own, or put the rest under `if __name__ == "__main__":`.'
        )
    place = absolute(out).resolve()
    # Models are made here, which must not disturb a training run that goes on.
    with staged(place) as (root, scratch), torch.random.fork_rng([]):
        yield (writer := Writer(place, root, scratch))
        writer.finish()


class Writer:
    report: check.BundleReport

    def __init__(self, out: Path, root: Path, scratch: Path) -> None:
        self._out, self.root, self.scratch = out, root, scratch
        self._rows: list[Json] = []
        self._libraries = set[str]()
        self._encoders: dict[tuple[Path, str, str], Json] = {}
        self._device = torch.device("cpu")

    def add_code(self, options: Options) -> Code:
        sources = SourceFiles()

        def add(option: str, written: str) -> str:
            if not (reference := parse_reference(str(written), BundleError, f"in `{option}`")):
                raise UsageError(
                    f"{option} cannot be {written!r}. Write file.py:name or package.module:name."
                )
            return f"{sources.add(reference[0])}:{reference[1]}"

        maker, call = add("build", options.build), options.call and add("call", options.call)
        sources.add_files(options.files, but=self._out)
        sources.write(runtime := self.root / directory.RUNTIME)
        self._libraries |= sources.libraries
        return Code(
            FactoryCall.store(maker, options.args, self.root, all_files=False),
            call,
            BundleImporter(runtime),
        )

    def make(self, code: Code) -> nn.Module:
        """A new policy, from the bundle's copy of its source."""
        with explain_policy(f"Making the policy {code.blueprint.maker}"):
            module = code.blueprint.make(code.runtime, self.root)
        if not isinstance(module, nn.Module):
            raise BundleError(
                f"{code.blueprint.maker} returned a {type(module).__name__}. Name a class or a "
                "function that gives a `torch.nn.Module`."
            )
        for name in {type(part).__module__ for part in module.modules()}:
            if public_name(name) == name and not is_installed(sys.modules.get(name)):
                raise BundleError(
                    f"The policy uses the module {name}, which no import statement in its source "
                    "names, so the bundle would lack it. Import it there."
                )
        return module

    def add_policy(
        self,
        label: str,
        trained: nn.Module,
        code: Code,
        description: Description,
        options: Options,
        *,
        held_out: Array | None,
        provenance: Mapping[str, Any],
        card: Mapping[str, Any],
    ) -> tuple[Policy, Json]:
        """`provenance` and `card` add to what is known here. Returns the policy and its card."""
        home, snapshot = self.root / label, description.snapshot
        home.mkdir()
        tensors = itertools.chain(trained.parameters(), trained.buffers())
        self._device = device = next((tensor.device for tensor in tensors), torch.device("cpu"))
        module_state.require_fitted(trained, options.ignore)
        rebuilt = self.make(code)
        carried = module_state.capture(trained, rebuilt, options.ignore, code.blueprint.args)
        serialization.write(home / directory.WEIGHTS, carried, device)

        with explain_policy(f"Importing {code.call}"):
            call = code.runtime.find(code.call) if code.call else None
        contract, samples = self._contract(code, description, options), description.samples
        policy = validate.check_stateless(
            Policy(trained, call, contract, samples.stats, device), samples, options.ignore
        )
        validate.require_same_actions(policy, rebuilt, samples)
        write_json(home / directory.CONTRACT, asdict(contract := policy.contract))
        statistics = statistics_of(description)
        (home / directory.STATISTICS).write_bytes(tensorfile.serialize(statistics))
        source = source_path(snapshot.folder, snapshot.manifest, options.source or None)
        recorded = recording.record(description, contract, policy, source)
        serialization.write(home / directory.RECORDING, recorded)

        card = card_of(contract) | dict(card)
        (home / directory.CARD).write_text(
            yaml.safe_dump(card, sort_keys=False, default_flow_style=None)
        )
        score = None
        if held_out is not None:
            means = [statistics[f"columns/{key}/mean"].ravel() for key in contract.actions]
            score = validate.score(policy, description.evaluation(held_out), np.concatenate(means))
        shared = ("views", "obs_horizon", "feature_key", "action_hz", "stride")
        row = {"label": label, **provenance, **{name: card[name] for name in shared}}
        row |= {
            "normalized": contract.output == "normalized",
            "encoders": {name: entry["folder"] for name, entry in contract.encoders.items()},
            "dataset": Path(snapshot.manifest.source["path"]).name,
            "held_out": score,
        }
        write_json(home / directory.PROVENANCE, row)
        self._rows.append(row)
        return policy, card

    def finish(self) -> None:
        owners = metadata.packages_distributions() if self._libraries - {*_ALWAYS_USED} else {}
        used = (name for top in self._libraries for name in owners.get(top, ()))
        versions = directory.library_versions(
            [*(n for n in _ALWAYS_USED if n in sys.modules), *used]
        )
        created = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        marker = {"format": directory.FORMAT, "created": created, "versions": versions}
        write_json(self.root / directory.MARKER, marker)
        write_json(self.root / directory.MANIFEST, self._rows)
        checksums.write_sums(self.root)
        self.report = check.inspect(bundle := Bundle(self.root))
        check.add_replay(self.report, bundle, str(self._device), timed=False)
        self.report.path = str(self._out)
        if problems := self.report.problems:
            raise BundleError(
                f"Nothing was exported, as it fails in a fresh process:{text.bullets(problems)}"
            )

    def _contract(self, code: Code, description: Description, options: Options) -> Contract:
        snapshot, target = description.snapshot, description.target
        is_normalized = any(feed.normalized for feed in target)
        if options.output == "normalized" and not is_normalized:
            raise UsageError(
                f'output is "normalized", but {target[0].name!r} has no statistics to undo. Give '
                'it the normalisation that training used, or say "raw".'
            )
        chunk = target[0].chunk
        if options.exec_n > len(chunk):
            raise UsageError(
                f"exec_n is {options.exec_n}, and a chunk has {text.count(len(chunk), 'action')}. "
                "Give up to that."
            )
        rate = measure_rate(snapshot, description.episodes)
        hold = chunk[1] if chunk[1:] else options.hold or 1
        hz = options.action_hz or (rate and round(round(rate, 2) / hold, 6))
        names = {key.encoder for key in description.keys.values() if key.encoder}
        given = options.encoder
        if not isinstance(given, Mapping):
            if given is not None and len(names) > 1:
                raise UsageError(f"Give encoder= as a dict, by name: {text.listing(names)}.")
            given = {} if given is None else dict.fromkeys(names, given)
        places = {text.resolve(name, names, "encoder"): given[name] for name in given}
        return Contract(
            policy=asdict(code.blueprint),
            call=code.call,
            inputs=description.inputs,
            target=target,
            output=options.output or ("normalized" if is_normalized else "raw"),
            exec_n=int(options.exec_n),
            hold=hold,
            action_hz=hz and float(hz),
            input_dtype="float32",
            keys=description.keys,
            encoders={n: self._encoder(snapshot, n, places.get(n), options) for n in sorted(names)},
            names=sorted({stream.input for stream in snapshot.manifest.streams.values()}),
        )

    def _encoder(self, snapshot: Snapshot, name: str, place: Any, options: Options) -> Json:
        entry, cache = snapshot.manifest.encoders[name], snapshot.folder
        if (key := (cache.path, name, str(entry))) not in self._encoders:
            # Code that this program has itself asked to run is not only the cache's word.
            is_known = "file" in entry.hint and has_run(
                find_location(entry.hint["file"], cache.path)
            )
            loaded = load_verified_encoder(
                cache,
                snapshot.manifest,
                name,
                encoder=place,
                args=None,
                device="auto",
                trust_code=options.trust_code or is_known,
            )
            self._encoders[key] = store_encoder(loaded, self.root, self.scratch, self._libraries)
        return self._encoders[key]
