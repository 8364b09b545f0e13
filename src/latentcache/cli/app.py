"""The application, and what its commands have in common. Their docstrings are the `--help` text."""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from typing import Annotated, Any

from cyclopts import App, Group, Parameter

import latentcache as lc
from latentcache.cli import output

START, FILL, CHECK, SHARE, SHIP = map(
    Group.create_ordered,
    ["Getting started", "Making a cache", "Keeping a cache", "Sharing a cache", "On the robot"],
)
"""The groups of commands."""
_ARGUMENTS, _OPTIONS, _OUTPUT = (
    Group(name, sort_key=order)
    for name, order in [("Arguments", 0), ("Options", 1), ("Output", 99)]
)

app = App(
    name="latentcache",
    help="Encode robot episodes once, then train on the cached latents at memory speed.",
    help_format="plaintext",
    help_epilogue="Example:\n    latentcache encode data cache --encoder facebook/dinov2-small",
    version=lc.__version__,
    default_parameter=Parameter(negative=(), show_default=False),
)

app["--help"].group = app["--version"].group = Group.create_ordered("Help")

_JSON = Parameter(help="Print the result as one JSON object on stdout.", group=_OUTPUT)
_VERBOSE = Parameter(help="Log each step on stderr.", alias="-v", group=_OUTPUT)


def command(
    describe: Callable[[Any], Iterable[str]],
    group: Group | None,
    parent: App = app,
    flags: Iterable[inspect.Parameter] = (),
) -> Callable[[Callable[..., object]], None]:
    """Register a function as a command that also takes `--json` and `--verbose`.

    The function returns a result, and `describe` turns that into the lines to print. The
    `Example:` section of the function's docstring ends its `--help`. The `flags` take the place
    of the function's `**options`.
    """

    def register(function: Callable[..., object]) -> None:
        def run(
            *args: Any,
            json: Annotated[bool, _JSON] = False,
            verbose: Annotated[bool, _VERBOSE] = False,
            **options: Any,
        ) -> int:
            # Users' code may print, and stdout is for the result.
            with output.logging_to_stderr(verbose), redirect_stdout(sys.stderr):
                result = function(*args, **options)
            return output.finish(result, describe, json)

        own = [p for p in inspect.signature(function).parameters.values() if p.name != "options"]
        parameters = [*own, *flags, *list(inspect.signature(run).parameters.values())[1:-1]]
        wrapper: Any = functools.wraps(function)(run)
        wrapper.__signature__ = inspect.Signature(parameters)
        wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
        # The help is wrapped to the terminal's width, so the docstring's own line breaks go.
        wrapper.__doc__ = re.sub(r"(?<=\S)\n( {8}|(?=\S))", " ", inspect.getdoc(function) or "")
        example = "".join(wrapper.__doc__.partition("Example:")[1:])
        groups: Any = {"group": group, "group_arguments": _ARGUMENTS, "group_parameters": _OPTIONS}
        parent.command(wrapper, help_epilogue=example, **groups)

    return register


def read_pairs(flag: str, pairs: list[str] | None) -> dict[str, Any]:
    """Read the values of a repeated `KEY=VALUE` flag as a dict."""
    from latentcache.encoders.spec import read_value

    args = {}
    for pair in pairs or ():
        key, equals, value = pair.partition("=")
        if not (key.isidentifier() and equals) or key in args:
            raise lc.UsageError(f"{flag} cannot be {pair!r}. Write KEY=VALUE, with each key once.")
        args[key] = read_value(value)
    return args
