"""Writes trained policies into a bundle.

`api.py` has `save_bundle`. `describe.py` works out a policy's fields and keys from its training
samples. `writer.py` then writes the files, with `validate.py` to try the policy and `recording.py`
to record real frames. `staging.py` puts the finished bundle in the place of an earlier one.
"""
