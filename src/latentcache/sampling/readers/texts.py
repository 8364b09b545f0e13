"""Read a `Text`: the embedding of the frame's task, or of the clip's text."""

import numpy as np

from latentcache.errors import UsageError
from latentcache.sampling.backend import Backend, BatchEntries, SampleIndices
from latentcache.sampling.fields import Text
from latentcache.sampling.readers.base import Reader, plan_ragged
from latentcache.sampling.readers.clips import ClipList
from latentcache.sampling.readers.tasks import TextIndex
from latentcache.sampling.transform import FieldTransform


class TextReader(Reader):
    """Finds each sample's text, and reads that text's block of the text stream."""

    def __init__(
        self, field: Text, transform: FieldTransform, clips: ClipList | None, *, training: bool
    ) -> None:
        self.suffixes = ["_is_pad"]
        self.transform = transform
        self._token_counts = transform.stores[0].counts
        self._dropout = field.dropout if training else 0
        stored, longest = transform.stores[0].stored, int(self._token_counts.max())
        self.rows_per_sample = field.tokens or longest
        if self.rows_per_sample < longest:
            raise UsageError(
                f"{stored.key} has a text of {longest} tokens, and its rows hold only as a whole. "
                f"Give tokens={longest} or more, or encode with a lower --max-tokens."
            )
        self._index = TextIndex(stored.snapshot, clips)
        self._blocks, _ = stored.find_texts(self._index.texts)
        """The block of each of the index's texts."""
        self._empty_block = stored.text_line("") if self._dropout else 0

    def plan(self, indices: SampleIndices, backend: Backend) -> BatchEntries:
        blocks = self._blocks[self._index.find(indices)]
        if self._dropout:
            blocks[indices.context.draw("dropout") < self._dropout * 2**32] = self._empty_block
        first = SampleIndices(indices.context, blocks, np.zeros_like(blocks))
        counts = self._token_counts[blocks]
        return plan_ragged(self.transform, first, np.arange(self.rows_per_sample), counts, backend)
