"""`verify --against` reproduces a reference: a LingBot-VA latent file that someone else made.

The reference's own text and frames are encoded with Wan, and compared with its latents.
"""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from latentcache._util import text
from latentcache._util.hashing import DigestCache
from latentcache._util.types import Array, Json
from latentcache.encoders.compare import RowError
from latentcache.encoders.defaults import fill_defaults
from latentcache.encoders.loaded import LoadedEncoder
from latentcache.encoders.settings import Settings
from latentcache.encoders.spec import EncoderSpec
from latentcache.errors import NotFoundError, SourceError, UsageError
from latentcache.layouts.lingbot_va.latent_files import ReferenceLatents, read_reference
from latentcache.maintenance.wan_diagnosis import ClipAttempt, diagnose_text, diagnose_video
from latentcache.scan.location import reopen
from latentcache.scan.scanner import EpisodeScan, SourceScanner
from latentcache.sources import Source, open_source
from latentcache.store.manifest import Manifest, Stream
from latentcache.store.tables import task_at

_DEFAULT_TOLERANCE = {"video": 0.02, "text": 0.05}
"""These relative errors leave room for a reference that was computed in bfloat16."""
_ROUNDING_ERROR = 0.005
"""Storage in bfloat16 explains a relative error up to this, so no other cause is looked for."""
_OTHER_CAUSE = {
    "video": "other weights, frames or preprocessing",
    "text": "another text model, or another text",
}
"""What a message suggests if none of the common mismatches explains the error."""

_Result = tuple[RowError, str | None] | str
"""The error with its cause, if one was found, or a message that says why none was measured."""


@dataclass
class ReferenceCheck:
    """Compares a reference's text embedding and video latents with what an encoder computes."""

    reference: ReferenceLatents
    loaded: LoadedEncoder
    open_dataset: Callable[[], Source]
    """Opens the dataset that has the reference's frames. It is not called for a text alone."""
    streams: list[Stream]
    """The encoder's camera streams in the cache. There are none without a cache."""

    def run(self, tolerance: float | None) -> tuple[list[Json], list[str]]:
        """Return the entries for `Verification.against`, and the problems."""
        comparisons, problems = [], []
        for part, result in self._compare_parts():
            if isinstance(result, str):
                problems.append(result)
                continue
            error, cause = result
            limit = _DEFAULT_TOLERANCE[part] if tolerance is None else tolerance
            # An error within the tolerance still fails if another recipe removes most of it.
            ok = error.relative <= limit and cause is None
            comparisons.append({"part": part, "ok": ok, "cause": cause} | error.errors())
            if not ok:
                problems.append(
                    f"The {part} differs from the reference: absolute error {error.absolute:.2g}, "
                    f"relative {error.relative:.2g}. Likely cause: {cause or _OTHER_CAUSE[part]}."
                )
        return comparisons, problems

    def _compare_parts(self) -> Iterator[tuple[str, _Result]]:
        """Yield the results for "text" and "video", as far as the reference has them."""
        reference = self.reference
        if reference.video is None:
            yield "text", self._compare_text(reference.text or "")
            return
        with closing(self.open_dataset()) as source:
            cameras = [self._find_camera(source)]
            scanner = SourceScanner(source, cameras, DigestCache(), threads=1, progress=False)
            scan = self._scan_episode(scanner)
            if reference.embedding is not None:
                yield "text", self._compare_text(self._find_text(scan))
            yield "video", self._compare_video(reference.video, scanner, scan)

    def _compare_text(self, words: str) -> _Result:
        expected = self.reference.embedding
        assert expected is not None
        if not (max_tokens := self.loaded.settings.max_tokens):
            return "The text cannot be checked: the Wan folder has no `text_encoder`."
        encoder = self.loaded.text_encoder()
        rows = encoder.encode([words])[""].float().cpu().numpy()
        tokens = min(max_tokens, encoder.count_tokens(words))
        if rows.shape[1] != expected.shape[1] or len(expected) not in (max_tokens, tokens):
            return (
                f"The text has shape {list(expected.shape)} in the reference, and "
                f"{[max_tokens, rows.shape[1]]} here. Likely cause: text padding to another length "
                "(--max-tokens), or another text model."
            )
        ours = np.pad(rows, ((0, max_tokens - len(rows)), (0, 0)))[: len(expected)]
        # Rows that are zero in both would lower the average norm, and so inflate the error.
        nonzero = ours.any(1) | expected.any(1)
        error = RowError(expected[nonzero]).add(ours[nonzero])
        cause = diagnose_text(ours, expected, tokens) if error.relative > _ROUNDING_ERROR else None
        return error, cause

    def _compare_video(self, expected: Array, scanner: SourceScanner, scan: EpisodeScan) -> _Result:
        frames, settings = self.reference.frames, self.loaded.settings
        if frames.step != settings.stride and len(frames) > 1:
            return (
                f"The reference has a stride of {frames.step}, and the cache {settings.stride}. "
                f"Encode with --stride {frames.step}."
            )
        if frames[0] < self.reference.start:
            return (
                f"The reference's `frame_ids` start at {frames[0]}, before its segment at "
                f"{self.reference.start}. Likely cause: a frame shift, from ids that do not count "
                "from the episode's start."
            )
        if frames[-1] >= scan.episode.length:
            raise SourceError(
                f"The reference takes frame {frames[-1]} of episode {scan.episode.number}, which "
                f"has {scan.episode.length} frames here. Give its own dataset with --source."
            )
        # In a cache, this camera may have a size of its own.
        stream = next((s for s in self.streams if s.camera == scanner.cameras[0]), None)
        settings = replace(settings, size=settings.size_for(stream.reads if stream else {}))
        clip = ClipAttempt(self.loaded, scanner, scan.episode, frames, settings)
        if (ours := clip.encode()).shape != expected.shape:
            # The axes are time, channels, height and width. The first that differs tells why.
            causes = ("the number of frames", "another VAE", "the resize: pass another --size")
            axis = next(axis for axis in range(4) if ours.shape[axis] != expected.shape[axis])
            return (
                f"The video's latents have shape {list(expected.shape)} in the reference, and "
                f"{list(ours.shape)} here. Likely cause: {causes[min(axis, 2)]}."
            )
        error = RowError(expected).add(ours)
        cause = diagnose_video(clip, ours, expected) if error.relative > _ROUNDING_ERROR else None
        return error, cause

    def _find_camera(self, source: Source) -> str:
        """Return the camera that the reference's folder is named after, or else the only camera."""
        candidates = [stream.input for stream in self.streams] or source.cameras
        folder_name = self.reference.path.parent.name
        if len(candidates) == 1 and folder_name not in source.cameras:
            return candidates[0]
        try:
            return text.resolve(folder_name, source.cameras, "camera")
        except NotFoundError as error:
            raise UsageError(f"A reference's folder is named for its camera. {error}") from None

    def _find_text(self, scan: EpisodeScan) -> str:
        """Return the reference's text, or else the dataset's text for its segment or its frames."""
        if self.reference.text is not None:
            return self.reference.text
        segment_texts = (words for at, _, words in scan.segments if at == self.reference.start)
        return next(segment_texts, task_at(scan.tasks, self.reference.start) or "")

    def _scan_episode(self, scanner: SourceScanner) -> EpisodeScan:
        """Scan the reference's episode, and raise if its frames cannot be read."""
        number = self.reference.episode
        if number is None:
            raise UsageError(
                f"Cannot tell which episode {self.reference.path.name} is of. Name it "
                "episode_NUMBER_START_END.pth."
            )
        scanner.scan(episode for episode in scanner.source.episodes if episode.number == number)
        scan = scanner.scans.get(number)
        if scan is None or scanner.cameras[0] in scan.problems:
            problem = scan.problems[scanner.cameras[0]] if scan else "there is no such episode"
            raise SourceError(
                f"Cannot read episode {number} of {scanner.source.path}: {problem}. Give the "
                "reference's own dataset with --source."
            )
        return scan


def check_for_cache(
    file: Path, manifest: Manifest, name: str, loaded: LoadedEncoder, source: Path
) -> ReferenceCheck:
    """Prepare to reproduce a reference with the recipe of a cache's encoder called `name`."""
    reference = read_reference(file)
    streams = [s for s in manifest.streams.values() if s.encoder == name and s.camera]
    if loaded.settings.tile:
        raise UsageError(
            f"{name} was encoded with --tile, and a reference file holds one camera. Choose "
            "another encoder with --as, or leave out the cache and give --encoder."
        )
    return ReferenceCheck(reference, loaded, lambda: reopen(manifest, source).source, streams)


def check_for_settings(
    file: Path, spec: EncoderSpec, given: Settings, source: Path | None, device: str | torch.device
) -> ReferenceCheck:
    """Prepare to run Wan as `encode` would, at the reference's size, stride and text length."""
    reference = read_reference(file)
    if not spec.geometry.frames:
        raise UsageError(f"{spec.label} is no Wan folder. Name one with --encoder.")
    settings = replace(given, kind="clips", stride=reference.frames.step)
    if reference.video is not None:
        height, width = (length * spec.geometry.pixels for length in reference.video.shape[2:])
        settings = replace(settings, size=(height, width))
    if reference.embedding is not None and spec.text_encoder:
        settings = replace(settings, max_tokens=max(2, len(reference.embedding)))
    loaded = LoadedEncoder(spec, fill_defaults(settings, spec, resized=True), device, DigestCache())
    return ReferenceCheck(reference, loaded, lambda: open_source(source or _dataset_of(file)), [])


def _dataset_of(file: Path) -> Path:
    """Return the LeRobot dataset whose folder contains `file`."""
    for folder in file.parents[:4]:
        if (folder / "meta" / "info.json").is_file():
            return folder
    raise UsageError(f"{file} lies in no dataset. Give the one that it was made of with --source.")
