"""`encode`: run a frozen encoder over a dataset, into a cache."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from latentcache import text
from latentcache.encoders.origin import EncoderLike, Origin, write_value
from latentcache.encoders.settings import Fit, Interpolation, Precision, Settings, Size, parse_size
from latentcache.errors import SourceError, UsageError, require_whole, warn
from latentcache.hashing import Memo
from latentcache.hints import absolute
from latentcache.layouts import Imported
from latentcache.pipeline.build import Build, flags
from latentcache.pipeline.census import Census
from latentcache.pipeline.feed import default_threads
from latentcache.pipeline.plan import Binding, Plan, Task
from latentcache.pipeline.result import BuildResult
from latentcache.pipeline.selection import EpisodesLike, Selection
from latentcache.pipeline.sink import Sink
from latentcache.progress import track
from latentcache.sources import Source, open_source
from latentcache.store.folder import Folder
from latentcache.store.manifest import Json

if TYPE_CHECKING:
    import torch

    from latentcache.pipeline.identity import Candidate
    from latentcache.pipeline.work import Runner


def encode(
    source: str | os.PathLike[str],
    cache: str | os.PathLike[str],
    encoder: EncoderLike,
    *,
    name: str | None = None,
    args: Mapping[str, Any] | None = None,
    cameras: str | Sequence[str] | None = None,
    episodes: EpisodesLike | None = None,
    size: int | str | tuple[int, int] | None = None,
    fit: Fit = "stretch",
    interpolation: Interpolation | None = None,
    pool: str | None = None,
    precision: Precision = "float32",
    dtype: Precision | None = None,
    device: "str | torch.device" = "auto",
    batch_size: int | None = None,
    threads: int | None = None,
    dry_run: bool = False,
    skip_bad: bool = False,
    replace: bool = False,
    prune: bool = False,
    progress: bool = True,
) -> BuildResult:
    """Encode whatever the cache lacks of a dataset, and publish it as a new version.

    Calling it again resumes, or brings the cache up to date. The options are those of
    `latentcache encode`, with `name` for `--as` and `args` for the `--arg` values.

    `encoder` is a Hugging Face name or folder, `"file.py:factory"`, `"package.module:factory"`,
    or a module or callable. The user's own gets float RGB `[N, 3, H, W]` in 0..1, and returns a
    tensor or a dict of tensors, each `[N, ...]`.
    """
    settings = Settings(
        size=parse_size(size),
        fit=fit,
        interpolation=interpolation,
        pool=pool,
        precision=precision,
        dtype=dtype,
    )
    require_whole(1, batch_size=batch_size, threads=threads)
    folder, selection = Folder(cache), Selection.parse(episodes)
    path = absolute(source)
    origin = Origin.parse(encoder, args)
    name = origin.default_name if name is None else name
    if not re.fullmatch(r"\w[\w.+-]*", name):
        raise UsageError(
            f"An encoder cannot be named {name!r}. Give --as a name of letters, digits, dots, "
            "dashes and underscores."
        )
    if cameras is not None:
        cameras = (
            [c.strip() for c in cameras.split(",")] if isinstance(cameras, str) else list(cameras)
        )
    command: list[str | None] = ["latentcache", "encode", str(path), None]
    command += flags({"encoder": origin.label, "as": name, "cameras": ",".join(cameras or ())})
    for key, value in origin.portable_args().items():
        command += ["--arg", f"{key}={write_value(value)}"]
    defaults = asdict(Settings())
    command += flags(
        {key: value for key, value in asdict(settings).items() if value != defaults[key]}
        | {"episodes": None if episodes is None else selection, "batch_size": batch_size}
        | {"device": None if device == "auto" else device, "threads": threads}
        | {"skip_bad": skip_bad, "replace": replace, "prune": prune}
    )
    return Build(
        folder=folder,
        path=path,
        open=lambda path: Imported(open_source(path), (), {}),
        producer=_Encoding(name, origin, settings, cameras, device, batch_size, replace, progress),
        selection=selection,
        command=command,
        remark="the encoder was an object: repeat the lc.encode call" if origin.model else "",
        threads=threads or default_threads(),
        skip_bad=skip_bad,
        replace=replace,
        prune=prune,
        dry_run=dry_run,
        show=progress,
    ).run()


@dataclass
class _Encoding:
    """The encoder's side of a build. Nothing imports torch until the source has proved sound."""

    name: str
    origin: Origin
    settings: Settings
    wanted: Sequence[str] | None
    device: "str | torch.device"
    batch_size: int | None
    replace: bool
    show: bool
    _candidate: "Candidate" = field(init=False)
    _hint: Json = field(init=False)
    _runner: "Runner | None" = None
    _warned: bool = False

    def cameras(self, source: Source) -> Sequence[str]:
        if self.wanted:
            known = [*source.cameras, *source.left_out]
            chosen = [text.resolve(name.replace("/", "."), known, "camera") for name in self.wanted]
        else:
            chosen = list(source.cameras)
        refused = (
            [name for name in chosen if name in source.left_out] if chosen else source.left_out
        )
        if refused or not chosen:
            reasons = text.bullets(f"{name}: {source.left_out[name]}" for name in refused)
            others = f", or choose among: {text.listing(source.cameras)}" if source.cameras else ""
            raise SourceError(
                f"{source.path} has no frames to encode{' for' if refused else '.'}{reasons}\n"
                f"Fetch the dataset's RGB frames{others}."
            )
        if not self._warned:
            self._warned = True
            for name, reason in source.left_out.items():
                warn(f"{name} is left out: {reason}.")
            for doubt in source.doubts:
                warn(doubt)
        return sorted(set(chosen))

    def bind(self, census: Census, episodes: Sequence[int], memo: Memo) -> Binding:
        sizes = {camera: self._frame_size(census, episodes, camera) for camera in census.cameras}
        if self._runner is None:
            from latentcache.encoders.frame import FrameEncoder
            from latentcache.pipeline.identity import Candidate
            from latentcache.pipeline.work import Runner

            # Before the load, so that an edit to the code during it cannot pass for the original.
            self._hint = self.origin.hint(census.folder.path, memo)
            encoder = FrameEncoder(self.origin, self.settings, self.device, memo)
            self._candidate = Candidate(census.folder, self.name, encoder)
            self._runner = Runner(encoder, self.batch_size)
        return self._candidate.bind(census.base, sizes, self._hint, may_replace=self.replace)

    def prepare(self) -> None:
        self._candidate.save_canaries()

    def run(self, plan: Plan, tasks: Sequence[Task], sink: Sink) -> None:
        from latentcache.pipeline.work import encode_tasks

        assert self._runner
        label = f"Encoding {self.name} on {self._runner.encoder.device}"
        with track(label, sum(task.rows for task in tasks), "frames", show=self.show) as advance:
            encode_tasks(plan, tasks, self._runner, sink, advance)

    def estimate(self, plan: Plan, tasks: Sequence[Task]) -> float:
        from latentcache.pipeline.work import estimate_seconds

        assert self._runner
        return estimate_seconds(plan, tasks, self._runner)

    def _frame_size(self, census: Census, episodes: Sequence[int], camera: str) -> Size:
        sizes: dict[Size, list[int]] = {}
        for number in episodes:
            _, height, width = census.survey.found[number].cameras[camera]
            sizes.setdefault((height, width), []).append(number)
        if len(sizes) > 1 and not (self.settings.size or self.origin.checkpoint):
            lines = (f"{h}x{w} in {text.episode_list(found)}" for (h, w), found in sizes.items())
            raise SourceError(
                f"The frames of {camera} differ in size:{text.bullets(lines)}\n"
                "Pass --size to bring them to one."
            )
        return max(sizes, key=lambda size: len(sizes[size]))
