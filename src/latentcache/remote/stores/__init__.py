"""The places that a cache can be pushed to, with a class for each kind of URL."""

import os

from latentcache._util.paths import url_scheme
from latentcache.errors import UsageError
from latentcache.remote.stores.base import Store
from latentcache.remote.stores.folder import FolderStore
from latentcache.remote.stores.hub import HubStore
from latentcache.remote.stores.s3 import S3Store


def open_store(url: str | os.PathLike[str], *, public: bool = False) -> Store:
    """Return the store at a URL, without contacting it. `public` is for a new Hub repository."""
    scheme, written = url_scheme(url), os.fspath(url)
    if scheme == "hf":
        return HubStore(written, public=public)
    if scheme is None:
        raise UsageError(
            f"{written!r} is not a cache's URL. Write hf://OWNER/NAME, s3://BUCKET/PREFIX or "
            "file:///FOLDER."
        )
    if public:
        raise UsageError(
            "--public applies only to the Hugging Face Hub. Leave it out, and set the permissions "
            "of the bucket or the folder."
        )
    return S3Store(written) if scheme == "s3" else FolderStore.from_url(written)
