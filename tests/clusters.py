"""Starts a real Ray cluster on 127.0.0.1, and keeps it off every other network.

If its dashboard or usage statistics are on, Ray contacts cloud providers' metadata addresses to
find out where it is running. `python tests/clusters.py COMMAND...` runs a command with usage
statistics off, and `cluster` switches the dashboard off. Where the system allows it, the command
also gets a network namespace that has only the loopback interface.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
from contextlib import contextmanager

_SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# The command gets its own PID namespace too, so that no process of Ray outlives it.
_UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
_SET_FLAGS, _UP = 0x8914, 1
_STORE = 80 << 20


def isolated(*command):
    """Return the command line that runs `command` through this file."""
    return [sys.executable, __file__, *map(str, command)]


@contextmanager
def cluster(*cores):
    """Run a cluster with one node for each number of cores given. The first is the head node."""
    assert _SETTINGS.items() <= os.environ.items(), "Run this through tests/clusters.py."
    from ray.cluster_utils import Cluster

    head = {"num_cpus": cores[0], "include_dashboard": False, "node_ip_address": "127.0.0.1"}
    nodes = Cluster(initialize_head=True, head_node_args=head | {"object_store_memory": _STORE})
    try:
        for count in cores[1:]:
            add_node(nodes, count)
        yield nodes
    finally:
        nodes.shutdown()


def add_node(nodes, cores):
    nodes.add_node(
        num_cpus=cores, object_store_memory=_STORE, node_ip_address="127.0.0.1", wait=False
    )


def _can_unshare():
    try:
        return subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


if __name__ == "__main__":
    command = sys.argv[1:]
    if command[0] == "--inside":
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
        command = command[1:]
    elif _can_unshare():
        command = [*_UNSHARE, *isolated("--inside", *command)]
    os.execvpe(command[0], command, os.environ | _SETTINGS)
