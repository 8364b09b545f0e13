"""Stores on the loopback interface, and a proxy that counts and disturbs their requests."""

import http.client
import json
import logging
import os
import socket
import subprocess
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from hub import serving

PROGRAMS = Path(__file__).parents[1] / ".venv-stores/bin"
KEYS = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy-dummy"}


def s3_environment(url):
    """Return the variables with which an S3 client talks to this server alone, with dummy keys."""
    return KEYS | {
        "AWS_ENDPOINT_URL": url,
        "AWS_ENDPOINT_URL_S3": url,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
    }


def make_bucket(url, name):
    import boto3

    keys = {name.lower(): value for name, value in KEYS.items()}
    client = boto3.client("s3", endpoint_url=url, region_name="us-east-1", **keys)
    client.create_bucket(Bucket=name)
    return client


@contextmanager
def moto():
    """Run moto's S3 server, and yield its URL."""
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    application, lock = DomainDispatcherApplication(create_backend_app), threading.Lock()

    def one_at_a_time(*request):  # moto's conditional writes, and its reads, are not thread-safe.
        with lock:
            return list(application(*request))

    with serving(make_server("127.0.0.1", 0, one_at_a_time, threaded=True)) as server:
        yield f"http://127.0.0.1:{server.server_port}"


@contextmanager
def seaweedfs(folder):
    """Run SeaweedFS with its S3 server, which checks `KEYS`, and yield its URL."""
    credentials = dict(zip(("accessKey", "secretKey"), KEYS.values(), strict=True))
    identity = {"name": "test", "credentials": [credentials], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    services = "master", "volume", "filer", "s3"
    ports = _free_ports(f"{each}.port{kind}" for each in services for kind in ("", ".grpc"))
    words = [PROGRAMS / "weed", "server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    words += ["-s3.ip.bind=127.0.0.1"]
    words += ["-master.telemetry=false", "-s3", "-s3.config=s3.json", "-s3.port.iceberg=0"]
    words += ["-dir=.", "-volume.max=200", "-master.volumeSizeLimitMB=1024"]
    words += (f"-{name}={port}" for name, port in ports.items())
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(words, cwd=folder, stdout=log, stderr=log)
    try:
        for _ in range(600):
            assert server.poll() is None, (folder / "log").read_text()
            with suppress(OSError), socket.create_connection(("127.0.0.1", ports["s3.port"])):
                break
            time.sleep(0.1)
        yield f"http://127.0.0.1:{ports['s3.port']}"
    finally:
        server.kill()
        server.wait()


def _free_ports(names):
    sockets = {name: socket.create_server(("127.0.0.1", 0)) for name in names}
    ports = {name: each.getsockname()[1] for name, each in sockets.items()}
    for each in sockets.values():
        each.close()
    return ports


class Proxy(ThreadingHTTPServer):
    """Passes requests on to one server on the loopback interface.

    `fault(method, path)` is called for each. It returns None, or a status to answer with, or:
    "drop" to hang up at once, "lose" to pass the request on and hang up, "cut" to send half of the
    answer, and "flip" or "flip request" to change a byte.
    """

    request_queue_size = 64

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.url, self.port = f"http://127.0.0.1:{self.server_port}", int(target.rpartition(":")[2])
        self.fault = lambda method, path: None
        self.log = []
        """For each request: its method, its path, its headers, and the bytes of both bodies."""

    def moved(self):
        """Return the bytes that have passed since the last call."""
        log, self.log = self.log, []
        return sum(nbytes for *_, nbytes in log)

    def handle_error(self, *_):
        pass  # Clients are killed on purpose.


def _flip(content):
    middle = len(content) // 2
    return content and content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


class _Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        body = self.rfile.read(length := int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault(self.command, self.path)
        self.close_connection = isinstance(fault, str) or len(body) < length
        if fault == "drop" or len(body) < length:
            return
        if isinstance(fault, int):
            status, headers, answer = fault, {}, b""
        else:
            status, headers, answer = self.ask(_flip(body) if fault == "flip request" else body)
        self.server.log.append((self.command, self.path, str(self.headers), len(body + answer)))
        if fault == "lose":
            return
        self.send_response_only(status)
        for name, value in ({"content-length": len(answer)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(
            {"cut": answer[: len(answer) // 2], "flip": _flip(answer)}.get(fault, answer)
        )

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def ask(self, body):
        with closing(http.client.HTTPConnection("127.0.0.1", self.server.port)) as connection:
            headers = {name: value for name, value in self.headers.items() if name != "Expect"}
            connection.request(self.command, self.path, body or None, headers)
            answer = connection.getresponse()
            kept = {name.lower(): value for name, value in answer.getheaders()}
            for name in ("connection", "transfer-encoding"):
                kept.pop(name, None)
            return answer.status, kept, answer.read()

    def log_message(self, *_):
        pass
