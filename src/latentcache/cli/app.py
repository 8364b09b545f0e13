"""The application, and what its commands share. Their docstrings are the `--help` text."""

from typing import Annotated, Any

from cyclopts import App, Parameter

import latentcache as lc

app = App(
    name="latentcache",
    help="Encode robot episodes once, then train on the cached latents at memory speed.",
    help_format="plaintext",
    version=lc.__version__,
    default_parameter=Parameter(negative=(), show_default=False),
)

NameFlag = Annotated[str | None, Parameter(name="--as")]
JsonFlag = Annotated[bool, Parameter(help="Print one JSON object to stdout.")]


def read_pairs(flag: str, pairs: list[str] | None) -> dict[str, Any]:
    from latentcache.encoders.spec import read_value

    args = {}
    for pair in pairs or ():
        key, equals, value = pair.partition("=")
        if not (key.isidentifier() and equals) or key in args:
            raise lc.UsageError(f"{flag} cannot be {pair!r}. Write KEY=VALUE, with each key once.")
        args[key] = read_value(value)
    return args
