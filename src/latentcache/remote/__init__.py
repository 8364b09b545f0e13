"""Moves caches to and from the Hugging Face Hub, S3 and shared folders.

`pushing.py` and `pulling.py` hold the two commands, and `mirror.py` opens a URL. Each compares two
`Contents`, lets `placement.py` find the missing blocks, and moves those through one of `stores/`.
`privacy.py` guards what leaves this machine, and `untrusted.py` what arrives.
"""

import os

from latentcache._util.paths import url_scheme
from latentcache.store.directory import CacheDir


def find_folder(cache: str | os.PathLike[str], version: int | None = None) -> CacheDir:
    """Return a cache's folder, or for a URL, the mirror of that version."""
    if not url_scheme(cache):
        return CacheDir(cache)
    from latentcache.remote.mirror import open_mirror  # A local cache opens faster without this.

    return open_mirror(cache, version)
