"""The arguments of `verify`, and what it and `status` import."""

import subprocess
import sys

import pytest
from omegaconf import OmegaConf

import latentcache as lc
from support import encode


def test_args_may_be_a_nested_hydra_config(dataset, cache, factory):
    args = {"cells": 4, "options": {"levels": [1, 2]}}
    encode(dataset, cache, factory, args=args)
    options = {"reencode": 1, "trust_code": True, "progress": False}

    same = lc.verify(cache, args=OmegaConf.create(args), **options)
    other = lc.verify(cache, args=OmegaConf.create({"options": {"levels": [1, 3]}}), **options)

    assert same.ok and same.reencoded and same == lc.verify(cache, args=args, **options)
    assert "is not the encoder that made 'blocks'" in other.problems[0]


@pytest.mark.heavy
def test_checksums_and_status_need_no_torch(dataset, cache, factory):
    encode(dataset, cache, factory)
    program = (
        "import sys, latentcache as lc\n"
        "assert lc.status(sys.argv[1]).ok and lc.verify(sys.argv[1], repair=True).ok\n"
        "assert 'torch' not in sys.modules"
    )

    subprocess.run([sys.executable, "-c", program, cache], check=True)
