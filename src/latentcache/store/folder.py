"""Keeps the name `Folder`, which latentcache 0.1's pickles of `Cache` and `Samples` import."""

from latentcache.store.directory import CacheDir

Folder = CacheDir
