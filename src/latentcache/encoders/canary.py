"""The canary: an encoder's output for a fixed input.

A digest of the weights cannot detect edited code, a changed helper file or a library upgrade.
The canary does, because it runs them. Caches and bundles store it and compare against it.
"""

import json
import math
from collections.abc import Mapping

import numpy as np

from latentcache._util.kinds import Reads, StreamKind
from latentcache._util.types import Array
from latentcache.encoders import compare
from latentcache.encoders.base import Encoder, EncoderBatch
from latentcache.encoders.loaded import LoadedEncoder
from latentcache.encoders.precision import lowest, observe_precision
from latentcache.encoders.settings import Size
from latentcache.errors import EncoderError

CanaryOutput = Mapping[str, Array]
"""An encoder's outputs for the fixed input, by name, computed without `--precision`."""


class Canary:
    """Runs one loaded encoder on the fixed input of a stream, once for each distinct input.

    The fixed input depends on the stream's `kind`, its camera's `frame_size` and its `reads`.
    """

    def __init__(self, loaded: LoadedEncoder) -> None:
        self._loaded, self._outputs = loaded, dict[str, CanaryOutput]()

    def output(self, kind: StreamKind, frame_size: Size | None, reads: Reads) -> CanaryOutput:
        """Return the encoder's output for the fixed input."""
        native = None if self._loaded.settings.size_for(reads) else frame_size
        key = json.dumps([kind, native, reads], sort_keys=True)
        if key not in self._outputs:
            encoder = self._loaded.encoder(kind)
            # Load first, since converting a checkpoint's weights is not computing in their type.
            model, batch = encoder.model(), encoder.canary(native, reads)
            with observe_precision() as seen:
                self._outputs[key] = _encode(encoder, batch)
            self._loaded.observe({kind: lowest(seen.precision, model.precision)})
            self._loaded.forget_state()
        return self._outputs[key]

    def tolerance(self, kind: StreamKind) -> float:
        """Return the largest `error` that another machine's rounding explains. Call that first."""
        return compare.canary_tolerance(lowest(self._loaded.observed.get(kind)))

    def error(
        self, stored: CanaryOutput, kind: StreamKind, frame_size: Size | None, reads: Reads
    ) -> float:
        """Return the relative error of the encoder's present output against a stored canary."""
        return _largest_error(self.output(kind, frame_size, reads), stored)

    def require_repeatable(self, kind: StreamKind, frame_size: Size | None, reads: Reads) -> None:
        """Raise if a row depends on random draws, on the rest of its batch or on earlier calls."""
        together, encoder = self.output(kind, frame_size, reads), self._loaded.encoder(kind)
        batch = encoder.canary(frame_size, reads)
        singles = [_encode(encoder, batch[at : at + 1]) for at in range(len(batch))]
        try:
            alone = {name: np.concatenate([each[name] for each in singles]) for name in together}
        except (KeyError, ValueError):
            alone = {}
        error = _largest_error(alone, together)
        if error > max(self.tolerance(kind), 10 * compare.CANARY_TOLERANCE):
            raise EncoderError(
                f"The encoder gives one {encoder.item} different results alone and in a batch, or "
                f"from call to call (relative error {error:.2g}), so its latents cannot be cached. "
                "Remove sampling, dropout, statistics over the batch and unmasked padding; for a "
                "VAE, return `mu` and `logvar`."
            )


def _encode(encoder: Encoder, batch: EncoderBatch) -> CanaryOutput:
    return {name: rows.cpu().numpy() for name, rows in encoder.encode(batch, float32=True).items()}


def _largest_error(found: CanaryOutput, expected: CanaryOutput) -> float:
    if found.keys() != expected.keys():
        return math.inf
    return max(compare.relative_error(found[name], expected[name]) for name in expected)
