"""`swm-hdf5`: stable-worldmodel's flat HDF5 file, with latents where it would have pixels."""

from pathlib import Path

import numpy as np

from latentcache.errors import UsageError, warn
from latentcache.layouts.context import ExportContext
from latentcache.store.texts import task_at

_RENAMED = {"actions": "action"}


def write(contents: ExportContext, out: Path) -> None:
    import h5py

    snapshot, positions = contents.snapshot, contents.everything
    latents = [rows for rows in contents.latents if rows.stream.kind in ("frames", "samples")]
    if not latents:
        raise UsageError("swm-hdf5 has a row for each frame. Encode frames, or name such a stream.")
    columns = [rows for rows in contents.columns if rows.present.all()]
    for rows in contents.columns:
        if rows not in columns:
            warn(f"The export leaves out {rows.key}, which only some episodes have.")
    if out.suffix not in (".h5", ".hdf5"):
        out /= "latents.h5"
    name, lengths = f"{out.stem}{contents.suffix}{out.suffix}", snapshot.lengths
    offsets, total = np.cumsum(lengths) - lengths, int(lengths.sum())
    with (
        contents.stage(out.parent, positions, name) as stage,
        stage.file(name) as draft,
        h5py.File(draft, "w") as file,
    ):
        file["ep_len"], file["ep_offset"] = lengths.astype(np.int32), offsets.astype(np.int64)
        for rows in (*latents, *columns):
            key, dtype = rows.key.replace("/", "."), contents.padded_dtype(rows)
            key = key if _RENAMED.get(key) in snapshot.keys else _RENAMED.get(key, key)
            if key in file:
                raise UsageError(f"Two keys would be called {key!r}. Leave one out with --stream.")
            # The reader cuts actions into blocks along a second axis.
            shape = rows.spec.shape or ((1,) if key == "action" else ())
            dataset = file.create_dataset(key, (total, *shape), dtype)
            blocks = contents.blocks(rows, positions, dtype, pad=True)
            for offset, block in zip(offsets, blocks, strict=True):
                dataset[offset : offset + len(block)] = block.reshape(-1, *shape)
        tasks = [snapshot.tasks(position) for position in positions]
        if (widths := [len(w.encode()) for own in tasks for _, w in own]) and "task" not in file:
            dataset = file.create_dataset("task", (total,), f"S{max(*widths, 1)}")
            for offset, length, own in zip(offsets, lengths, tasks, strict=True):
                texts = [(task_at(own, frame) or "").encode() for frame in range(length)]
                dataset[offset : offset + length] = np.array(texts, dataset.dtype)
