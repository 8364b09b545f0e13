"""A short run of the faults that `make soak` injects into a cache's files."""

import pytest

from file_faults import FAULTS, FileFaults


@pytest.mark.heavy
def test_each_kind_of_fault_is_refused_or_harmless_and_is_repaired(tmp_path):
    numbers = sorted(map(FAULTS.index, set(FAULTS)))

    counts = FileFaults(tmp_path, seed=0).run(numbers)

    assert counts.keys() >= set(FAULTS) and counts["rows that batches served", ""] > 1000
