"""Runs one push or pull in a process that a test can kill."""

import os

import pytest

import latentcache as lc
from hub import point_client_at


def run(environment, server, name, *arguments):
    os.environ.clear()
    os.environ.update(environment)
    point_client_at(server, pytest.MonkeyPatch())
    getattr(lc, name)(*arguments, progress=False)
