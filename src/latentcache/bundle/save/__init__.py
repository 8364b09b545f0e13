"""Writes trained policies into a bundle.

`api.py` has `save_bundle`. `describe.py` works out a policy's fields and keys from its training
samples, and `runnable.py` checks that a robot has them. `writer.py` then writes the files, with
`encoder_store.py` to add the encoders, `validate.py` to try the policy, and `recording.py` to
record real frames. `staging.py` puts the finished bundle in the place of an earlier one.
"""
