"""Which of the files in an export's way it may replace."""

from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path

from latentcache._util.export_records import exported_files
from latentcache.errors import LatentCacheError, UsageError
from latentcache.sources import Source, open_source


class Ownership:
    def __init__(self, folder: Path, source: Source | None, *, replace: bool) -> None:
        self._folder, self._source, self.replace = folder, source, replace
        self._exported = exported_files(folder)

    def is_foreign(self, name: str) -> bool:
        """Whether a file exists that no export wrote."""
        return name not in self._exported and (self._folder / name).exists()

    def is_source(self, name: str) -> bool:
        return (self._folder / name).resolve() in self._source_files

    def require_replaceable(self, name: str, *, is_latent: bool) -> None:
        """`is_latent` says that a file of this name is the same output of another script."""
        target, is_foreign = self._folder / name, self.is_foreign(name)
        if target.exists() and (self.is_source(name) or (is_foreign and self._is_data(target))):
            raise UsageError(
                f"The export would overwrite {target}, which belongs to a dataset. Export into "
                "another folder."
            )
        if is_foreign and not (is_latent or self.replace):
            raise UsageError(
                f"The export would overwrite {target}, which latentcache did not write. Export "
                "into another folder, or pass --replace."
            )

    def _is_data(self, file: Path) -> bool:
        return file.resolve() in self._folder_files or file.resolve() in _dataset_files(file)

    @cached_property
    def _source_files(self) -> set[Path]:
        return {file.resolve() for file in located_files(self._source)} if self._source else set()

    @cached_property
    def _folder_files(self) -> set[Path]:
        return _dataset_files(self._folder)


def located_files(source: Source) -> set[Path]:
    found: set[Path] = set()
    for episode in source.episodes:
        for camera in (None, *source.cameras):
            with suppress(LatentCacheError):
                found.update(source.locate(episode, camera).files)
    return found


def _dataset_files(path: Path) -> set[Path]:
    """Empty unless `path` is a dataset."""
    with suppress(LatentCacheError), closing(open_source(path)) as source:
        return {file.resolve() for file in located_files(source)}
    return set()
