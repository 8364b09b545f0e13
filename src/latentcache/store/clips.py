"""The pickles of `Cache.clips` results that latentcache 0.1 wrote import `Clip` from here."""

from latentcache.store.tables import ClipInfo

Clip = ClipInfo
