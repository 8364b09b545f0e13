"""Builds a cache: scans the source, plans the next version, encodes what is missing, publishes.

One call of `lc.encode` passes through these files:

1. `api.py` checks the options (`options.py`), finds the source, and starts a `Build`. What the
   command asks of the encoder is a `Request` (`request.py`).
2. `build.py` runs rounds until one finds nothing left to do. Each round opens the source afresh,
   and compares it with the cache's latest version (`scan/diff.py`).
3. `encoder_client.py` starts an executor (`executors/`), whose workers load the encoder: in this
   process, in child processes or on Ray. A worker checks the encoder against the cache's recipe and
   canary (`identity.py`), and answers with a `Binding`, which names the streams to fill.
4. `planner.py` decides what the next version holds. The result is a `Plan` (`plan.py`), with a
   `Task` for each block that is not on disk yet.
5. If there are tasks, the workers run them (`worker/`) and write their rows as parts. Then another
   round begins, which normally finds no tasks.
6. `publish.py` packs the parts into shards and writes the new manifest, and `result.py` reports
   what was done.

`lc.import_latents` runs the same `Build` without an encoder, so that it only copies columns. With
`--shard I/N`, `partitioned_build.py` encodes one partition of the episodes (`partitions.py`), and
the last job to finish publishes.
"""
