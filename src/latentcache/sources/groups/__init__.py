"""Datasets in which each episode is a group of arrays: an HDF5 file or group, or an `.npz` file.

`source` reads such episodes, whichever format listed them. `listing` finds the episodes in one
file of any layout, and `files` decides which files of a folder make up the dataset.
"""
