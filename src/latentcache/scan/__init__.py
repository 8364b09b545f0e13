"""Scans a source, and compares what it holds now with what a cache was made from.

`location.py` finds the source on this machine, and `selection.py` picks the episodes that a command
is about. `scanner.py` computes a digest of every input, and `diff.py` matches the scanned episodes
with the cache's. `freshness.py` describes the differences for `status` and `export`, and
`source_state.py` lets a command skip all of this if no file has been touched. `quick_diff.py` does
as much of it as fits in a second, and `encoder_files.py` compares an encoder's files with a recipe.
"""
