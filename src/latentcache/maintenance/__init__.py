"""The commands that check a cache, repair it and free its disk space.

- `status.py` lists what a cache holds and finds what is stale, without loading a model.
- `verify.py` checks the checksums. On request it goes on to `repair.py`, `reencode.py` and
  `wan_reference.py`, which asks `wan_diagnosis.py` for the cause of a mismatch.
- `cleanup.py` has `drop` and `gc`.
"""
