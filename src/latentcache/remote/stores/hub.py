"""A store in a dataset repository on the Hugging Face Hub, through huggingface_hub.

A push commits its data files first, which no reader uses until the last commit adds the manifest.
The Hub's history keeps every version, so earlier ones are then deleted from the branch.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from latentcache._util import text
from latentcache._util.hub import ask_for_commit
from latentcache._util.progress import Advance
from latentcache.errors import CacheError, warn
from latentcache.remote.card import IS_GENERATED
from latentcache.remote.stores import base
from latentcache.remote.stores.base import KEPT, THREADS, Store, Unreachable
from latentcache.sources.hub import HubAddress
from latentcache.store.manifest import Manifest

FILES_IN_COMMIT, FILES_IN_FOLDER, FILES_IN_REPOSITORY = 100, 10_000, 100_000
"""The Hub's limits."""
_CARD = "README.md"
_COMMIT_ATTEMPTS = 5
_MOVED = (409, 412)
"""The answers to a commit whose parent is no longer the branch's last commit."""


class HubStore(Store):
    def __init__(self, url: str, *, public: bool = False) -> None:
        from huggingface_hub import HfApi

        address = HubAddress.parse(url)
        assert address
        self._address, self._public, self._api = address, public, HfApi()
        self.url, self.revision = str(replace(address, revision=None)), address.revision
        self.endpoint = self._api.endpoint
        self._prefix = f"{address.subpath}/" if address.subpath else ""
        self._repository: dict[str, Any] = {"repo_id": address.repository, "repo_type": "dataset"}
        self._commit = address.revision
        """The commit that is read. Listing the files resolves it, unless there is no repository."""
        self._exists = True

    @property
    def pinned_url(self) -> str:
        return str(replace(self._address, revision=self._commit))

    def require_room(self, names: set[str]) -> None:
        [(folder, count)] = Counter(name.rpartition("/")[0] for name in names).most_common(1)
        if count > FILES_IN_FOLDER or len(names) > FILES_IN_REPOSITORY:
            raise CacheError(
                f"The cache has {len(names):,} files, {count:,} of them in {folder}. The Hub takes "
                f"{FILES_IN_REPOSITORY:,} in all, and {FILES_IN_FOLDER:,} in a folder. Push to S3."
            )

    def _list(self) -> Iterator[tuple[str, int]]:
        from huggingface_hub.errors import (
            EntryNotFoundError,
            GatedRepoError,
            RepositoryNotFoundError,
        )
        from huggingface_hub.hf_api import RepoFile

        try:
            self._commit = ask_for_commit(self._address.repository, "dataset", self.revision)
        except GatedRepoError:
            raise
        except RepositoryNotFoundError:
            self._exists = False
            return
        options: dict[str, Any] = {
            "revision": self._commit,
            "path_in_repo": self._address.subpath or None,
        }
        with suppress(EntryNotFoundError):
            for entry in self._api.list_repo_tree(**self._repository, **options, recursive=True):
                if isinstance(entry, RepoFile) and entry.path != ".gitattributes":
                    yield entry.path.removeprefix(self._prefix), entry.size

    def _chunks(self, name: str, start: int, size: int) -> Iterator[bytes]:
        from huggingface_hub import constants, hf_hub_url, utils

        library: Any = utils
        response = library.http_backoff(
            "GET",
            hf_hub_url(filename=self._prefix + name, revision=self._commit, **self._repository),
            headers=library.build_hf_headers() | {"Range": f"bytes={start}-{start + size - 1}"},
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
        )
        library.hf_raise_for_status(response)
        yield response.content

    def _upload(self, files: Mapping[str, Path], advance: Advance) -> None:
        if not self._exists:
            self._api.create_repo(**self._repository, private=not self._public, exist_ok=True)
            self._exists, self._public = True, False
        for names in _batches(files, FILES_IN_COMMIT):
            self._write({name: files[name] for name in names}, (), "Add files for the next version")
            advance(sum(files[name].stat().st_size for name in names))

    def _publish(self, manifest: Manifest, card: str) -> bool:
        from huggingface_hub.errors import HfHubHTTPError

        name, needed = base.manifest_name(manifest.version), base.data_names(manifest)
        for _ in range(_COMMIT_ATTEMPTS):  # A racing push may be committing its data files.
            files = dict(self._list())
            versions = base.version_numbers(files)
            if max(versions, default=0) >= manifest.version or not needed <= files.keys():
                return False
            added = {name: manifest.to_json()}
            if not files.get(_CARD) or IS_GENERATED in self.read(_CARD, 0, files[_CARD]):
                added[_CARD] = card.encode()
            outdated = [*map(base.manifest_name, versions)]
            try:
                self._commit = self._write(
                    added, outdated, f"Publish version {manifest.version}", self._commit
                )
            except HfHubHTTPError as error:
                if error.response.status_code in _MOVED:
                    continue
                raise
            self._delete(
                n for n in files if n.startswith(("tables/", "shards/")) and n not in needed
            )
            self._warn_if_private()
            return True
        return False

    def _delete(self, names: Iterable[str]) -> None:
        """Delete unused files, unless another push has begun, which may count on them."""
        parent = self._commit
        with suppress(Exception):  # The version is published, and the next push deletes the rest.
            for batch in _batches(names, FILES_IN_COMMIT):
                parent = self._write({}, batch, "Delete the files of earlier versions", parent)

    def _warn_if_private(self) -> None:
        if self._public and self._api.repo_info(**self._repository).private:
            warn(
                f"{self.url} stays private, because --public applies only to a new repository. "
                "Change its visibility in its settings on the Hub."
            )

    def _write(
        self,
        added: Mapping[str, Path | bytes],
        deleted: Iterable[str],
        message: str,
        parent: str | None = None,
    ) -> str:
        """Make a commit, and return its hash. With a `parent`, it fails if the branch has moved."""
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        operations: list[Any] = [CommitOperationDelete(self._prefix + name) for name in deleted]
        operations += (CommitOperationAdd(self._prefix + n, file) for n, file in added.items())
        commit = self._api.create_commit(
            operations=operations,
            commit_message=message,
            revision=self.revision,
            parent_commit=parent,
            num_threads=THREADS,
            **self._repository,
        )
        return str(commit.oid)

    def _explain(self, error: Exception) -> CacheError:
        cause = text.first_line(error)
        status = getattr(getattr(error, "response", None), "status_code", 503)
        if status in (401, 403):
            return CacheError(
                f"The Hub refused access to {self.url} ({cause}). Run `hf auth login`, or set "
                "HF_TOKEN, with a token that may use this repository and has storage left."
            )
        if status >= 500 or status == 429:
            return Unreachable(
                f"{self.url} cannot be reached ({cause}). Check the connection, and run the "
                f"command again. {KEPT}"
            )
        return CacheError(f"Cannot use {self._address} ({cause}). Check the URL. {KEPT}")


def _batches(names: Iterable[str], size: int) -> list[list[str]]:
    listed = list(names)
    return [listed[start : start + size] for start in range(0, len(listed), size)]
