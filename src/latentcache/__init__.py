"""Encode robot episodes once, then train on the cached latents at memory speed.

The names in `__all__` are the public interface. Each is imported when it is first used, so
importing latentcache, or opening a cache, loads neither torch nor a decoder.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from latentcache.errors import (
    BundleError,
    CacheError,
    EncoderError,
    LatentCacheError,
    LatentCacheWarning,
    MismatchError,
    NotFoundError,
    SourceError,
    UsageError,
)

if TYPE_CHECKING:
    from latentcache.bundle.check import BundleReport, check_bundle
    from latentcache.bundle.run.load import load_bundle
    from latentcache.bundle.run.preflight.finding import Finding
    from latentcache.bundle.run.runner import Runner
    from latentcache.bundle.save.api import save_bundle
    from latentcache.bundle.sets.api import build_bundle
    from latentcache.cache import Cache, open
    from latentcache.encoders.live import LiveEncoder
    from latentcache.exporting import export
    from latentcache.inspection import Inspection, inspect
    from latentcache.layouts.staging import ExportResult
    from latentcache.maintenance.cleanup import GcResult, drop, gc
    from latentcache.maintenance.status import Status, status
    from latentcache.maintenance.verify import Verification, verify
    from latentcache.mixing import mix
    from latentcache.pipeline.api import encode, import_latents
    from latentcache.pipeline.result import BuildResult
    from latentcache.remote.pulling import pull
    from latentcache.remote.pushing import push
    from latentcache.remote.result import TransferResult
    from latentcache.reporting import Report, report
    from latentcache.sampling.batches import Batches
    from latentcache.sampling.dataset import SampleDataset
    from latentcache.sampling.fields import Clip, Goal, Label, Task, Text, Window
    from latentcache.sampling.mixture.samples import Mixture
    from latentcache.sampling.samples import Samples
    from latentcache.sampling.stats import Stats
    from latentcache.store.tables import ClipInfo

__version__ = "0.2.0"

__all__ = [
    "Batches",
    "BuildResult",
    "BundleError",
    "BundleReport",
    "Cache",
    "CacheError",
    "Clip",
    "ClipInfo",
    "EncoderError",
    "ExportResult",
    "Finding",
    "GcResult",
    "Goal",
    "Inspection",
    "Label",
    "LatentCacheError",
    "LatentCacheWarning",
    "LiveEncoder",
    "MismatchError",
    "Mixture",
    "NotFoundError",
    "Report",
    "Runner",
    "SampleDataset",
    "Samples",
    "SourceError",
    "Stats",
    "Status",
    "Task",
    "Text",
    "TransferResult",
    "UsageError",
    "Verification",
    "Window",
    "build_bundle",
    "check_bundle",
    "drop",
    "encode",
    "export",
    "gc",
    "import_latents",
    "inspect",
    "load_bundle",
    "mix",
    "open",
    "pull",
    "push",
    "report",
    "save_bundle",
    "status",
    "verify",
]

_NAMES_BY_MODULE = {
    "bundle.check": ["BundleReport", "check_bundle"],
    "bundle.run.load": ["load_bundle"],
    "bundle.run.preflight.finding": ["Finding"],
    "bundle.run.runner": ["Runner"],
    "bundle.save.api": ["save_bundle"],
    "bundle.sets.api": ["build_bundle"],
    "cache": ["Cache", "open"],
    "encoders.live": ["LiveEncoder"],
    "exporting": ["export"],
    "inspection": ["Inspection", "inspect"],
    "layouts.staging": ["ExportResult"],
    "maintenance.cleanup": ["GcResult", "drop", "gc"],
    "maintenance.status": ["Status", "status"],
    "maintenance.verify": ["Verification", "verify"],
    "mixing": ["mix"],
    "pipeline.api": ["encode", "import_latents"],
    "pipeline.result": ["BuildResult"],
    "remote.pulling": ["pull"],
    "remote.pushing": ["push"],
    "remote.result": ["TransferResult"],
    "reporting": ["Report", "report"],
    "sampling.batches": ["Batches"],
    "sampling.dataset": ["SampleDataset"],
    "sampling.fields": ["Clip", "Goal", "Label", "Task", "Text", "Window"],
    "sampling.mixture.samples": ["Mixture"],
    "sampling.samples": ["Samples"],
    "sampling.stats": ["Stats"],
    "store.tables": ["ClipInfo"],
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
