"""Datasets that are a plain folder of videos, or of numbered images.

`listing` finds the files, `patterns` decides which episode, camera and frame each one is, `media`
makes cameras of them, and `sidecars` reads the arrays and texts next to them. `source` joins these
into a source, and `swm` does so for the folders that stable-worldmodel writes.
"""
