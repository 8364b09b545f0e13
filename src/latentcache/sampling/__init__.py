"""Turn cached rows into training batches.

`Cache.samples` takes the user's fields (`fields.py`). `query.py` looks up their keys and gives each
field a reader (`readers/`), and `index.py` numbers the frames that all the readers can serve, and
that the user's `where` keeps.

A batch then takes these steps:

1. `schedule.py` decides which positions of the epoch this rank takes.
2. `rng.py` shuffles the positions into sample numbers, and `weights.py` applies any weights.
3. `index.py` turns each sample number into an episode and a frame.
4. Each reader chooses the rows that its field needs around that frame.
5. `backend.py` or `torch_backend.py` copies those rows out of the memory-mapped shards.
6. `transform.py` joins the cameras, draws from posteriors, normalises, and replaces NaN.

Steps 1 to 4 are integer arithmetic, and run for many batches at once. A method called `plan` does
that arithmetic, and leaves the copying of large rows until their batch is needed. `batches.py` runs
the steps. `dataset.py` takes the indices of a `DataLoader` in place of shuffled positions, and
`mixture/` serves several datasets as one.

Inside this package, an episode is always given by its position in the snapshot's episode table.
Only batches and messages show the dataset's own episode numbers.
"""
