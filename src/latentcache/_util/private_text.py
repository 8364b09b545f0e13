"""Recognises local paths, URLs and secrets in text, so that a push can withhold them.

What is withheld is replaced by `WITHHELD`. A path or a URL keeps its last component, as in
`<withheld>/weights.pt`, so that whoever pulls the cache can tell which file is meant.
"""

import os
import re
from collections.abc import Iterator
from typing import Any

WITHHELD = "<withheld>"

_URL = r"\b(?!hf://)[a-zA-Z][a-zA-Z0-9+.-]{0,30}://"
_ROOT = r"(?<![\w.>/\\:~-])(?:/(?=[^\s/])(?!\w+>)|~[\w.-]*/|\.\.[/\\]|[A-Za-z]:[/\\]|\\\\\w)"
_ADDRESS = re.compile(rf"{_URL}|{_ROOT}|(?<=:)/(?=\w)|\w@[\w.-]{{1,255}}:")
"""Matches where a URL, a path outside the current folder or an SSH address begins."""
_HOME = re.compile(r"[/\\](?:home|Users)[/\\]([^/\\\s'\"),;:]+)")
_SECRET = re.compile(
    r"(?<=://)[^\s/@]{1,512}:[^\s/@]{1,512}(?=@)"  # The user and the password in a URL.
    r"|\b(?:hf_[A-Za-z0-9]{30,}|(?:AKIA|ASIA)[A-Z0-9]{16}|gh[pousr]_[A-Za-z0-9]{30,})"
    r"|\b(?:sk-[\w-]{32,}|Bearer [\w.~+/-]{16,})"
    r"|(?<=[?&])(?i:token|key|sig|signature|x-amz-signature|x-amz-credential)=[^\s&]+"
)
_SECRET_NAME = re.compile(
    r"(?:token|secret|passw(?:or)?d|passphrase|credentials?|cookies?|auth|authorization"
    r"|(?:api|access|secret|private|license)[_-]?key(?:_id)?)$",
    re.IGNORECASE,
)
_SHORTEST_SECRET = 12
"""A shorter value of an environment variable may well be an ordinary word."""


def is_withheld(value: object) -> bool:
    """Return whether a value is a text of which all, or all but the last component, is withheld."""
    return isinstance(value, str) and value.startswith(WITHHELD)


def texts_in(value: Any) -> Iterator[str]:
    """Yield every text in a JSON value, including the keys of its dicts."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from texts_in([*value, *value.values()])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from texts_in(item)


def has_address(words: str) -> bool:
    """Return whether a text holds a URL, or a path that does not lie below the current folder."""
    return bool(_ADDRESS.search(words))


def names_a_secret(name: str) -> bool:
    """Return whether an argument or a variable of this name, such as `api_key`, holds a secret."""
    return bool(_SECRET_NAME.search(name))


def secrets_in(words: str) -> list[str]:
    """Return the secrets in a text: well-known kinds of key, and those in the environment."""
    known = (v for k, v in os.environ.items() if names_a_secret(k) and len(v) >= _SHORTEST_SECRET)
    return [*_SECRET.findall(words), *(secret for secret in known if secret in words)]


def home_owners(words: str) -> list[str]:
    """Return the names of the users whose home folders a text mentions."""
    return _HOME.findall(words)


def without_addresses(words: str) -> str:
    """Cut each line's paths and URLs down to their last component.

    A folder's name may hold any character, so everything is withheld from the start of a line's
    first path to the line's last slash.
    """
    return "\n".join(map(_line_without_addresses, words.split("\n")))


def _line_without_addresses(line: str) -> str:
    if not (found := _ADDRESS.search(line)):
        return line
    # The user's name in an SSH address comes before the match.
    start = re.sub(r"[\w.-]{1,255}$", "", line[: found.start()])
    rest = _HOME.sub("/", line[found.start() :])
    rest = re.sub(rf"{_URL}[^\s/]*|@[\w.-]+:", "/", re.sub(r"[?#]\S*", "", rest))
    last = rest.replace("\\", "/").rpartition("/")[2]
    return f"{start}{WITHHELD}/{last}"


def labels_without_addresses(value: Any) -> Any:
    """Return a sample's labels with each text that is a path or a URL cut to its last component.

    The result is the same on every machine, so it can be compared with a source's labels.
    """
    if isinstance(value, dict):
        return {name: labels_without_addresses(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [labels_without_addresses(item) for item in value]
    is_address = isinstance(value, str) and _ADDRESS.match(value) and re.search(r".[/\\]", value)
    return without_addresses(value) if is_address else value
