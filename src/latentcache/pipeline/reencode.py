"""Encoding episodes again, to compare them with the rows in a cache."""

import math
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from latentcache.encoders.frame import FrameEncoder
from latentcache.errors import SourceError
from latentcache.hashing import Memo
from latentcache.pipeline.census import Census
from latentcache.pipeline.feed import default_threads
from latentcache.pipeline.survey import SourceChanged, Survey
from latentcache.pipeline.work import Runner, read_prepared
from latentcache.progress import Advance, track
from latentcache.sources import Episode, open_source
from latentcache.store.manifest import Json, Stream
from latentcache.store.snapshot import Snapshot
from latentcache.store.tensorfile import Array

# The relative error that rounding alone can give one frame's latent, by storage type and by
# compute type. Another batch or device changes the order of the sums.
_STORAGE_ERROR = {"float32": 1e-4, "float16": 1e-3, "bfloat16": 8e-3}
_COMPUTE_ERROR = {"float32": 0.0, "float16": 0.02, "bfloat16": 0.15}


def compare(
    snapshot: Snapshot, name: str, encoder: FrameEncoder, path: Path, count: int, *, show: bool
) -> tuple[list[Json], list[str]]:
    """Compare `count` evenly spread episodes. Returns the comparisons, and the problems."""
    folder, manifest, settings = snapshot.folder, snapshot.manifest, encoder.settings
    if not path.exists():
        raise SourceError(f"The source is no longer at {path}. Say where it is with --source.")
    precision = settings.precision if encoder.exact else "bfloat16"
    tolerance = _STORAGE_ERROR[str(settings.dtype)] + _COMPUTE_ERROR[precision]
    positions = {uid: position for position, uid in enumerate(snapshot.uids.tolist())}
    compared, problems = [], []
    with closing(open_source(path)) as source:
        memo = Memo(folder.read_note("digests"))
        census = Census(folder, manifest, source, memo, threads=default_threads(), show=show)
        work = []
        for stream_name, stream in manifest.streams.items():
            if stream.encoder != name:
                continue
            held = [
                (census.survey.found[number], positions[cached.uid])
                for number, cached in sorted(census.matches.cached.items())
                if cached.uid in census.inputs[stream_name]
            ]
            if not held:
                problems.append(f"{stream_name}: none of its episodes is in {path}.")
            spread = np.linspace(0, len(held) - 1, min(count, len(held))).round().astype(int)
            work += [(stream_name, stream, *held[at]) for at in spread]
        total = sum(found.episode.length for _, _, found, _ in work)
        with track(f"Encoding {name} again", total, "frames", show=show) as advance:
            for stream_name, stream, found, position in work:
                where = f"{stream_name}, episode {found.episode.number}"
                keys = stream.keys(stream_name)
                stored = {
                    tensor: snapshot.rows(key).episode(position) for key, tensor in keys.items()
                }
                try:
                    if problem := found.problem(stream):
                        raise SourceError(problem)
                    if found.episode.length != snapshot.lengths[position]:
                        raise SourceError("its length has changed")
                    fresh = _encode(census.survey, found.episode, stream, encoder, advance)
                    errors = _errors(fresh, stored)
                except (SourceError, SourceChanged) as error:
                    problems.append(f"{where} cannot be encoded again: {error}.")
                    continue
                for key, tensor in keys.items():
                    absolute, relative = errors[tensor]
                    ok = relative <= tolerance
                    compared.append(
                        {"key": key, "episode": found.episode.number, "ok": ok}
                        | {"absolute_error": absolute, "relative_error": relative}
                    )
                    if not ok:
                        problems.append(
                            f"{where} differs from the source's frames encoded now: absolute "
                            f"error {absolute:.2g}, relative {relative:.2g} (rounding allows "
                            f"{tolerance:.2g}). If `status` shows a changed source, encode again. "
                            f"Otherwise drop {name} first."
                        )
    return compared, problems


def _encode(
    survey: Survey, episode: Episode, stream: Stream, encoder: FrameEncoder, advance: Advance
) -> Iterator[dict[str, Array]]:
    runner = Runner(encoder, None)
    for frames in read_prepared(survey, episode, stream.input, encoder):
        for start in range(0, len(frames), step := runner.batch_size(frames)):
            yield runner.launch([frames[start : start + step]])()
        advance(len(frames))


def _errors(
    fresh: Iterator[dict[str, Array]], stored: dict[str, Array]
) -> dict[str, tuple[float, float]]:
    """By tensor: the largest absolute error, and the worst frame's error over the usual norm."""
    absolute, worst, squares = (dict.fromkeys(stored, 0.0) for _ in range(3))
    start = 0
    for outputs in fresh:
        for name, rows in outputs.items():
            expected = stored[name][start : start + len(rows)].astype(np.float64)
            gap = np.abs(rows.astype(np.float64) - expected).reshape(len(rows), -1)
            gap = np.nan_to_num(gap, nan=1e30, posinf=1e30)
            absolute[name] = max(absolute[name], float(gap.max()))
            worst[name] = max(worst[name], float(np.square(gap).sum(1).max()))
            squares[name] += float(np.square(expected).sum())
        start += len(rows)
    return {
        name: (absolute[name], math.sqrt(worst[name] / max(squares[name] / start, 1e-30)))
        for name in stored
    }
