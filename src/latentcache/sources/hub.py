"""Datasets on the Hugging Face Hub. Their files are fetched into its cache, and read there."""

import glob
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from latentcache._util import text
from latentcache._util.progress import slow_downloads, track
from latentcache.errors import SourceError, UsageError
from latentcache.sources.base import Episode, explain_read_errors
from latentcache.sources.names import companions, is_label_file

Pick = Callable[[Sequence[Episode]], Iterable[Episode]]

_ADDRESS = re.compile(r"(?:datasets/)?(\w[\w.-]*/\w[\w.-]*)(?:@([^/@]+))?((?:/[^/]+)*)/*", re.ASCII)
_IN_THE_CACHE = re.compile(r"(.*)/datasets--([^/]+?)--([^/]+)/snapshots/([0-9a-f]{40})/(.*)")
_DOWNLOADS_AT_ONCE = 8


@dataclass(frozen=True)
class Address:
    repository: str
    revision: str | None
    inside: str
    """The file or folder within it, or empty."""

    @classmethod
    def parse(cls, source: str | os.PathLike[str]) -> "Address | None":
        """None for a path. One slash after `hf:` will do, as `Path` drops the other."""
        if not (scheme := re.match(r"hf:/+", written := os.fspath(source))):
            return None
        match = _ADDRESS.fullmatch(written[scheme.end() :])
        if not match or {".", ".."} & set(match[3].split("/")):
            raise UsageError(
                f"{written!r} names no dataset on the Hub. Write hf://OWNER/NAME, or in full, "
                "hf://OWNER/NAME@REVISION/FOLDER."
            )
        return cls(match[1], match[2], match[3][1:])

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return f"hf://{self.repository}{revision}/{self.inside}".rstrip("/")


class Checkout:
    """One commit of a dataset. `path` holds its metadata, and whatever was fetched."""

    def __init__(self, address: Address, *, progress: bool) -> None:
        from huggingface_hub import get_cached_repo_tree, snapshot_download

        self.address, self._progress = address, progress
        self._prefix = prefix = f"{address.inside}/" if address.inside else ""
        with self._explain():
            folder = snapshot_download(
                address.repository,
                repo_type="dataset",
                revision=address.revision,
                # Every repository has the second, so the library never warns that none matched.
                allow_patterns=[f"{glob.escape(prefix)}meta/info.json", ".gitattributes"],
                tqdm_class=slow_downloads(),
            )
            self._root = Path(folder)
            self.commit, self.path = self._root.name, self._root / address.inside
            tree = get_cached_repo_tree(
                address.repository, repo_type="dataset", revision=self.commit
            )
        self._sizes = {file.path: file.size for file in tree if _is_part(file.path, address.inside)}

    def fetch(self, pick: Pick, cameras: Collection[str] | None) -> Path:
        """LeRobot and ALOHA datasets are fetched in part, and any other whole."""
        if f"{self._prefix}meta/info.json" in self._sizes:
            self._download(name for name in self._sizes if name.startswith(f"{self._prefix}meta/"))
            self._download(self._of_lerobot(pick, cameras))
        else:
            self._download(self._of_others(pick))
        if not self.path.exists():
            raise SourceError(f"There is nothing at {self.address}. Check the address.")
        return self.path

    def _of_lerobot(self, pick: Pick, cameras: Collection[str] | None) -> Iterable[str]:
        from latentcache.sources.lerobot.dataset import LeRobotSource

        with explain_read_errors(self.path), closing(LeRobotSource(self.path)) as source:
            files = source.files_for(list(pick(source.episodes)), cameras)
        if files is None:
            return self._sizes
        return {file.relative_to(self._root).as_posix() for file in files} & self._sizes.keys()

    def _of_others(self, pick: Pick) -> Iterable[str]:
        if not (found := _episode_files(self._sizes, self._prefix)):
            return self._sizes
        return [found[episode] for episode in pick(list(found))]

    def _download(self, files: Iterable[str]) -> None:
        from huggingface_hub import hf_hub_download

        bars = slow_downloads()

        def download(name: str) -> str:
            repository, commit = self.address.repository, self.commit
            return hf_hub_download(
                repository, name, repo_type="dataset", revision=commit, tqdm_class=bars
            )

        absent = sorted(name for name in files if not (self._root / name).exists())
        label = f"Fetching {text.size(sum(self._sizes[name] for name in absent))}"
        with (
            self._explain(),
            track(label, len(absent), "files", progress=self._progress) as advance,
            ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool,
        ):
            for _ in pool.map(download, absent):
                advance(1)

    @contextmanager
    def _explain(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise SourceError(
                f"The Hugging Face Hub did not serve {self.address} ({text.first_line(error)}). "
                "Check the name and the connection, and log in if the dataset is private. What "
                "was fetched is kept."
            ) from error


def unfetched(path: Path) -> list[Episode]:
    """The episodes that a folder in the Hub's cache has upstream, and nothing here tells of."""
    if not (match := _IN_THE_CACHE.fullmatch(f"{path.as_posix()}/")):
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
    found = _episode_files((file.path for file in tree), prefix)
    return [e for e, file in found.items() if not (path / file.removeprefix(prefix)).exists()]


def _episode_files(files: Iterable[str], prefix: str) -> dict[Episode, str]:
    """ALOHA's, in order. Only the file itself says how long an episode is."""
    numbered = re.compile(re.escape(prefix) + r"(episode_([0-9]{1,9}))\.hdf5")
    matches = sorted(filter(None, map(numbered.fullmatch, files)), key=lambda m: int(m[2]))
    return {Episode(int(match[2]), match[1], 0): match[0] for match in matches}


def _is_part(file: str, inside: str) -> bool:
    """Whether the source at `inside` may read `file`. A label file may name any beside it."""
    *folders, name = inside.split("/")
    parts, beside = file.split("/"), ["*"] if is_label_file(name) else companions(name)
    if not inside or parts[: len(folders)] != folders or len(parts) == len(folders):
        return not inside
    return any(fnmatchcase(parts[len(folders)], each) for each in (glob.escape(name), *beside))
