"""`latentcache serve`, on the loopback interface."""

import http.client
import json
import socket
import time

import msgpack
import numpy as np
import pytest
import torch
from websockets.exceptions import ConnectionClosed, InvalidStatus

import latentcache as lc
import shipping
from latentcache.bundle.policy import PolicyCaller
from served import Refused, array_entries, client, serving, serving_process

pytestmark = pytest.mark.filterwarnings("ignore::latentcache.LatentCacheWarning")
CHUNK = lc.Window("action", range(3), normalize="zscore")


def ship(tmp_path_factory, fields, **options):
    lab = shipping.Lab(tmp_path_factory.mktemp("served"))
    lab.prepare(fields | {"a": CHUNK}, list(fields))
    with shipping.replaying_in_this_process():
        lab.save(**options)
    lab.fields = fields
    return lab


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A policy that sees only the present frame."""
    return ship(tmp_path_factory, {"z": lc.Window("conv/top"), "s": lc.Window("state")})


@pytest.fixture(scope="module")
def with_history(tmp_path_factory):
    fields = {"z": lc.Window("conv/top", [-4, 0]), "p": lc.Window("action", [-1])}
    return ship(tmp_path_factory, fields, exec_n=2)


@pytest.fixture(scope="module")
def address(plain):
    with serving(plain.out, {"rename": {"images.pixels": "top", "battery": None}}) as address:
        yield address


def trained_chunk(lab, frame):
    """Return what the policy gives for the sampler's batch at a frame of the held-out episode."""
    batch = next(lab.val.samples(lab.fields, edges="pad").batches(16, shuffle=False))
    with torch.no_grad():
        chunk = lab.policy(*(batch[name] for name in lab.fields))[frame]
    return lab.samples.stats["a"].denormalize(chunk).numpy()


def status_of(address, path="/", **headers):
    connection = http.client.HTTPConnection(address)
    connection.request("GET", path, headers=headers)
    return connection.getresponse().status


def test_the_first_message_describes_the_inputs_and_a_reply_has_the_chunk(plain, address):
    seen = plain.observation(5)
    request = {"images": {"pixels": seen["top"]}, "state": seen["state"], "grip": seen["grip"]}

    with client(address) as robot:
        reply = robot.infer(request | {"prompt": "go", "battery": 0.5})

    assert robot.metadata["inputs"] == {
        "top": {"dtype": "uint8", "shape": [32, 48, 3]},
        "state": {"dtype": "float64", "shape": [3]},
    }
    assert (robot.metadata["history"], robot.metadata["every_frame"]) == ([0], False)
    np.testing.assert_allclose(reply["actions"], trained_chunk(plain, 5), rtol=1e-4)
    assert reply["policy_timing"]["infer_ms"] > 0
    assert status_of(address, "/healthz") == 200


def test_each_connection_has_its_own_history_and_gets_one_action_for_each_frame(with_history):
    lab = with_history
    runners = lab.load(), lab.load()

    with serving(lab.out) as address, client(address) as first, client(address) as second:
        assert (first.metadata["history"], first.metadata["every_frame"]) == ([-4, -1, 0], True)
        for frame in range(8):
            if frame == 5:
                assert second.infer({"reset": True}) == {}
                runners[1].reset()
            for robot, runner, at in zip(
                (first, second), runners, (frame, 15 - frame), strict=True
            ):
                actions = robot.infer(lab.observation(at))["actions"]
                assert actions.tolist() == [runner.step(lab.observation(at)).tolist()]


def test_a_stacked_history_gives_the_chunk_of_training(with_history):
    lab = with_history

    def history(frame, offsets=(-4, -1, 0)):
        return lab.observation(frame + np.array(offsets), ["top", "action"])

    with serving(lab.out) as address:
        with client(address) as robot:
            for frame in (9, 4, 15):
                actions = robot.infer(history(frame))["actions"]
                np.testing.assert_allclose(actions, trained_chunk(lab, frame), rtol=1e-4)
            with pytest.raises(Refused, match="mixed single frames and stacked"):
                robot.infer(lab.observation(3))
        with client(address) as robot, pytest.raises(Refused, match=r"offsets \[-4, -1, 0\]"):
            robot.infer(history(9, (-1, 0)))
        with client(address) as robot, pytest.raises(Refused, match="Add action to the history"):
            robot.infer({"top": history(9)["top"]})


def test_findings_reach_the_client_once_and_strict_sends_no_action(plain, address):
    black = plain.observation(2) | {"top": np.zeros((32, 48, 3), np.uint8)}

    with client(address) as robot:
        first, second = (robot.infer(black)["findings"] for _ in range(2))
    with serving(plain.out, {"strict": True}) as strict, client(strict) as robot:  # noqa: SIM117
        with pytest.raises(Refused, match="top"):
            robot.infer(black)

    assert ("top", "blank") in [(finding["input"], finding["cause"]) for finding in first]
    assert second == []


def state(**entries):
    return {"state": array_entries(np.ones(3)) | {k.encode(): v for k, v in entries.items()}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"side": 1}, "no camera or column 'side'. Use one of: state, top"),
        ({"top": np.zeros((3, 32, 48), np.uint8)}, r"of shape \[32, 48, 3\]"),
        ({"top": np.zeros((32, 48, 3))}, "Give uint8"),
        ({"state": np.full(3, np.nan)}, "NaN"),
        ({"state": "text"}, r"Give float64 \[3\]"),
        ({"prompt": 3}, "Give its text"),
        ({"reset": "yes"}, "true or false"),
        (state(dtype="|O"), "must hold numbers"),
        (state(dtype="nonsense"), "nonsense"),
        (state(shape=[10**9, 10**9]), "has 24 bytes"),
        (state(shape=[-1, -3]), "cannot be read"),
        ({"state": [{}] * 2000}, "more than 1,024"),
        (b"\xc1", "binary msgpack map"),
        (b"\xdd\xff\xff\xff\xff", "binary msgpack map"),
        (msgpack.packb([1]), "of type list"),
        ("{}", "is text"),
    ],
)
def test_a_bad_request_is_explained_and_disturbs_no_one(plain, address, change, message):
    with client(address) as other, client(address) as robot:
        with pytest.raises(Refused, match=message):
            if isinstance(change, dict):
                robot.infer(plain.observation(0) | change)
            else:
                robot.send(change)
        with pytest.raises(ConnectionClosed, match="1011"):
            robot.socket.recv()
        assert other.infer(plain.observation(0))["actions"].shape == (3, 2)


def test_the_size_of_a_message_and_the_number_of_clients_are_limited(plain):
    with serving(plain.out, max_connections=1) as address:
        with client(address) as robot:
            with pytest.raises(InvalidStatus, match="503"), client(address):
                pass
            with pytest.raises(ConnectionClosed, match="limit of 1000000 bytes"):
                robot.send(bytes(10**6 + 1))
        with client(address) as robot:
            assert "actions" in robot.infer(plain.observation(0))


def test_a_key_is_required_once_it_is_set_and_web_pages_are_refused(plain, monkeypatch):
    monkeypatch.setenv("LATENTCACHE_API_KEY", "secret")
    key = {"Authorization": "Api-Key secret"}

    with serving(plain.out) as address:
        assert status_of(address) == status_of(address, Authorization="Api-Key sécret") == 401
        assert status_of(address, "/healthz") == 200
        with pytest.raises(InvalidStatus, match="403"):  # noqa: SIM117
            with client(address, additional_headers=key, origin="http://127.0.0.1"):
                pass
        with client(address, additional_headers=key) as robot:
            assert "actions" in robot.infer(plain.observation(0))


def test_a_slow_policy_drops_no_client_that_expects_answers_to_pings(plain, address, monkeypatch):
    act = PolicyCaller.act
    monkeypatch.setattr(PolicyCaller, "act", lambda *args: time.sleep(1.2) or act(*args))

    with client(address, ping_interval=0.05, ping_timeout=0.8) as robot:
        assert "actions" in robot.infer(plain.observation(0))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--trust-code", "--host=0.0.0.0"], "LATENTCACHE_API_KEY, or give --no-api-key"),
        ([], "give --trust-code"),
        (["--trust-code", "--label=other"], "no policy 'other'"),
        (["--trust-code", "--rename=pixels"], "ROBOT=DATASET"),
        (["--trust-code", "--rename=pixels=side"], "no camera or column 'side'"),
        (["--trust-code"], "Give another --host or --port"),
    ],
)
def test_wrong_flags_are_refused_before_listening(plain, cli, monkeypatch, flags, message):
    monkeypatch.delenv("LATENTCACHE_API_KEY", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refused = cli("serve", plain.out, f"--port={taken.getsockname()[1]}", *flags)

    assert refused.code != 0 and message in refused.err


@pytest.mark.heavy
def test_the_command_serves_a_policy_by_label_until_it_is_stopped(plain):
    [label] = (row["label"] for row in json.loads((plain.out / "manifest.json").read_text()))

    with serving_process(plain.out, f"--label={label}") as (process, address):
        with client(address) as robot:
            robot.infer(plain.observation(0))
        process.terminate()

        assert (process.stdout.read(), process.wait()) == ("Stopped after 1 request.\n", 0)
