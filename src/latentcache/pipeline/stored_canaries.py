"""Judges a loaded encoder by the canaries in a cache, with a tolerance that suits its precision."""

import math

from latentcache._util.hashing import Hasher
from latentcache._util.types import Json
from latentcache.encoders.canary import Canary, CanaryOutput
from latentcache.encoders.code_files import has_other_code
from latentcache.encoders.compare import CANARY_TOLERANCE, canary_tolerance
from latentcache.encoders.loaded import LoadedEncoder
from latentcache.encoders.precision import runtime_digest
from latentcache.store import tensorfile
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Stream


class StoredCanaries:
    """Runs an encoder on its streams' fixed inputs, and compares the outputs with stored ones.

    A half-precision model rounds otherwise on other kernels, and is then given a wide tolerance.
    That would also let a small edit pass. So the encoder's hint records, under `runtimes`, where
    each canary is reproduced exactly, and there the tolerance is narrow.
    """

    def __init__(self, folder: CacheDir, loaded: LoadedEncoder) -> None:
        self._folder, self._loaded, self._canary = folder, loaded, Canary(loaded)
        self._runtime = runtime_digest(loaded.device)
        self._repeatable_kinds: set[str] = set()

    def output(self, stream: Stream) -> CanaryOutput:
        """Return the encoder's output for a stream's fixed input."""
        return self._canary.output(stream.kind, stream.frame_size, stream.reads)

    def digest(self, stream: Stream) -> str:
        """Return the name of the table that would hold `output`."""
        return Hasher(tensorfile.serialize(self.output(stream))).hexdigest()

    def require_repeatable(self, stream: Stream) -> None:
        """Raise `EncoderError` if the encoder is random. Each kind of stream is tested once."""
        if stream.kind not in self._repeatable_kinds:
            self._canary.require_repeatable(stream.kind, stream.frame_size, stream.reads)
            self._repeatable_kinds.add(stream.kind)

    def differences(self, stream: Stream, canary: str, recorded: Json, present: Json) -> list[str]:
        """Return a line if the encoder does not reproduce the stored canary with this digest.

        `recorded` is the hint in the manifest, and `present` is this encoder's. Both may be empty.
        """
        stored = self._folder.read_table(canary)
        error = self._canary.error(stored, stream.kind, stream.frame_size, stream.reads)
        precisions = recorded.get("precision", {})
        self._loaded.observe(precisions)
        if recorded.get("runtimes", {}).get(canary) != self._runtime:
            limit = self._canary.tolerance(stream.kind)
        elif has_other_code(recorded, present):
            limit = CANARY_TOLERANCE
        else:
            limit = canary_tolerance(precisions.get(stream.kind, "float32"), same_kernels=True)
        if error <= limit:
            return []
        by = f"by a relative error of {error:.2g}, where rounding allows {limit:.2g}"
        how = "in shape" if error == math.inf else by
        return [
            f"the canary: its output for fixed input differs {how}, so the encoder's code, a file "
            "that it reads or a library has changed"
        ]

    def record(self, streams: list[Stream], recorded: Json) -> Json:
        """Return the hint's entries `precision` and `runtimes`, given the hint so far."""
        precisions, known = self._loaded.observed, recorded.get("runtimes", {})
        if self._loaded.spec.checkpoint and not precisions:
            return {}
        runtimes = {s.canary: known[s.canary] for s in streams if s.canary in known}
        for stream in streams:
            if stream.canary not in runtimes and stream.canary == self.digest(stream):
                runtimes[stream.canary] = self._runtime
        entries = {"precision": dict(precisions), "runtimes": runtimes}
        return {name: entry for name, entry in entries.items() if entry}
