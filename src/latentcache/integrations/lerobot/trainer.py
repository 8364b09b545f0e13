"""Runs LeRobot's training script, with a few of its functions wrapped.

The wrappers collect what the script builds. By the time that it has made its data loaders, the
policy and its preprocessor exist too, so that is when the cache is filled and put to use.
"""

import importlib
import inspect
import logging
import shlex
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from latentcache._util import text
from latentcache.errors import LatentCacheError, UsageError
from latentcache.integrations.lerobot.options import Options, TrainResult
from latentcache.integrations.lerobot.refusals import require_supported

if TYPE_CHECKING:
    from latentcache.integrations.lerobot.lookup import Lookup

_INSTALL = "pip install 'lerobot[training]==0.7.1'"
_INTERRUPTED = 130
_SCRIPT = "lerobot.scripts.lerobot_train"
_READER = "lerobot.datasets.dataset_reader"
_EXTENSION_POINTS = {
    _SCRIPT: {
        "main": "",
        "submit_to_hf": "cfg",
        "make_accelerator": "cfg",
        "make_pre_post_processors": "policy_cfg",
        "make_optimizer_and_scheduler": "cfg policy",
        "make_dataloaders": "cfg dataset eval_dataset",
        "EMA": "model config",
        "_preprocess_dataset_batch": "batch camera_keys rename_map preprocessor",
    },
    _READER: {
        "apply_rgb_transforms": "item transforms camera_keys depth_keys",
        "delta_window": "anchor deltas start end",
        "DatasetReader.get_items": "self indices",
        "DatasetReader._to_relative": "self indices",
        "DatasetReader._get_query_indices": "self abs_idx ep_idx",
        "DatasetReader._get_query_timestamps": "self current_ts query_indices_per_item",
        "DatasetReader._query_hf_dataset": "self query_indices_per_item",
        "DatasetReader._query_videos": "self query_timestamps ep_idx",
    },
}
"""Each function of LeRobot that this package wraps or calls, with its first parameters."""


def train(options: Options, say: Callable[[str], None]) -> TrainResult:
    """Run `lerobot-train` on a cache. `say` is given the lines that the user should see."""
    script = _import_script()
    wrappers = _Wrappers(script, options, say)
    with ExitStack() as stack:
        for name in _EXTENSION_POINTS[_SCRIPT].keys() - {"main"}:
            wrapper = getattr(wrappers, name.lstrip("_").lower())
            stack.enter_context(patch.object(script, name, wrapper))
        stack.enter_context(patch.object(sys, "argv", ["lerobot-train", *options.flags]))
        # LeRobot prints all that reaches the root logger, and our log is only for --verbose.
        stack.enter_context(patch.object(logging.getLogger("latentcache"), "propagate", False))
        try:
            script.main()
        except (ValueError, OSError) as error:
            if wrappers.has_config or isinstance(error, LatentCacheError):
                raise
            raise UsageError(f"LeRobot refuses its flags: {error}") from error
        except KeyboardInterrupt:
            if wrappers.result is None:
                raise
            say(_how_to_resume(options, Path(wrappers.result.output_dir)))
            raise SystemExit(_INTERRUPTED) from None
    if wrappers.result is None:
        raise _unsupported_version(["its trainer never called make_dataloaders"])
    return wrappers.result


def _how_to_resume(options: Options, output_dir: Path) -> str:
    """Write the whole command, because LeRobot refuses --resume beside flags like --policy.path."""
    if not (checkpoint := output_dir / "checkpoints/last/pretrained_model").exists():
        return "Interrupted before the first checkpoint. The cache is kept for the next run."
    resumed = replace(options, flags=["--resume=true", f"--config_path={checkpoint}"])
    words = (str(options.cache) if word is None else word for word in resumed.command())
    return f"Interrupted. To go on from the last checkpoint, run:\n  {shlex.join(words)}"


def _import_script() -> Any:
    """Import LeRobot's training script, and check that all extension points are in place."""
    try:
        modules = {name: importlib.import_module(name) for name in _EXTENSION_POINTS}
        importlib.import_module("accelerate")
    except ImportError as error:
        raise LatentCacheError(
            f"LeRobot's trainer cannot be imported ({text.first_line(error)}). Install it beside "
            f"latentcache, in Python 3.12 or newer: {_INSTALL}"
        ) from error
    moved = [
        f"{module}.{path}({', '.join(parameters.split())}) is not there"
        for module, functions in _EXTENSION_POINTS.items()
        for path, parameters in functions.items()
        if not _has_function(modules[module], path, parameters.split())
    ]
    if moved:
        raise _unsupported_version(moved)
    return modules[_SCRIPT]


def _has_function(module: Any, path: str, first_parameters: list[str]) -> bool:
    found = module
    for name in path.split("."):
        found = getattr(found, name, None)
    if not callable(found):
        return False
    return list(inspect.signature(found).parameters)[: len(first_parameters)] == first_parameters


def _unsupported_version(differences: list[str]) -> LatentCacheError:
    return LatentCacheError(
        f"This LeRobot differs from the one that latentcache can train under:"
        f"{text.bullets(differences)}\nUpgrade latentcache, or run: {_INSTALL}"
    )


class _Wrappers:
    """The replacements for the script's functions, each under the name of what it replaces."""

    def __init__(self, script: Any, options: Options, say: Callable[[str], None]) -> None:
        self._stock = {name: getattr(script, name) for name in _EXTENSION_POINTS[_SCRIPT]}
        self._options, self._say = options, say
        self._lookup: Lookup | None = None
        self.has_config = False
        """Whether LeRobot has read its flags, and found them valid."""
        self.result: TrainResult | None = None

    def submit_to_hf(self, cfg: Any) -> None:
        raise UsageError(
            "--job.target sends the run to another machine, which has no cache. Leave it out, "
            "and run this command on that machine."
        )

    def make_accelerator(self, cfg: Any) -> Any:
        self.has_config = True
        require_supported(cfg, self._options)
        self._accelerator = self._stock["make_accelerator"](cfg)
        return self._accelerator

    def make_pre_post_processors(self, *args: Any, **kwargs: Any) -> Any:
        processors = self._stock["make_pre_post_processors"](*args, **kwargs)
        self._preprocessor = processors[0]
        return processors

    def make_optimizer_and_scheduler(self, cfg: Any, policy: Any) -> Any:
        self._policy = policy  # With PEFT, this is the wrapped policy.
        self._trainable = [weight for weight in policy.parameters() if weight.requires_grad]
        return self._stock["make_optimizer_and_scheduler"](cfg, policy)

    def make_dataloaders(self, cfg: Any, dataset: Any, eval_dataset: Any, *args: Any) -> Any:
        # These import torch and LeRobot, which are known to be there only by now.
        from latentcache.integrations.lerobot.setup import use_cache
        from latentcache.integrations.lerobot.step import Step

        loaders = self._stock["make_dataloaders"](cfg, dataset, eval_dataset, *args)
        stock_preprocess, cameras = (
            self._stock["_preprocess_dataset_batch"],
            dataset.meta.camera_keys,
        )
        step = Step(
            policy=self._policy,
            accelerator=self._accelerator,
            preprocessor=self._preprocessor,
            collate=loaders[0].collate_fn,
            preprocess=lambda batch: stock_preprocess(
                dict(batch), cameras, cfg.rename_map, self._preprocessor
            ),
        )
        datasets = [dataset] if eval_dataset is None else [dataset, eval_dataset]
        say = self._say if self._accelerator.is_main_process else lambda _: None
        self._lookup, self.result = use_cache(cfg, step, datasets, self._options, say)
        return loaders

    def ema(self, model: Any, config: Any) -> Any:
        """Average the weights that `--freeze` froze too, as a stock checkpoint has them all."""
        frozen = [weight for weight in self._trainable if not weight.requires_grad]
        with ExitStack() as stack:
            for weight in frozen:
                stack.callback(weight.requires_grad_(True).requires_grad_, False)
            return self._stock["EMA"](model, config)

    def preprocess_dataset_batch(self, batch: Any, *args: Any) -> Any:
        if self._lookup:
            return self._lookup.preprocess(batch)
        return self._stock["_preprocess_dataset_batch"](batch, *args)
