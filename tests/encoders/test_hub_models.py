"""Models that have been fetched only in part, from a Hub on loopback that is offline or failing."""

import json
import shutil
import threading

import pytest
from huggingface_hub import constants, hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

import latentcache as lc
from hub import NAME, Handler, Hub
from latentcache.encoders.defaults import fill_defaults
from latentcache.encoders.settings import Settings
from latentcache.encoders.spec import EncoderSpec
from support import DATA

PROCESSOR = "preprocessor_config.json"


class ModelHandler(Handler):
    """Serves the stand-in's repository as a model, or fails with the server's `status`."""

    def do_GET(self):
        hub, file = self.server, self.path.partition("/resolve/")[2].partition("/")[2]
        if hub.status:
            return self.answer(b"{}", hub.status, {})
        if file and file not in hub.commits[hub.main]:
            headers = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": hub.main}
            return self.answer(b"", 404, headers)
        self.path = self.path.replace("/models/", "/").replace(NAME, f"datasets/{NAME}")
        return super().do_GET()

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as server:
        server.RequestHandlerClass, server.status = ModelHandler, None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        for name, value in {
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "ENDPOINT": server.url,
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        yield server
        server.shutdown()


@pytest.fixture
def model(tmp_path):
    """A DINOv2 whose config says 32 pixels, and whose preprocessor says 16."""
    folder = shutil.copytree(DATA / "format-1/model", tmp_path / "model")
    (folder / PROCESSOR).write_text(json.dumps({"size": {"shortest_edge": 16}}))
    return folder


@pytest.fixture(params=["offline", 401, 503])
def lose_hub(request, hub, monkeypatch):
    if request.param == "offline":
        return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return lambda: setattr(hub, "status", request.param)


def default_size():
    return fill_defaults(Settings(), EncoderSpec.parse(NAME), resized=False).size


def fetch_as_transformers_does(*files):
    for file in files:
        hf_hub_download(NAME, file)


def test_a_preprocessor_that_was_never_fetched_is_not_taken_for_absent(hub, model, lose_hub):
    hub.push(model)
    fetch_as_transformers_does("config.json", "model.safetensors")
    lose_hub()

    with pytest.raises(lc.EncoderError, match=f"only in part.*{PROCESSOR}.*can be reached"):
        default_size()


def test_weights_that_were_never_fetched_are_not_taken_for_absent(hub, model, lose_hub):
    hub.push(model)
    fetch_as_transformers_does("config.json", PROCESSOR)
    lose_hub()

    with pytest.raises(lc.EncoderError, match="only in part.*safetensors"):
        default_size()


@pytest.mark.parametrize("has_processor", [True, False])
def test_a_model_that_was_used_once_needs_no_hub(has_processor, hub, model, monkeypatch):
    if not has_processor:
        (model / PROCESSOR).unlink()
    hub.push(model)
    expected = (16, 16) if has_processor else (32, 32)
    assert default_size() == expected

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    assert default_size() == expected


def test_a_preprocessor_is_absent_once_the_hub_has_said_so(hub, model, monkeypatch):
    (model / PROCESSOR).unlink()
    hub.push(model)
    with pytest.raises(EntryNotFoundError):
        fetch_as_transformers_does("config.json", "model.safetensors", PROCESSOR)

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    assert default_size() == (32, 32)
