"""Writes the files of a bundle, and replays it before it replaces an earlier one."""

import itertools
import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path

import numpy as np
import torch
import yaml
from torch import nn

from latentcache._util import text
from latentcache._util.import_graph import SourceFiles, is_installed
from latentcache._util.paths import absolute
from latentcache._util.types import Json
from latentcache._util.user_code import BundleImporter, parse_reference, public_name
from latentcache.bundle import check, checksums, directory, module_state, serialization
from latentcache.bundle.columns import action_positions
from latentcache.bundle.contract import Contract
from latentcache.bundle.directory import BundleDir, write_json
from latentcache.bundle.factory_call import FactoryCall
from latentcache.bundle.policy import PolicyCaller, explain_policy_failure
from latentcache.bundle.save import recording, staging, validate
from latentcache.bundle.save.card import make_card
from latentcache.bundle.save.describe import TrainingData
from latentcache.bundle.save.encoder_store import EncoderStore
from latentcache.bundle.save.options import SaveOptions
from latentcache.errors import BundleError, UsageError
from latentcache.scan.location import source_path
from latentcache.store import tensorfile

_log = logging.getLogger(__name__)

_CORE_LIBRARIES = {"numpy", "torch", "transformers", "diffusers"}
"""If these are loaded, their versions are recorded even if the user's code does not import them."""


@dataclass(frozen=True)
class PolicyCode:
    """A policy's source code once it is in the bundle, with the options that named it."""

    options: SaveOptions
    factory: FactoryCall
    call: str | None
    """The `call` option, as the `module:name` that `importer` finds."""
    importer: BundleImporter


@contextmanager
def writing_bundle(out: str | os.PathLike[str]) -> Iterator["BundleWriter"]:
    """Yield a writer. When the block ends, finish the bundle and move it to `out`."""
    if BundleImporter.importing:
        raise BundleError(
            f"{BundleImporter.importing[-1]} exports a bundle when it is imported. Move the "
            'policy to a file of its own, or put the rest under `if __name__ == "__main__":`.'
        )
    out = absolute(out).resolve()
    # Building a model draws random numbers, which must not disturb a training run that continues.
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with staging.staged(out) as (root, scratch), torch.random.fork_rng(gpus, device_type="cuda"):
        writer = BundleWriter(out, root, scratch)
        yield writer
        writer.finish()


class BundleWriter:
    """Fills `root`, the folder that will become `out`, and keeps temporary files in `scratch`.

    For each policy, call `add_code` and then `add_policy`.
    """

    report: check.BundleReport
    """The result of the final check, which `finish` sets."""

    def __init__(self, out: Path, root: Path, scratch: Path) -> None:
        self._out, self.root, self.scratch = out, root, scratch
        self._manifest: list[Json] = []
        self._format = 1
        self._libraries: set[str] = set()
        """The top-level names of the installed libraries that the copied source imports."""
        self._encoders = EncoderStore(root, scratch, self._libraries)
        self._device = torch.device("cpu")
        """The device of the last policy, on which the final replay runs."""

    def add_code(self, options: SaveOptions) -> PolicyCode:
        """Copy a policy's source code, and the files that its arguments name."""
        sources = SourceFiles()

        def add(option: str, written: str) -> str:
            if not (reference := parse_reference(str(written), BundleError, f"in `{option}`")):
                raise UsageError(
                    f"{option} cannot be {written!r}. Write file.py:name or package.module:name."
                )
            return f"{sources.add(reference[0])}:{reference[1]}"

        maker = add("build", options.build)
        call = options.call and add("call", options.call)
        sources.add_files(options.files, exclude=self._out)
        sources.write(self.root / directory.RUNTIME)
        self._libraries |= sources.libraries
        factory = FactoryCall.store(maker, options.args, self.root, all_files=False)
        return PolicyCode(options, factory, call, BundleImporter(self.root / directory.RUNTIME))

    def build_module(self, code: PolicyCode) -> nn.Module:
        """Build an untrained policy from the bundle's copy of its source."""
        with explain_policy_failure(f"Making the policy {code.factory.maker}"):
            module = code.factory.run(code.importer, self.root)
        if not isinstance(module, nn.Module):
            raise BundleError(
                f"{code.factory.maker} returned a {type(module).__name__}. Name a class or a "
                "function that gives a `torch.nn.Module`."
            )
        for name in {type(part).__module__ for part in module.modules()}:
            # The modules that come from the bundle have private names.
            if public_name(name) == name and not is_installed(sys.modules.get(name)):
                raise BundleError(
                    f"The policy uses the module {name}, which no import statement in its source "
                    "names, so the bundle would lack it. Import it there."
                )
        return module

    def add_policy(
        self, label: str, trained: nn.Module, code: PolicyCode, data: TrainingData, origin: Json
    ) -> tuple[PolicyCaller, Json]:
        """Check a policy and write its folder. Return its caller and its card.

        `origin` has the entries of `provenance.json` that say where the policy came from.
        """
        options, snapshot = code.options, data.snapshot
        (folder := self.root / label).mkdir()
        tensors = itertools.chain(trained.parameters(), trained.buffers())
        self._device = next((tensor.device for tensor in tensors), torch.device("cpu"))
        _log.info("Rebuilding %s from its copied source, and comparing the two", label)
        module_state.require_fitted(trained, options.ignore)
        rebuilt = self.build_module(code)
        state = module_state.capture(trained, rebuilt, options.ignore, code.factory.args)
        serialization.write(folder / directory.WEIGHTS, state, self._device)

        with explain_policy_failure(f"Importing {code.call}"):
            call = code.importer.find(code.call) if code.call else None
        contract = self._contract(code, data)
        policy = PolicyCaller(trained, call, contract, data.stats, self._device)
        validate.check_stateless(policy, data.samples, options.ignore)
        validate.require_same_actions(policy, rebuilt, data.samples)
        write_json(folder / directory.CONTRACT, policy.contract.to_json())
        self._format = max(self._format, contract.format)

        statistics = data.statistics()
        (folder / directory.STATISTICS).write_bytes(tensorfile.serialize(statistics))
        dataset = source_path(snapshot.folder, snapshot.manifest, options.source or None)
        recorded = recording.record(data, policy, dataset)
        serialization.write(folder / directory.RECORDING, recorded)
        card = make_card(contract, recorded["reference"]["codings"]) | options.card
        card_yaml = yaml.safe_dump(card, sort_keys=False, default_flow_style=None)
        (folder / directory.CARD).write_text(card_yaml)

        score = None
        if data.held_out is not None:
            means = [statistics[f"columns/{key}/mean"].ravel() for key in contract.actions]
            mean = np.concatenate(means)[action_positions(contract)]
            score = validate.score(policy, data.samples_of(data.held_out), mean)
        from_card = ("views", "obs_horizon", "feature_key", "action_hz", "stride")
        provenance = {"label": label, **origin, **{name: card[name] for name in from_card}}
        provenance |= {
            "normalized": contract.output == "normalized",
            "encoders": {name: entry["folder"] for name, entry in contract.encoders.items()},
            "dataset": Path(snapshot.manifest.source["path"]).name,
            "held_out": score,
        }
        write_json(folder / directory.PROVENANCE, provenance)
        self._manifest.append(provenance)
        return policy, card

    def finish(self) -> None:
        """Write the top-level files, and raise unless the bundle replays in a fresh process."""
        # Finding the package that installed each library is slow, so it is avoided if possible.
        packages = metadata.packages_distributions() if self._libraries - _CORE_LIBRARIES else {}
        packages = {name: packages[name] for name in sorted(self._libraries & packages.keys())}
        imported = set(itertools.chain(*packages.values()))
        versions = directory.library_versions(imported | (_CORE_LIBRARIES & sys.modules.keys()))
        created = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        marker = {"format": self._format, "created": created, "versions": versions}
        write_json(self.root / directory.MARKER, marker | {"packages": packages})
        write_json(self.root / directory.MANIFEST, self._manifest)
        checksums.write_checksums(self.root)
        bundle = BundleDir(self.root)
        self.report = check.check_files(bundle)
        check.add_replay(self.report, bundle, str(self._device), for_export=True)
        self.report.path = str(self._out)
        if problems := self.report.problems:
            raise BundleError(
                f"Nothing was exported, as it fails in a fresh process:{text.bullets(problems)}"
            )

    def _contract(self, code: PolicyCode, data: TrainingData) -> Contract:
        """Check the options against the data, copy the encoders, and return the contract."""
        options, target = code.options, data.target
        is_normalized = any(spec.normalized for spec in target)
        if options.output == "normalized" and not is_normalized:
            raise UsageError(
                f'output is "normalized", but {target[0].name!r} has no statistics to undo. Give '
                'it the normalisation that training used, or say "raw".'
            )
        chunk = target[0].chunk
        target[0].require_executable(options.exec_n)
        rate = data.frame_rate()
        hold = chunk[1] if len(chunk) > 1 else options.hold
        hz = options.action_hz or (rate and round(round(rate, 2) / hold, 6))
        return Contract(
            policy=asdict(code.factory),
            call=code.call,
            inputs=data.inputs,
            target=target,
            output=options.output or ("normalized" if is_normalized else "raw"),
            exec_n=int(options.exec_n),
            hold=hold,
            action_hz=hz and float(hz),
            input_dtype="float32",
            keys=data.keys,
            encoders=self._encoders.add_all(data, options),
            names=sorted({stream.input for stream in data.snapshot.manifest.streams.values()}),
        )
