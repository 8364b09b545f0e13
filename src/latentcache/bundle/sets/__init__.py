"""Exports several training runs as one comparison set.

`api.py` has `build_bundle`. It reads the runs with `set_file.py` and their checkpoints with
`checkpoints.py`, rebuilds their samples with `data.py`, and hands them to `save/writer.py`.
"""
