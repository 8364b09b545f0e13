"""The stores that the tests push to. Each is behind a `Proxy`, unless it is a folder."""

import functools
import itertools
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

import builders
import stores
from builders import TOP, WRIST
from hub import NAME, Hub, point_client_at, serving
from support import encode

SERVERS = ["s3", "hub", pytest.param("seaweedfs", marks=pytest.mark.peers)]
_buckets = (f"bucket-{number}" for number in itertools.count())


@functools.cache
def _shared_loader(path):
    """Without this, each client takes longer to read boto3's data files than to do its work."""
    from botocore.loaders import create_loader

    return create_loader(path)


def pytest_generate_tests(metafunc):
    """`any_store` is each kind of store in turn, and `server` each that has requests."""
    for name, kinds in {"any_store": ["folder", *SERVERS], "server": SERVERS}.items():
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, kinds, indirect=True)


@pytest.fixture(autouse=True)
def _own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("LATENTCACHE_HOME", str(tmp_path / "home of mirrors"))


@pytest.fixture(scope="session")
def s3_url():
    with stores.moto() as url:
        yield url


@pytest.fixture(scope="session")
def seaweedfs_url(tmp_path_factory):
    with stores.seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as url:
        yield url


@pytest.fixture
def make_store(request, tmp_path, monkeypatch):
    """A function that gives an empty store of a kind, with its `url` and its `proxy`."""
    import botocore.endpoint
    import botocore.session
    from huggingface_hub.utils import _http

    for module in (botocore.endpoint, _http):  # The libraries retry without waiting.
        monkeypatch.setattr(module, "time", SimpleNamespace(**vars(time) | {"sleep": float}))
    monkeypatch.setattr(botocore.session, "create_loader", _shared_loader)

    def make(kind):
        if kind == "folder":
            return SimpleNamespace(kind=kind, url=(tmp_path / "a store").as_uri(), proxy=None)
        if kind == "hub":
            hub = servers.enter_context(serving(Hub()))
            proxy = servers.enter_context(serving(stores.Proxy(hub.url)))
            point_client_at(proxy.url, monkeypatch)
            return SimpleNamespace(kind=kind, url=f"hf://{NAME}", proxy=proxy, hub=hub)
        target, bucket = request.getfixturevalue(f"{kind}_url"), next(_buckets)
        proxy = servers.enter_context(serving(stores.Proxy(target)))
        for name, value in stores.s3_environment(proxy.url).items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("AWS_PROFILE", raising=False)
        client = stores.make_bucket(target, bucket)
        url = f"s3://{bucket}/my caches/pick"
        return SimpleNamespace(kind=kind, url=url, proxy=proxy, client=client, bucket=bucket)

    with ExitStack() as servers:
        yield make


@pytest.fixture
def any_store(request, make_store):
    return make_store(request.param)


@pytest.fixture
def server(request, make_store):
    return make_store(request.param)


@pytest.fixture
def url(make_store):
    """A store in a folder, for what is the same with every store."""
    return make_store("folder").url


@pytest.fixture
def record(tmp_path):
    """A function that writes the dataset anew with these episodes, and encodes it into a cache."""

    def write_and_encode(cache, episodes, /, **options):
        root = tmp_path / f"data-{next(count)}"
        encode(builders.write_lerobot(root, episodes, cameras=(TOP, WRIST)), cache, **options)
        return root

    count = itertools.count()
    return write_and_encode
