"""Download datasets from the Hugging Face Hub into its cache, where they are read as usual."""

import glob
import logging
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from latentcache._util import text
from latentcache._util.hub import current_commit
from latentcache._util.progress import delayed_bar_class, track
from latentcache.errors import LatentCacheError, SourceError, UsageError, warn
from latentcache.sources.base import Episode, explain_read_errors
from latentcache.sources.io.json_files import read_json
from latentcache.sources.names import companion_patterns, is_label_file

EpisodePicker = Callable[[Sequence[Episode]], Iterable[Episode]]
"""A function that takes all episodes of a dataset, and returns those to download."""

_log = logging.getLogger(__name__)

_REVISION = r"refs/(?:pr|convert|heads|tags)/[^/@]+|[^/@]+"
"""Any other revision that has a slash in its name is written with `%2F`, as in a URL."""
_ADDRESS = re.compile(
    rf"(?:datasets/)?(\w[\w.-]*/\w[\w.-]*)(?:@({_REVISION}))?((?:/[^/]+)*)/*", re.ASCII
)
_CACHED_PATH = re.compile(r"(.*)/datasets--([^/]+?)--([^/]+)/snapshots/([0-9a-f]{40})/(.*)")
_PARALLEL_DOWNLOADS = 8
_LEROBOT_FOLDERS = ("meta/", "data/", "videos/")


@dataclass(frozen=True)
class HubAddress:
    """A dataset's address on the Hub, written as `hf://OWNER/NAME@REVISION/FOLDER`."""

    repository: str
    """`OWNER/NAME`."""
    revision: str | None
    """A branch, a tag or a commit, or None for the default branch."""
    subpath: str
    """The file or folder within the repository. It is empty for the whole repository."""

    @classmethod
    def parse(cls, source: str | os.PathLike[str]) -> "HubAddress | None":
        """Parse an address, or return None if `source` is a local path."""
        written = os.fspath(source)
        # One slash after `hf:` is accepted, because `Path` removes the second.
        if not (scheme := re.match(r"hf:/+", written)):
            return None
        match = _ADDRESS.fullmatch(written[scheme.end() :])
        if not match or {".", ".."} & set(match[3].split("/")):
            raise UsageError(
                f"{written!r} names no dataset on the Hub. Write hf://OWNER/NAME, or in full, "
                "hf://OWNER/NAME@REVISION/FOLDER."
            )
        return cls(match[1], match[2] and unquote(match[2]), match[3][1:])

    def __str__(self) -> str:
        safe = "/" if re.fullmatch(_REVISION, self.revision or "") else ""
        revision = f"@{quote(self.revision, safe=safe)}" if self.revision else ""
        return f"hf://{self.repository}{revision}/{self.subpath}".rstrip("/")


class HubCheckout:
    """One commit of a dataset on the Hub, opened for downloading.

    Opening it resolves the revision to `commit`, and lists the files. `path` is the dataset's
    path in the Hub's cache, which holds only the files that have been downloaded.
    """

    def __init__(self, address: HubAddress, *, progress: bool) -> None:
        self.address, self._progress = address, progress
        self._prefix = f"{address.subpath}/" if address.subpath else ""
        with self._explain_errors():
            current = current_commit(address.repository, "dataset", address.revision)
            # Asking by name lets the library remember the commit, for use offline. If the Hub
            # fails at that moment, the library silently answers with an earlier commit.
            self._root, tree = self._list(address.revision)
            if current and self._root.name != current:
                self._root, tree = self._list(current)
            self.commit, self.path = self._root.name, self._root / address.subpath
            if current and not (address.revision or address.subpath):
                self._warn_if_tag_differs(tree)
        self._sizes = {f.path: f.size for f in tree if _may_be_read(f.path, address.subpath)}
        """The size in bytes of each of the dataset's files, by its path in the repository."""

    def fetch(self, pick: EpisodePicker, cameras: Collection[str] | None) -> Path:
        """Download the picked episodes of `cameras`, or of all if that is None. Return `path`.

        Only LeRobot and ALOHA datasets can be downloaded in part. Any other is downloaded whole.
        """
        if f"{self._prefix}meta/info.json" in self._sizes:
            self._download(name for name in self._sizes if name.startswith(f"{self._prefix}meta/"))
            self._download(self._lerobot_files(pick, cameras))
        elif files := _aloha_files(self._sizes, self._prefix):
            self._download(files[episode] for episode in pick(list(files)))
        else:
            self._download(self._sizes)
        if not self.path.exists():
            raise SourceError(f"There is nothing at {self.address}. Check the address.")
        return self.path

    def _list(self, revision: str | None) -> tuple[Path, list[Any]]:
        """Download a revision's `meta/info.json`. Return its folder, and the list of its files."""
        from huggingface_hub import get_cached_repo_tree, snapshot_download

        repository = self.address.repository
        folder = snapshot_download(
            repository,
            repo_type="dataset",
            revision=revision,
            # Every repository has .gitattributes, so the library never warns of no match.
            allow_patterns=[f"{glob.escape(self._prefix)}meta/info.json", ".gitattributes"],
            tqdm_class=delayed_bar_class(),
        )
        root = Path(folder)
        return root, list(get_cached_repo_tree(repository, repo_type="dataset", revision=root.name))

    def _warn_if_tag_differs(self, tree: list[Any]) -> None:
        """Warn if LeRobot would read other data. It reads the tag that names the format."""
        from huggingface_hub.errors import RevisionNotFoundError

        def data(files: list[Any]) -> set[tuple[str, str]]:
            return {(f.path, f.blob_id) for f in files if f.path.startswith(_LEROBOT_FOLDERS)}

        if not (info := self.path / "meta" / "info.json").exists():
            return
        tag = str(read_json(info).get("codebase_version"))
        with suppress(RevisionNotFoundError):
            tagged = current_commit(self.address.repository, "dataset", tag)
            if tagged not in (None, self.commit) and data(self._list(tagged)[1]) != data(tree):
                warn(
                    f"{self.address} is read at its main branch. LeRobot reads its tag {tag}, "
                    f"which holds other data. To read what LeRobot reads, give "
                    f"{replace(self.address, revision=tag)}."
                )

    def _lerobot_files(self, pick: EpisodePicker, cameras: Collection[str] | None) -> Iterable[str]:
        """Return the files to download. The `meta/` folder must have been downloaded already."""
        from latentcache.sources.lerobot.dataset import LeRobotSource

        with explain_read_errors(self.path), closing(LeRobotSource(self.path)) as source:
            files = source.files_for(list(pick(source.episodes)), cameras)
        if files is None:
            return self._sizes
        return {file.relative_to(self._root).as_posix() for file in files} & self._sizes.keys()

    def _download(self, files: Iterable[str]) -> None:
        from huggingface_hub import hf_hub_download

        repository, commit = self.address.repository, self.commit
        bars = delayed_bar_class()
        download = partial(
            hf_hub_download, repository, repo_type="dataset", revision=commit, tqdm_class=bars
        )
        missing = sorted(name for name in files if not (self._root / name).exists())
        _log.info("%d files to download from %s at commit %s", len(missing), repository, commit)
        label = f"Fetching {text.size(sum(self._sizes[name] for name in missing))}"
        with (
            self._explain_errors(),
            track(label, len(missing), "files", progress=self._progress) as advance,
            ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool,
        ):
            for _ in pool.map(download, missing):
                advance(1)

    @contextmanager
    def _explain_errors(self) -> Iterator[None]:
        try:
            yield
        except (LatentCacheError, Warning):
            raise
        except Exception as error:
            raise SourceError(
                f"The Hugging Face Hub did not serve {self.address} ({text.first_line(error)}). "
                "Check the name and the connection, and log in if the dataset is private. What "
                "was fetched is kept, and with HF_HUB_OFFLINE=1 it is read without asking the Hub."
            ) from error


def undownloaded(path: Path) -> list[Episode]:
    """Return the episodes of a partly downloaded ALOHA dataset that exist only on the Hub.

    ALOHA has no metadata that lists its episodes, so the source itself does not know of them.
    The list is empty for any other dataset, and for a path outside the Hub's cache.
    """
    if not (match := _CACHED_PATH.fullmatch(f"{path.as_posix()}/")):
        return []
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    cache, owner, name, commit, prefix = match.groups()
    try:
        tree = get_cached_repo_tree(
            f"{owner}/{name}", repo_type="dataset", revision=commit, cache_dir=cache
        )
    except CachedRepoTreeNotFoundError:
        return []
    files = _aloha_files((file.path for file in tree), prefix)
    return [e for e, file in files.items() if not (path / file.removeprefix(prefix)).exists()]


def _aloha_files(files: Iterable[str], prefix: str) -> dict[Episode, str]:
    """Return the `episode_N.hdf5` files in the folder `prefix`, in order, by their episode.

    Each episode has the length 0, because only the file itself says how long it is.
    """
    numbered = re.compile(re.escape(prefix) + r"(episode_([0-9]{1,9}))\.hdf5")
    matches = sorted(filter(None, map(numbered.fullmatch, files)), key=lambda m: int(m[2]))
    return {Episode(int(match[2]), match[1], 0): match[0] for match in matches}


def _may_be_read(file: str, subpath: str) -> bool:
    """Return whether the dataset at `subpath` in a repository may need the repository's `file`."""
    if not subpath:
        return True
    *folders, name = subpath.split("/")
    parts = file.split("/")
    if parts[: len(folders)] != folders or len(parts) == len(folders):
        return False
    # A label file may name any file in its folder.
    patterns = ["*"] if is_label_file(name) else [glob.escape(name), *companion_patterns(name)]
    return any(fnmatchcase(parts[len(folders)], pattern) for pattern in patterns)
