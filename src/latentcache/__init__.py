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
    from latentcache.bundle.check import check_bundle
    from latentcache.bundle.run.load import load_bundle
    from latentcache.bundle.save.api import save_bundle
    from latentcache.bundle.sets.api import build_bundle
    from latentcache.cache import Cache, open
    from latentcache.exporting import export
    from latentcache.inspection import inspect
    from latentcache.maintenance.cleanup import drop, gc
    from latentcache.maintenance.status import status
    from latentcache.maintenance.verify import verify
    from latentcache.pipeline.api import encode, import_latents
    from latentcache.reporting import report
    from latentcache.sampling.fields import Clip, Goal, Label, Text, Window
    from latentcache.sampling.samples import Samples
    from latentcache.sampling.stats import Stats

__version__ = "0.1.0"

__all__ = [
    "BundleError",
    "Cache",
    "CacheError",
    "Clip",
    "EncoderError",
    "Goal",
    "Label",
    "LatentCacheError",
    "LatentCacheWarning",
    "MismatchError",
    "NotFoundError",
    "Samples",
    "SourceError",
    "Stats",
    "Text",
    "UsageError",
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
    "open",
    "report",
    "save_bundle",
    "status",
    "verify",
]

_HOMES = {
    "Cache": "cache",
    "open": "cache",
    "encode": "pipeline.api",
    "export": "exporting",
    "import_latents": "pipeline.api",
    "inspect": "inspection",
    "report": "reporting",
    "status": "maintenance.status",
    "drop": "maintenance.cleanup",
    "gc": "maintenance.cleanup",
    "verify": "maintenance.verify",
    **dict.fromkeys(["Clip", "Goal", "Label", "Text", "Window"], "sampling.fields"),
    "build_bundle": "bundle.sets.api",
    "check_bundle": "bundle.check",
    "load_bundle": "bundle.run.load",
    "save_bundle": "bundle.save.api",
    "Samples": "sampling.samples",
    "Stats": "sampling.stats",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
