"""The commands that check a cache, repair it and free its disk space.

- `status.py` lists what a cache holds and finds what is stale, without loading a model.
- `verify.py` checks the checksums. On request it goes on to a repair, to `reencode.py`, and to
  `wan_reference.py`, which asks `wan_diagnosis.py` for the cause of a mismatch.
- A repair has three steps. `restore.py` brings back the bytes of the manifest and the tables. If it
  cannot, `rebuild.py` makes new ones from the source. `repair.py` then replaces the damaged shards,
  with the blocks that `salvage.py` finds and those that it encodes again.
- `cleanup.py` has `drop` and `gc`, and `garbage.py` finds what `gc` may delete.
"""
