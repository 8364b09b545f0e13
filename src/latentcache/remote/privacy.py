"""Withholds from a push whatever a cache records about the machine that made it.

Lineages and input digests are kept, so the result is the same cache. Shards, indexes and canaries
hold only numbers and digests, and need no change.
"""

import getpass
import os
import re
import socket
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from latentcache._util import private_text, text
from latentcache._util.paths import withheld_location
from latentcache._util.private_text import WITHHELD, texts_in
from latentcache._util.types import Json
from latentcache.errors import CacheError
from latentcache.remote.contents import Contents, as_pushed
from latentcache.store.manifest import EncoderEntry, Manifest, Stream
from latentcache.store.tables import parse_labels

_PATH_ENTRIES = ("_name_or_path", "name_or_path")
"""The entries of a model's config in which libraries note the path that they loaded it from."""


def scrub(contents: Contents) -> Contents:
    """Withhold the paths, URLs, user names, host names and secrets that a version records.

    Scrubbing the result again changes nothing, whoever does it. Texts that are part of the data,
    such as tasks, stay as they are, so a push must also call `require_public`.
    """
    episodes = list(map(as_pushed, contents.episodes))
    return replace(contents, manifest=scrub_manifest(contents.manifest), episodes=episodes)


def scrub_manifest(manifest: Manifest) -> Manifest:
    """Return a manifest that names no place on any machine, with its entries marked as foreign."""
    recorded = texts_in([manifest.source, [entry.hint for entry in manifest.encoders.values()]])
    # This machine's names mean nothing in an entry that has come from another.
    own = _Scrubber({*private_text.home_owners("\n".join(recorded)), *_local_names()} - {""})
    foreign = _Scrubber(())
    of_source = foreign if manifest.has_foreign_source else own
    return replace(
        manifest,
        source=of_source.source(manifest.source),
        encoders={
            name: (foreign if entry.is_foreign else own).encoder(entry)
            for name, entry in manifest.encoders.items()
        },
        streams={name: _scrub_example(stream) for name, stream in manifest.streams.items()},
        skipped=[skip | {"reason": of_source.reason(skip["reason"])} for skip in manifest.skipped],
    )


def require_public(contents: Contents, cache: str) -> None:
    """Raise `CacheError` if a text that `scrub` leaves holds a secret or a path of this machine.

    `contents` has not been scrubbed, and `cache` is the absolute path of its folder.
    """
    joined = "\n".join(_data_texts(scrub(contents)))
    folders = cache, contents.manifest.source["path"], os.path.expanduser("~")
    prefixes = (re.escape(path) for path in folders if Path(path).is_absolute() and len(path) > 1)
    if path := re.search(rf"(?<![\w/])(?:{'|'.join(prefixes)})(?!\w).*", joined):
        what = f"the path {text.quote(path[0])}"
    elif secrets := private_text.secrets_in(joined):
        what = f"a secret that begins with {secrets[0][:3]!r}"
    else:
        return
    raise CacheError(
        f"{cache} cannot be pushed, because a task, a label, a name or a prompt holds {what}. "
        "Those texts are part of the data, so a push does not change them. Remove it from the "
        "dataset or the prompt, and run `encode` again."
    )


class _Scrubber:
    """Scrubs the entries of a manifest. `names` are the names of users and hosts to withhold."""

    def __init__(self, names: Collection[str]) -> None:
        choices = "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"
        self._names = re.compile(rf"(?<![^\W_])(?:{choices})(?![^\W_])", re.IGNORECASE)

    def source(self, source: Json) -> Json:
        args = {"args": self._entries(source["args"], is_config=False)} if "args" in source else {}
        return source | self._location(source) | args

    def encoder(self, entry: EncoderEntry) -> EncoderEntry:
        recipe = {
            name: self._entries(value, is_config=name != "args")
            if isinstance(value, dict)
            else value
            for name, value in entry.recipe.items()
        }
        # `runtimes` is left out, because it is a digest of the host's name.
        old, kept = entry.hint, ("hub_name", "command", "code", "precision")
        hint: Json = {"foreign": True} | {name: old[name] for name in kept if name in old}
        hint |= {name: self._location(old[name]) for name in ("folder", "file") if name in old}
        hint |= {n: self._name(old[n]) for n in ("object", "module", "factory") if n in old}
        if "args" in old:  # The recipe has a digest of the content in place of each path.
            hint["args"] = recipe.get("args", {})
        if "path_args" in old:
            hint["path_args"] = {key: self._location(at) for key, at in old["path_args"].items()}
        if "code_files" in old:
            hint["code_files"] = [file | self._location(file) for file in old["code_files"]]
        return EncoderEntry(recipe=recipe, hint=hint)

    def reason(self, reason: str) -> str:
        """Scrub the reason why an episode was skipped, which has a clause for each camera."""
        for secret in private_text.secrets_in(reason):
            reason = reason.replace(secret, WITHHELD)
        clauses = map(private_text.without_addresses, reason.split("; camera "))
        return self._names.sub(WITHHELD, "; camera ".join(clauses))

    def _location(self, location: Json) -> Json:
        return withheld_location(self._name(re.split(r"[/\\]", location["path"])[-1].strip(".")))

    def _name(self, name: str) -> str:
        return "unnamed" if not name or self._is_private(name, is_config=False) else name

    def _entries(self, entries: Json, *, is_config: bool) -> Json:
        """Withhold each private value of a dict of arguments, or of a model's config."""
        return {name: self._value(name, value, is_config) for name, value in entries.items()}

    def _value(self, name: str, value: Any, is_config: bool) -> Any:
        # A config's `eos_token` is no secret, and its words are not the user's.
        if name in _PATH_ENTRIES or (not is_config and private_text.names_a_secret(name)):
            return WITHHELD if any(texts_in(value)) else value
        if isinstance(value, dict) and not any(self._is_private(key, is_config) for key in value):
            return self._entries(value, is_config=is_config)
        if isinstance(value, list) and [self._value("", v, is_config) for v in value] != value:
            return WITHHELD
        return WITHHELD if any(self._is_private(t, is_config) for t in texts_in(value)) else value

    def _is_private(self, words: str, is_config: bool) -> bool:
        is_named = not is_config and self._names.search(words)
        return bool(is_named or private_text.has_address(words) or private_text.secrets_in(words))


def _local_names() -> list[str]:
    """Return the names of this user and this machine."""
    host = socket.gethostname()
    names = [host, host.partition(".")[0], Path(os.path.expanduser("~")).name]
    with suppress(KeyError, OSError):  # In a container, the user may have no name.
        names.append(getpass.getuser())
    return names


def _scrub_example(stream: Stream) -> Stream:
    """Scrub the labels of the sample that a stream's canary imitates."""
    if "example" not in stream.reads:
        return stream
    example = private_text.labels_without_addresses(stream.reads["example"])
    return replace(stream, reads=stream.reads | {"example": example})


def _data_texts(contents: Contents) -> Iterator[str]:
    """Yield the texts that rows or samples depend on, so that no part of them can be withheld."""
    manifest = contents.manifest
    for episode in contents.episodes:
        labels = parse_labels(episode.labels)
        yield from texts_in([episode.name, episode.tasks, episode.segments, episode.splits, labels])
    yield from contents.unselected
    yield from texts_in({name: stream.reads for name, stream in manifest.streams.items()})
    yield from texts_in([manifest.about("dimensions"), [skip["name"] for skip in manifest.skipped]])
