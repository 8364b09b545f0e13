"""Runs `latentcache serve` on the loopback interface, and talks to it as openpi's client does."""

import asyncio
import re
import subprocess
import sys
import threading
from contextlib import contextmanager

import msgpack
import numpy as np
from websockets.sync.client import connect

from latentcache.bundle.run.load import load_policy
from latentcache.bundle.run.runner import RunOptions
from latentcache.serving.server import PolicyServer, ServerOptions

DEFAULTS = {"host": "127.0.0.1", "port": 0, "no_api_key": False}
DEFAULTS |= {"max_connections": 4, "max_message_mb": 1}


@contextmanager
def serving(bundle, run=None, **options):
    """Serve a bundle from a thread of this process, and yield the server's `HOST:PORT`."""
    server = PolicyServer(ServerOptions(**DEFAULTS | options), RunOptions(**run or {}))
    loop = asyncio.new_event_loop()
    start = server.start(lambda: load_policy(bundle, trust_code=True, device="cpu"))
    listening = loop.run_until_complete(start)
    thread = threading.Thread(target=loop.run_until_complete, args=(listening.wait_closed(),))
    thread.start()
    try:
        yield f"127.0.0.1:{listening.sockets[0].getsockname()[1]}"
    finally:
        loop.call_soon_threadsafe(listening.close)
        thread.join()
        loop.close()


@contextmanager
def serving_process(bundle, *flags):
    """Run the command itself, and yield its process and its `HOST:PORT`."""
    command = [sys.executable, "-m", "latentcache", "serve", bundle, "--trust-code", "--port=0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--device=cpu", *flags], **pipes) as process:
        try:
            line = process.stderr.readline()
            address = re.match(r"Serving on ws://(\S+)\. ", line)
            assert address, line
            yield process, address[1]
        finally:
            process.terminate()
            process.wait()


def array_entries(array):
    layout = {b"dtype": array.dtype.str, b"shape": array.shape}
    if isinstance(array, np.generic):
        return {b"__npgeneric__": True, b"data": array.item(), b"dtype": array.dtype.str}
    return {b"__ndarray__": True, b"data": array.tobytes(), **layout}


def _array(entries):
    if b"__ndarray__" not in entries:
        return entries
    return np.ndarray(entries[b"shape"], entries[b"dtype"], entries[b"data"])


class Refused(Exception):
    """The server answered with text."""


class Client:
    def __init__(self, socket):
        self.socket, self.metadata = socket, msgpack.unpackb(socket.recv())
        self.packer = msgpack.Packer(default=array_entries)

    def send(self, content):
        self.socket.send(content)
        if isinstance(reply := self.socket.recv(), str):
            raise Refused(reply)
        return msgpack.unpackb(reply, object_hook=_array)

    def infer(self, observation):
        return self.send(self.packer.pack(observation))


@contextmanager
def client(address, **options):
    with connect(f"ws://{address}", compression=None, proxy=None, **options) as socket:
        yield Client(socket)
