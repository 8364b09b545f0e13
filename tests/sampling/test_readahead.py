"""Pages are requested ahead while batches wait for the disk, and not after a stray fault."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from latentcache.sampling import readahead

VIEW = SimpleNamespace(units=np.zeros((4096, 8), np.uint8), row_units=1)


@pytest.mark.parametrize(
    ("rows", "faults", "is_requested"),
    [(4096, 0, False), (4096, 3, False), (4096, 500, True), (8, 1, True)],
)
def test_requests_start_if_the_faults_cost_more_than_they_would(rows, faults, is_requested):
    ahead = readahead.Readahead([])
    use = [(0, 0)] * 3 + [(faults, 1024 * faults)] * 3  # It is read before and after each batch.

    with mock.patch.object(readahead, "_disk_use", side_effect=use):
        for _ in range(3):
            with mock.patch.object(readahead, "request_pages") as request, ahead:
                ahead.request(VIEW, np.arange(rows), 1)

    assert request.called == is_requested
