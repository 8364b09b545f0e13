"""Benchmarks that measure latentcache side by side with the alternatives.

Run each from the repository's root, as `python -m benchmarks.NAME`.
"""
