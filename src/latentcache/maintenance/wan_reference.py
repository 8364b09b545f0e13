"""Reproducing a reference latent file from its dataset."""

from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from latentcache._util import text
from latentcache._util.hashing import DigestCache
from latentcache._util.types import Array, Json
from latentcache.encoders.compare import RowError
from latentcache.encoders.defaults import fill_defaults
from latentcache.encoders.loaded import LoadedEncoder
from latentcache.encoders.settings import Settings
from latentcache.encoders.spec import EncoderSpec
from latentcache.errors import NotFoundError, SourceError, UsageError
from latentcache.layouts.lingbot_va.latent_files import Reference, read_reference
from latentcache.maintenance import wan_diagnosis
from latentcache.scan.location import reopen
from latentcache.scan.scanner import EpisodeScan, SourceScanner
from latentcache.sources import Source, open_source
from latentcache.store.manifest import Manifest, Stream
from latentcache.store.texts import task_at

if TYPE_CHECKING:
    import torch

Verdict = tuple[list[Json], list[str]]
"""The comparisons, and the problems."""

_TOLERANCE = {"video": 0.02, "text": 0.05}
"""These leave room for a reference that was computed in bfloat16."""
_ROUNDING = 0.005
"""Up to this error, storage in bfloat16 explains everything."""


def check_settings(
    file: Path,
    spec: EncoderSpec,
    given: Settings,
    source: Path | None,
    device: "str | torch.device",
    tolerance: float | None,
) -> Verdict:
    """Run Wan as `encode` would, at the size, stride and text length of the reference."""
    reference = read_reference(file)
    if not spec.geometry.frames:
        raise UsageError(f"{spec.label} is no Wan folder. Name one with --encoder.")
    given = replace(given, kind="clips", stride=reference.frames.step)
    if reference.video is not None:
        height, width = (side * spec.geometry.pixels for side in reference.video.shape[2:])
        given = replace(given, size=(height, width))
    if reference.embedding is not None and spec.text_encoder:
        given = replace(given, max_tokens=max(2, len(reference.embedding)))
    loaded = LoadedEncoder(spec, fill_defaults(given, spec, resized=True), device, DigestCache())
    return _check(
        reference, loaded, lambda: open_source(source or _dataset_around(file)), [], tolerance
    )


def check_recipe(
    file: Path,
    manifest: Manifest,
    name: str,
    loaded: LoadedEncoder,
    source: Path,
    tolerance: float | None,
) -> Verdict:
    streams = [s for s in manifest.streams.values() if s.encoder == name and s.camera]
    return _check(
        read_reference(file), loaded, lambda: reopen(manifest, source).source, streams, tolerance
    )


def _check(
    reference: Reference,
    loaded: LoadedEncoder,
    open_dataset: Callable[[], Source],
    streams: list[Stream],
    tolerance: float | None,
) -> Verdict:
    with nullcontext() if reference.video is None else closing(open_dataset()) as source:
        results = list(_ReferenceCheck(reference, loaded, source, streams, tolerance).run())
    return [part for part, _ in results if part], [problem for _, problem in results if problem]


@dataclass
class _ReferenceCheck:
    reference: Reference
    loaded: LoadedEncoder
    source: Source | None
    """None for a reference that has only a text."""
    streams: list[Stream]
    """Those of the cameras, if the settings are a cache's."""
    tolerance: float | None

    def run(self) -> Iterator[tuple[Json | None, str | None]]:
        """Yield a comparison for text and for video, each with what is wrong, if anything."""
        scanner, found, words = None, None, self.reference.text
        if self.source:
            scanner = SourceScanner(
                self.source, [self._camera()], DigestCache(), threads=1, progress=False
            )
            found = self._examine(scanner)
            marked = (w for start, _, w in found.segments if start == self.reference.start)
            own = next(marked, task_at(found.tasks, self.reference.start) or "")
            words = own if words is None else words
        if self.reference.embedding is not None:
            yield self._check_text(self.reference.embedding, words or "")
        if scanner and found and self.reference.video is not None:
            yield self._check_video(self.reference.video, scanner, found)

    def _check_text(self, expected: Array, words: str) -> tuple[Json | None, str | None]:
        if not (limit := self.loaded.settings.max_tokens):
            return None, "The text cannot be checked: the Wan folder has no `text_encoder`."
        encoder = self.loaded.text_encoder()
        rows = encoder.encode([words])[""].float().cpu().numpy()
        tokens = min(limit, encoder.count_tokens(words))
        if rows.shape[1] != expected.shape[1] or len(expected) not in (limit, tokens):
            return None, (
                f"The text has shape {list(expected.shape)} in the reference, and "
                f"{[limit, rows.shape[1]]} here. Likely cause: text padding to another length "
                "(--max-tokens), or another text model."
            )
        ours = np.pad(rows, ((0, limit - len(rows)), (0, 0)))[: len(expected)]
        # Rows that are zero on both sides would shrink the usual norm.
        used = ours.any(1) | expected.any(1)
        gap = RowError(expected[used]).add(ours[used])
        cause = wan_diagnosis.of_text(ours, expected, tokens) if gap.relative > _ROUNDING else None
        return self._verdict("text", gap, cause, "another text model, or another text")

    def _check_video(
        self, expected: Array, scanner: SourceScanner, found: EpisodeScan
    ) -> tuple[Json | None, str | None]:
        camera, frames, settings = scanner.cameras[0], self.reference.frames, self.loaded.settings
        stream = next((s for s in self.streams if s.camera == camera), None)
        if frames.step != settings.stride and len(frames) > 1:
            return None, (
                f"The reference has a stride of {frames.step}, and the cache {settings.stride}. "
                f"Encode with --stride {frames.step}."
            )
        if frames[0] < self.reference.start:
            return None, (
                f"The reference's `frame_ids` start at {frames[0]}, before its segment at "
                f"{self.reference.start}. Likely cause: a frame shift, from ids that do not count "
                "from the episode's start."
            )
        if frames[-1] >= found.episode.length:
            raise SourceError(
                f"The reference takes frame {frames[-1]} of episode {found.episode.number}, which "
                f"has {found.episode.length} frames here. Give its own dataset with --source."
            )
        size = settings.size_for(stream.reads if stream else {})
        clip = wan_diagnosis.ClipAttempt(
            self.loaded, scanner, found.episode, frames, replace(settings, size=size)
        )
        if (ours := clip.encode()).shape != expected.shape:
            cause = ("the number of frames", "another VAE", "the resize: pass another --size")
            axis = next(a for a in range(4) if ours.shape[a] != expected.shape[a])
            return None, (
                f"The video's latents have shape {list(expected.shape)} in the reference, and "
                f"{list(ours.shape)} here. Likely cause: {cause[min(axis, 2)]}."
            )
        gap, cause_found = RowError(expected).add(ours), None
        if gap.relative > _ROUNDING:
            cause_found = wan_diagnosis.of_video(clip, ours, expected)
        return self._verdict("video", gap, cause_found, "other weights, frames or preprocessing")

    def _verdict(
        self, part: str, gap: RowError, cause: str | None, otherwise: str
    ) -> tuple[Json, str | None]:
        """An error within the tolerance still fails if some other recipe removes most of it."""
        limit = _TOLERANCE[part] if self.tolerance is None else self.tolerance
        ok = gap.relative <= limit and cause is None
        problem = (
            f"The {part} differs from the reference: absolute error {gap.absolute:.2g}, relative "
            f"{gap.relative:.2g}. Likely cause: {cause or otherwise}."
        )
        return {"part": part, "ok": ok, "cause": cause} | gap.errors(), None if ok else problem

    def _camera(self) -> str:
        assert self.source
        known = [s.input for s in self.streams] or self.source.cameras
        folder = self.reference.path.parent.name
        if len(known) == 1 and folder not in self.source.cameras:
            return known[0]
        try:
            return text.resolve(folder, self.source.cameras, "camera")
        except NotFoundError as error:
            raise UsageError(f"A reference's folder is named for its camera. {error}") from None

    def _examine(self, scanner: SourceScanner) -> EpisodeScan:
        number = self.reference.episode
        if number is None:
            raise UsageError(
                f"Cannot tell which episode {self.reference.path.name} is of. Name it "
                "episode_NUMBER_START_END.pth."
            )
        scanner.scan(episode for episode in scanner.source.episodes if episode.number == number)
        found = scanner.found.get(number)
        if found is None or scanner.cameras[0] in found.problems:
            fault = found.problems[scanner.cameras[0]] if found else "there is no such episode"
            raise SourceError(
                f"Cannot read episode {number} of {scanner.source.path}: {fault}. Give the "
                "reference's own dataset with --source."
            )
        return found


def _dataset_around(file: Path) -> Path:
    for folder in file.parents[:4]:
        if (folder / "meta" / "info.json").is_file():
            return folder
    raise UsageError(f"{file} lies in no dataset. Give the one that it was made of with --source.")
