"""Records which new episodes are exact copies of others, so that a split keeps them together."""

from dataclasses import replace

from latentcache.pipeline.plan import Plan


def mark_copies(plan: Plan) -> None:
    """Set `copy_of` in the plan's episodes. A copy has the same columns and the same frames.

    An episode that the cache already holds keeps its value, so that it never changes sides.
    """
    known = {episode.uid: episode.copy_of for episode in plan.diff.cached}
    new = {episode.uid for episode in plan.episodes} - known.keys()
    inputs = [plan.inputs[name] for name, stream in plan.streams.items() if stream.camera]
    # The cache's other encoders have yet to run on the new episodes.
    inputs = [digests for digests in inputs if not new.isdisjoint(digests)]
    scans = plan.diff.scanner.scans
    originals: dict[tuple[str | None, ...], int] = {}
    for at, episode in sorted(enumerate(plan.episodes), key=lambda each: each[1].uid not in known):
        frames = [digests.get(episode.uid) for digests in inputs]
        # Without frames, as under a text encoder, equal columns may be no more than equal clocks.
        if not (episode.uid in known or any(frames) or scans[episode.number].distinctive):
            continue
        identity = (episode.content, *frames)
        original = originals.setdefault(identity, known.get(episode.uid) or episode.uid)
        if copy_of := known.get(episode.uid, 0 if original == episode.uid else original):
            plan.episodes[at] = replace(episode, copy_of=copy_of)
