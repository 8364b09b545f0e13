"""The pickles of `Cache` and `Samples` that latentcache 0.1 wrote import `Folder` from here."""

from latentcache.store.directory import CacheDir

Folder = CacheDir
