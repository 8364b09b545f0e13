"""Frames to named tensors. This package holds the only pixel preprocessing.

`origin`, `checkpoint` and `settings` describe an encoder without importing torch. The other
modules load and run one.
"""
