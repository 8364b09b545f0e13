"""The command `serve`, which runs a bundle's policy for robots that connect over the network."""

import asyncio
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from latentcache._util import text
from latentcache._util.plugins import import_extra
from latentcache._util.progress import say
from latentcache.cli.app import SHIP, command
from latentcache.errors import UsageError

if TYPE_CHECKING:
    from latentcache.bundle.run.rollout import LoadedPolicy
    from latentcache.serving.server import PolicyServer


def _describe(result: dict[str, int]) -> Iterator[str]:
    yield f"Stopped after {text.count(result['requests'], 'request')}."


@command(_describe, SHIP)
def serve(
    bundle: Path,
    /,
    *,
    trust_code: bool = False,
    label: str | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    device: str = "auto",
    rename: list[str] | None = None,
    exec_n: int | None = None,
    ensemble: float | None = None,
    match_codec: bool = False,
    strict: bool = False,
    any_size: bool = False,
    any_range: bool = False,
    no_api_key: bool = False,
    max_connections: int = 16,
    max_message_mb: int = 64,
) -> object:
    """Serve a bundle's policy to robots, over openpi's WebSocket protocol.

    The robot needs only openpi's client. Each connection has its own episode. If the environment
    variable LATENTCACHE_API_KEY is set, clients must send that key. Stop the server with Ctrl-C.

    Args:
        bundle: The bundle's folder.
        trust_code: Confirm that the bundle's code may run. It is required.
        label: Which policy of a comparison set to serve.
        host: The address to listen on. The default, 127.0.0.1, serves only this machine. Any other
            needs LATENTCACHE_API_KEY or --no-api-key.
        port: The port to listen on. The default is 8000, and 0 takes any free one.
        device: The device to run on, such as cpu, cuda, cuda:1 or mps. The default is the fastest
            one that is present.
        rename: ROBOT=DATASET gives the dataset's name for one of the robot's names, and ROBOT=
            ignores that input. It can be repeated.
        exec_n: For a policy that must see every frame, how many actions of a chunk are sent before
            it is called again. The default is the bundle's.
        ensemble: Average the chunks with this coefficient of ACT's temporal ensemble, such as 0.01.
            Clients must then send every frame.
        match_codec: Pass frames through the video codec that training's frames went through.
        strict: Refuse a request that has a finding, such as a BGR camera, and send no action.
        any_size: Accept frames of another size than in training.
        any_range: Accept values that are far outside training's range.
        no_api_key: Serve other machines without a key. Anyone who reaches the port can then run
            the policy.
        max_connections: The most clients at a time. The default is 16.
        max_message_mb: The size of the largest request, in megabytes. The default is 64.

    Example:
        latentcache serve ship --trust-code
    """
    for module in ("msgpack", "websockets"):
        import_extra(module, "serve", "Serving", UsageError)
    from latentcache.bundle.run.load import load_policy
    from latentcache.bundle.run.runner import RunOptions
    from latentcache.serving.server import PolicyServer, ServerOptions

    server = PolicyServer(
        ServerOptions(
            host=host,
            port=port,
            no_api_key=no_api_key,
            max_connections=max_connections,
            max_message_mb=max_message_mb,
        ),
        RunOptions(
            any_size=any_size,
            any_range=any_range,
            exec_n=exec_n,
            ensemble=ensemble,
            rename=dict(map(_read_renaming, rename or ())),
            match_codec=match_codec,
            strict=strict,
        ),
    )
    folder = _policy_folder(bundle, label)
    if not trust_code:
        raise UsageError(
            f"Serving {bundle} runs the code in it. If you trust that, give --trust-code."
        )
    asyncio.run(_run(server, lambda: load_policy(folder, trust_code=True, device=device)))
    return {"requests": server.requests}


def _policy_folder(bundle: Path, label: str | None) -> Path:
    from latentcache.bundle.directory import BundleDir

    opened = BundleDir(bundle)
    labels = opened.labels()
    if label is None and len(labels) > 1:
        raise UsageError(f"{bundle} is a set. Give --label, with one of: {text.listing(labels)}.")
    return opened.path(text.resolve(label or labels[0], labels, "policy"))


def _read_renaming(pair: str) -> tuple[str, str | None]:
    name, equals, new = pair.partition("=")
    if not (name and equals):
        raise UsageError(f"--rename cannot be {pair!r}. Write ROBOT=DATASET, as in pixels=top.")
    return name, new or None


async def _run(server: "PolicyServer", load: Callable[[], "LoadedPolicy"]) -> None:
    listening = await server.start(load)
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, listening.close)
    host, port, *_ = next(iter(listening.sockets)).getsockname()
    say(f"Serving on ws://{f'[{host}]' if ':' in host else host}:{port}. Stop with Ctrl-C.")
    await listening.wait_closed()
