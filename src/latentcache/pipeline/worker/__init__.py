"""The worker, which holds a loaded encoder and turns tasks into rows on disk.

`protocol.py` says what a build can ask of a worker, and `worker.py` answers. For a list of tasks,
`task_loop.py` runs three stages at once: `inputs.py` decodes and resizes frames, `batching.py`
passes them through the model, and `writer.py` checks the rows and writes them as parts.
"""
