"""A dataset reader for LeRobot that takes the cameras from a cache, and decodes nothing."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from lerobot.datasets.dataset_reader import DatasetReader, apply_rgb_transforms, delta_window
from torch import Tensor

from latentcache._util.types import Array
from latentcache.errors import CacheError
from latentcache.integrations.lerobot.step import Item
from latentcache.store.snapshot import StoredKey

_Windows = dict[str, list[int]]
"""The frames that one sample needs of each column, by their index in the whole dataset."""


def rows_key(camera: str, output: int) -> str:
    """Return the name under which a sample holds one of a camera's cached tensors."""
    return f"latentcache.{output}.{camera}"


class CachedRows:
    """Reads single rows of one key. It can be pickled, for the loader's worker processes."""

    def __init__(self, stored: StoredKey, lengths: Mapping[int, int]) -> None:
        """`lengths` has the number of frames of each episode that will be read."""
        self._stored = stored
        numbers = stored.snapshot.numbers.tolist()
        self._positions = {number: at for at, number in enumerate(numbers)}
        for episode, length in lengths.items():
            at = self._positions.get(episode)
            if at is None or stored.counts[at] != length:
                raise CacheError(
                    f"{stored.key} does not have the {length} rows of episode {episode}, so the "
                    "dataset has changed during this command. Run it again."
                )

    def read(self, episode: int, frames: Sequence[int]) -> Tensor:
        """Return the rows of these frames, `[frames, ...]`."""
        rows = self._stored.copy_rows(self._positions[episode], np.array(frames))
        content = torch.from_numpy(rows.reshape(len(rows), -1).view(np.uint8))
        return content.view(getattr(torch, self._stored.spec.dtype)).view(rows.shape)


class CachedReader(DatasetReader):  # type: ignore[misc]
    """LeRobot's reader, with cached rows in place of the cameras.

    With `as_frames`, a sample has the same keys and values as LeRobot's own. Otherwise it has no
    images, and holds each camera's latents under `rows_key`. With `as_clips`, one row holds the
    latents of the sample's whole window. Once no video is decoded, gathering the actions one by one
    would take most of the time, so this class does that with arrays.
    """

    def __init__(
        self, stock: Any, rows: Mapping[str, list[CachedRows]], *, as_frames: bool, as_clips: bool
    ) -> None:
        self.__dict__.update(vars(stock))
        meta = stock._meta
        self._rows, self._as_frames, self._as_clips = rows, as_frames, as_clips
        self._transforms, self._image_transforms = stock._image_transforms, None
        self._replaced = set(rows if as_frames else meta.camera_keys)
        self._videos = set(meta.video_keys)
        embedded = self._replaced.intersection(stock.hf_dataset.column_names)
        self.hf_dataset = stock.hf_dataset.remove_columns(sorted(embedded))
        self._bounds = episode_bounds(meta)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_columns"}

    def get_items(self, indices: list[int]) -> list[Item]:
        items: list[Item] = super().get_items(indices)
        for item in items:
            episode, index = int(item["episode_index"]), int(item["index"])
            start, end = self._bounds[episode]
            for camera, outputs in self._rows.items():
                deltas = None if self._as_clips else (self.delta_indices or {}).get(camera)
                frames = [
                    min(max(index + delta, start), end - 1) - start for delta in deltas or [0]
                ]
                tensors = [rows.read(episode, frames) for rows in outputs]
                if self._as_frames:
                    item[camera] = self._as_lerobot_gives(camera, tensors[0], bool(deltas))
                else:
                    item |= {rows_key(camera, at): rows for at, rows in enumerate(tensors)}
            if self._transforms:
                meta = self._meta
                apply_rgb_transforms(item, self._transforms, meta.camera_keys, meta.depth_keys)
        return items

    def _as_lerobot_gives(self, camera: str, frames: Tensor, is_window: bool) -> Tensor:
        """LeRobot gives video as uint8 and embedded images as floats, in different shapes."""
        if camera in self._videos:
            return frames.squeeze(0)
        return (frames if is_window else frames[0]).float().div_(255)

    def _get_query_indices(self, abs_idx: int, ep_idx: int) -> tuple[_Windows, dict[str, Tensor]]:
        windows, padding = {}, {}
        for key, deltas in self.delta_indices.items():
            window, padding[f"{key}_is_pad"] = delta_window(abs_idx, deltas, *self._bounds[ep_idx])
            if key not in self._replaced:
                windows[key] = window
        return windows, padding

    def _query_hf_dataset(self, query_indices_per_item: list[_Windows]) -> list[Item]:
        windows = query_indices_per_item
        others = [{k: v for k, v in each.items() if k not in self._columns} for each in windows]
        items: list[Item] = super()._query_hf_dataset(others)
        for key in windows[0].keys() & self._columns.keys():
            rows = np.array([self._to_relative(each[key]) for each in windows])
            for item, values in zip(items, self._columns[key].take(rows), strict=True):
                item[key] = values
        return items

    def _get_query_timestamps(
        self, current_ts: list[float], query_indices_per_item: list[_Windows | None]
    ) -> list[dict[str, list[float]]]:
        queries = super()._get_query_timestamps(current_ts, query_indices_per_item)
        return [{k: v for k, v in each.items() if k not in self._replaced} for each in queries]

    def _query_videos(self, query_timestamps: dict[str, list[float]], ep_idx: int) -> Item:
        """Decode the videos that are not cached, which can only be depth maps."""
        return dict(super()._query_videos(query_timestamps, ep_idx)) if query_timestamps else {}

    @cached_property
    def _columns(self) -> dict[str, "_FloatColumn"]:
        table = self.hf_dataset.data
        columns = {key: table.column(key) for key in table.column_names}
        return {key: _FloatColumn(each) for key, each in columns.items() if _FloatColumn.fits(each)}


def episode_bounds(meta: Any) -> list[tuple[int, int]]:
    """Return the index in the whole dataset of each episode's first frame, and of its end."""
    table = meta.episodes.with_format("arrow")
    starts, ends = (table[f"dataset_{side}_index"].to_pylist() for side in ("from", "to"))
    return list(zip(starts, ends, strict=True))


class _FloatColumn:
    """A column of float32 vectors, read from Arrow's own memory without a copy of the whole."""

    def __init__(self, column: Any) -> None:
        self._width = column.type.list_size
        self._chunks = [chunk for chunk in column.chunks if len(chunk)]
        self._starts = np.cumsum([0, *map(len, self._chunks)])
        self._arrays: dict[int, Array] = {}

    @staticmethod
    def fits(column: Any) -> bool:
        is_vector = pa.types.is_fixed_size_list(column.type)
        return bool(is_vector and column.type.value_type == pa.float32() and not column.null_count)

    def take(self, rows: Array) -> Tensor:
        """Return the vectors of these rows, `[*rows.shape, width]`."""
        values = np.empty((*rows.shape, self._width), np.float32)
        chunks = np.searchsorted(self._starts, rows, side="right") - 1
        for chunk in np.unique(chunks).tolist():
            if chunk not in self._arrays:
                flat = self._chunks[chunk].flatten().to_numpy(zero_copy_only=False)
                self._arrays[chunk] = flat.reshape(-1, self._width)
            own = chunks == chunk
            values[own] = self._arrays[chunk][rows[own] - self._starts[chunk]]
        return torch.from_numpy(values)
