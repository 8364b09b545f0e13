"""Datasets in HDF5 files. `formats` describes each format, and `reader` has what they share."""
