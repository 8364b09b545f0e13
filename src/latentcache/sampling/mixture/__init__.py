"""Serve the samples of several datasets in one sequence of batches.

A mixture numbers the episodes and the samples of all its datasets one after another, and then works
as one cache does. `order.py` decides which dataset comes at each position. `joined.py` reads a
field from all the caches in one call, which needs their rows to be laid out alike. `separate.py`
reads any other field from each dataset in turn. `query.py` puts a batch together.
"""
