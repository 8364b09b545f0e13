"""The WebSocket server, which decides who may connect, and runs the policy on one thread."""

import asyncio
import hmac
import ipaddress
import logging
import os
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, TypeVar

from websockets.asyncio.server import Server, ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.http11 import Request, Response
from websockets.protocol import State

from latentcache._util import text
from latentcache.bundle.run.rollout import LoadedPolicy
from latentcache.bundle.run.runner import RunOptions
from latentcache.errors import LatentCacheError, UsageError, require_whole, warn
from latentcache.serving import messages
from latentcache.serving.session import Session

API_KEY_VARIABLE = "LATENTCACHE_API_KEY"

_log = logging.getLogger(__name__)
_T = TypeVar("_T")


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """Where the server listens, and whom it serves. `latentcache serve --help` explains each."""

    host: str
    port: int
    no_api_key: bool
    max_connections: int
    max_message_mb: int

    def __post_init__(self) -> None:
        require_whole(1, max_connections=self.max_connections, max_message_mb=self.max_message_mb)
        if not 0 <= self.port < 2**16:
            raise UsageError(f"--port cannot be {self.port}. Give a number from 0 to 65535.")


class PolicyServer:
    """Serves one policy. `requests` counts those that were answered with a reply."""

    def __init__(self, options: ServerOptions, run_options: RunOptions) -> None:
        self._options, self._run_options = options, run_options
        self._api_key = os.environ.get(API_KEY_VARIABLE, "")
        # The event loop stays free to answer pings, however long the policy takes.
        self._policy_thread = ThreadPoolExecutor(1, "latentcache-policy")
        self._admitted: list[ServerConnection] = []
        self.requests = 0

    async def start(self, load: Callable[[], LoadedPolicy]) -> Server:
        """Call `load`, which also warms the policy up, and only then start to listen."""
        options = self._options
        try:
            self._require_key_beyond_this_machine()
            # Libraries keep their warmed-up state for each thread.
            self._loaded = await self._on_policy_thread(load)
            await self._on_policy_thread(Session, self._loaded, self._run_options)
            return await serve(
                self._converse,
                options.host,
                options.port,
                process_request=self._admit,
                compression=None,
                max_size=options.max_message_mb * 10**6,
                max_queue=1,
                ping_timeout=None,  # A robot that is busy between two requests answers no ping.
                close_timeout=1,
            )
        except (OSError, UnicodeError) as error:
            raise UsageError(
                f"Cannot listen on {options.host}, port {options.port} ({error}). Give another "
                "--host or --port."
            ) from error

    def _require_key_beyond_this_machine(self) -> None:
        host = self._options.host
        found = socket.getaddrinfo(host or None, 0, flags=socket.AI_PASSIVE)
        is_local = all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)
        if not (is_local or self._api_key or self._options.no_api_key):
            raise UsageError(
                f"With --host {host}, other machines could run this policy. Set a key in the "
                f"environment variable {API_KEY_VARIABLE}, or give --no-api-key."
            )

    def _admit(self, connection: ServerConnection, request: Request) -> Response | None:
        """Return the answer to a health check or to a refused request, or None to go on."""
        if "Origin" in request.headers:  # Browsers always send it, and robots' clients do not.
            return connection.respond(HTTPStatus.FORBIDDEN, "Web pages may not connect.\n")
        if request.path == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        given = ",".join(request.headers.get_all("Authorization"))
        if self._api_key and not hmac.compare_digest(
            os.fsencode(given), os.fsencode(f"Api-Key {self._api_key}")
        ):
            advice = "Send the header `Authorization: Api-Key KEY`.\n"
            return connection.respond(HTTPStatus.UNAUTHORIZED, advice)
        self._admitted = [each for each in self._admitted if each.state is not State.CLOSED]
        if len(self._admitted) >= self._options.max_connections:
            advice = "Too many clients are connected. Close one, or raise --max-connections.\n"
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, advice)
        self._admitted.append(connection)
        return None

    async def _converse(self, connection: ServerConnection) -> None:
        _log.info("A client has connected from %s.", connection.remote_address[0])
        with suppress(ConnectionClosed):
            session = await self._on_policy_thread(Session, self._loaded, self._run_options)
            await connection.send(messages.pack(session.metadata()))
            async for request in connection:
                try:
                    reply = await self._on_policy_thread(session.answer, request)
                except Exception as error:
                    await _refuse(connection, error)
                    return
                self.requests += 1
                await connection.send(reply)

    async def _on_policy_thread(self, function: Callable[..., _T], *args: Any) -> _T:
        return await asyncio.wrap_future(self._policy_thread.submit(function, *args))


async def _refuse(connection: ServerConnection, error: Exception) -> None:
    """Send an error as openpi's protocol has it: as text, and then by closing the connection."""
    is_ours = isinstance(error, LatentCacheError)
    message = str(error) if is_ours else f"{type(error).__name__}: {text.first_line(error)}"
    message = text.printable(text.shorten(message, 2000))
    warn(f"A request from {connection.remote_address[0]} was refused: {message}")
    await connection.send(message)
    await connection.close(CloseCode.INTERNAL_ERROR, "The request was refused.")
