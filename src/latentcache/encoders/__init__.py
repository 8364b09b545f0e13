"""Frames, clips, texts and samples to named tensors. This holds the only pixel preprocessing.

`origin`, `checkpoint`, `families`, `settings` and `prompts` describe an encoder without importing
torch. The other modules load and run one.
"""
