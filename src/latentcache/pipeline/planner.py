"""Decides, for every stream and episode, which block the cache's next version holds.

A block is identified by the digest of its input. If a stream that this build writes to lacks a
block on disk, the plan gets a task. The other streams keep their blocks for as long as the inputs
are unchanged. Planning writes nothing.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from latentcache._util import text
from latentcache._util.hashing import digest
from latentcache._util.types import Json
from latentcache.pipeline.copies import mark_copies
from latentcache.pipeline.plan import BadEpisodes, Binding, Plan, Task
from latentcache.scan.diff import SourceDiff
from latentcache.scan.scanner import NUMBERING, EpisodeScan, describe_input
from latentcache.store.manifest import Stream
from latentcache.store.parts import BlockCatalog
from latentcache.store.shards import ROWS, RowSpec, row_bytes
from latentcache.store.tables import CachedEpisode, text_digest, text_uid, texts_of


def make_plan(
    diff: SourceDiff, binding: Binding | None, bad: BadEpisodes, stats: Json, *, prune: bool
) -> Plan:
    """Plan the version after `diff.base`. `stats` has the statistics of imported columns."""
    plan = Plan(diff, binding, bad, active=diff.selected - bad.keys())
    _add_encoder_streams(plan)
    cached = diff.matches.cached
    scans = [scan for n, scan in diff.scanner.scans.items() if n in plan.active or n in cached]
    uids = {number: episode.uid for number, episode in cached.items()}
    uids |= diff.new_uids([scan for scan in scans if scan.episode.number not in cached])

    camera_streams = [name for name, stream in plan.streams.items() if stream.camera]
    staying = []
    for scan in scans:
        number = scan.episode.number
        has_latents = [_plan_block(plan, name, scan, uids[number]) for name in camera_streams]
        # An episode that has a problem leaves the cache once none of its latents is valid.
        if any(has_latents) or number in plan.active or not (scan.problems or number in bad):
            staying.append(scan)
            plan.episodes.append(_cached_episode(diff, scan, uids[number]))
    for name, stream in _column_streams(plan, staying, stats).items():
        plan.streams[name], plan.inputs[name] = stream, {}
        plan.catalogs[name] = BlockCatalog(diff.folder, stream)
        for scan in staying:
            _plan_block(plan, name, scan, uids[scan.episode.number])
    if not prune:
        _keep_departed(plan)
    plan.episodes.sort(key=lambda episode: episode.number)
    mark_copies(plan)
    for name, stream in plan.streams.items():
        if stream.kind == "texts":
            _plan_texts(plan, name)
    return plan


def measure_tasks(plan: Plan, count_rows: Callable[[Sequence[Task]], list[int]] | None) -> None:
    """Fill in `bytes_by_stream`. Only the encoder's `count_rows` knows a text's or clip's rows."""
    unknown = [task for task in plan.tasks if task.clips or task.stream.kind == "texts"]
    rows = dict(zip(unknown, count_rows(unknown), strict=True)) if unknown and count_rows else {}
    sizes = {name: row_bytes(stream.tensors) for name, stream in plan.streams.items()}
    for task in plan.tasks:
        plan.bytes_by_stream[task.name] += rows.get(task, task.items) * sizes[task.name]


def _add_encoder_streams(plan: Plan) -> None:
    """Add this encoder's streams, and keep those of the encoders that it does not replace."""
    diff, binding = plan.diff, plan.binding
    replaced = binding.name if binding and binding.differences else None
    streams = {name: s for name, s in diff.streams.items() if s.encoder not in (None, replaced)}
    streams |= binding.streams if binding else {}
    # A head may stay if an ancestor was dropped earlier, but not if one is being replaced.
    lineages = dict.fromkeys(diff.streams, "") | {name: s.lineage for name, s in streams.items()}
    for name, stream in streams.items():
        if changed := [n for n, old in stream.ancestors.items() if lineages.get(n, old) != old]:
            plan.warnings.append(
                f"{name} is withdrawn, as its parent {changed[0]} has another recipe. Encode it "
                "again."
            )
        else:
            plan.streams[name], plan.inputs[name] = stream, {}
    for name in binding.streams if binding else ():
        plan.catalogs[name] = BlockCatalog(diff.folder, plan.streams[name])


def _column_streams(plan: Plan, scans: list[EpisodeScan], stats: Json) -> dict[str, Stream]:
    """Return a stream for each column, with the row shape that most episodes have."""
    streams = {name: s for name, s in plan.diff.streams.items() if s.encoder is None}
    specs: dict[str, Counter[RowSpec]] = {}
    for scan in scans:
        for name, column in scan.columns.items():
            specs.setdefault(name, Counter())[column.spec] += 1
    for name, counts in sorted(specs.items()):
        shape = next((spec.shape for spec, _ in counts.most_common() if all(spec.shape)), None)
        if shape is None:
            plan.warnings.append(f"{name} is left out: its rows are empty or differ in length.")
            continue
        # The files of one dataset may disagree on a type. The wider one loses nothing.
        dtype = np.result_type(*(spec.dtype for spec in counts if spec.shape == shape)).name
        lineage = digest("column", name, dtype, shape)
        if name not in streams or streams[name].lineage != lineage:
            tensors = {ROWS: RowSpec(dtype, shape)}
            streams[name] = Stream(encoder=None, input=name, lineage=lineage, tensors=tensors)
        streams[name] = replace(streams[name], stats=stats.get(name))
        readable = (scan for scan in scans if scan.content)
        if lacking := [s.episode.number for s in readable if not _has_column(s, streams[name])]:
            plan.warnings.append(
                f"{name} is left out of {text.episode_list(lacking, plan.diff.source.unit)}, "
                f"where it is absent or its rows are not of shape {list(shape)}."
            )
    return streams


def _has_column(scan: EpisodeScan, stream: Stream) -> bool:
    column = scan.columns.get(stream.input)
    return column is not None and column.spec.shape == stream.tensors[ROWS].shape


def _plan_block(plan: Plan, name: str, scan: EpisodeScan, uid: int) -> bool:
    """Choose one episode's block in one stream, and return whether it gets one."""
    diff, stream = plan.diff, plan.streams[name]
    old = _old_input(plan, name, uid)
    new = scan.input_digest(stream) if stream.encoder or _has_column(scan, stream) else None
    if new and name in plan.catalogs and (scan.episode.number in plan.active or not stream.encoder):
        plan.inputs[name][uid] = new
        if new not in plan.catalogs[name]:
            _add_episode_task(plan, Task.for_episode(name, stream, scan, new), old)
    elif old and new in diff.stored_inputs[name]:
        _keep_block(plan, name, uid, new)
    elif old and _is_unreadable(diff, scan, stream) and diff.seems_unchanged(scan, stream.kind):
        _keep_block(plan, name, uid, old)
    return uid in plan.inputs[name]


def _is_unreadable(diff: SourceDiff, scan: EpisodeScan, stream: Stream) -> bool:
    """Return whether an input cannot be read at present, which does not show that it changed."""
    problem = scan.problem(stream)
    inputs = stream.cameras or [stream.input]
    return problem.inconclusive if problem else any(name in diff.source.left_out for name in inputs)


def _plan_texts(plan: Plan, name: str) -> None:
    """Give a text stream a block for each text that any episode has, and for the empty text."""
    if name in plan.catalogs:
        _plan_text(plan, name, "", min(plan.active))
    else:
        _keep_old_block(plan, name, text_uid(""))
    for episode in plan.episodes:
        for words in texts_of(episode.tasks, episode.segments):
            if name not in plan.catalogs or episode.number not in plan.active:
                _keep_old_block(plan, name, text_uid(words))
            elif _plan_text(plan, name, words, episode.number):
                was_cached = plan.streams[name].index and episode.number in plan.diff.matches.cached
                _add_reason(plan, episode.number, "its text changed" if was_cached else None)


def _plan_text(plan: Plan, name: str, words: str, number: int) -> bool:
    """Give one text a block, and return whether that has to be encoded."""
    new = plan.inputs[name][text_uid(words)] = text_digest(words)
    if new in plan.catalogs[name]:
        return False
    episode = plan.diff.scanner.scans[number].episode
    _add_task(plan, Task.for_text(name, plan.streams[name], episode, words))
    return True


def _keep_departed(plan: Plan) -> None:
    """Keep the cached episodes that the source no longer has, with their blocks."""
    departed = plan.diff.departed()
    in_source = {episode.number for episode in plan.diff.source.episodes}
    taken = in_source | {episode.number for episode in departed}
    # If the source has given an episode's number to another episode, the departed one gets a
    # negative number, which no source can ever use.
    spare = (number for number in itertools.count(-1, -1) if number not in taken)
    for episode in departed:
        number = next(spare) if episode.number in in_source else episode.number
        plan.episodes.append(replace(episode, number=number, departed=True))
        for name in plan.streams:
            _keep_old_block(plan, name, episode.uid)


def _old_input(plan: Plan, name: str, uid: int) -> str | None:
    """Return the input digest of the published block, unless its stream is being replaced."""
    published = plan.diff.streams.get(name)
    if published is None or published.lineage != plan.streams[name].lineage:
        return None
    return plan.diff.inputs[name].get(uid)


def _keep_old_block(plan: Plan, name: str, uid: int) -> None:
    _keep_block(plan, name, uid, _old_input(plan, name, uid))


def _keep_block(plan: Plan, name: str, uid: int, input_digest: str | None) -> None:
    """Keep a block that this build cannot make again, unless its shard is known to be lost."""
    if input_digest and (name not in plan.catalogs or input_digest in plan.catalogs[name]):
        plan.inputs[name][uid] = input_digest


def _add_episode_task(plan: Plan, task: Task, old_input: str | None) -> None:
    """Add a task for an episode's frames or column, and record why it is needed."""
    _add_task(plan, task)
    number = task.episode.number
    if plan.binding and not task.stream.encoder:
        if old_input and task.name not in NUMBERING:
            plan.copied.add(number)
    elif old_input == task.input:
        _add_reason(plan, number, "its stored rows are damaged")
    else:
        _add_reason(plan, number, f"{describe_input(task.stream)} changed" if old_input else None)


def _add_task(plan: Plan, task: Task) -> None:
    episodes = plan.needed_by.setdefault((task.name, task.input), [])
    if not episodes:
        plan.tasks.append(task)
    episodes.append(task.episode.number)


def _add_reason(plan: Plan, number: int, change: str | None) -> None:
    is_replacing = plan.binding and plan.binding.differences
    plan.reasons.setdefault(number, change or ("the recipe changed" if is_replacing else "new"))


def _cached_episode(diff: SourceDiff, scan: EpisodeScan, uid: int) -> CachedEpisode:
    """Make an episode's entry. If its columns cannot be read, it keeps what the cache knew."""
    episode = scan.episode
    known = scan if scan.content else diff.matches.cached[episode.number]
    return CachedEpisode(
        uid=uid,
        number=episode.number,
        name=episode.name,
        length=episode.length,
        content=str(known.content),
        tasks=known.tasks,
        segments=known.segments,
        labels=known.labels,
        splits=episode.splits,
    )
