"""Save the windows that stable-worldmodel reads from a file. Runs in that library's environment."""

import sys

import numpy as np
from stable_worldmodel.data.formats.hdf5 import HDF5Dataset

path, result = sys.argv[1:]
dataset = HDF5Dataset(path=path, frameskip=5, num_steps=3)
items = [dataset[index] for index in range(len(dataset))]
np.savez(result, **{name: np.stack([item[name] for item in items]) for name in items[0]})
