"""RLDS datasets, as Google's protobuf library writes their records."""

import contextlib
import random
import zlib

import numpy as np
import pytest

import builders
import latentcache as lc
from latentcache.sources import open_source
from rlds_files import example, group, image, record, tensor, write_rlds
from support import edit_json, encode, expected_stamps, flip_byte, stamps
from writers import jpeg

pytestmark = pytest.mark.filterwarnings("ignore:observation.depth is left", "ignore:Skipping")
MADE = builders.episodes(3, 5, 4, 2)
INTEGERS = [0, -1, 127, 128, -(2**63), 2**63 - 1]
STEPS = group(
    action=group(world_vector=tensor("float32", 2), open_gripper=tensor("bool")),
    observation=group(
        image=image(32, 48, 3),
        depth=image(32, 48, 1, dtype="uint16"),
        counters=tensor("int64", 2, 3),
        joints=tensor("float64", 2, encoding="zlib"),
        wrist=tensor("uint8", 32, 48, 3, encoding="bytes"),
        natural_language_instruction=tensor("string"),
    ),
)


def lists(made):
    steps = len(made.frames)
    joints = made.action.astype(np.float64) / 3
    return {
        "episode_metadata/file_path": [b"somewhere"],
        "steps/observation/image": list(map(jpeg, made.frames)),
        "steps/observation/wrist": [frame.tobytes() for frame in made.frames],
        "steps/observation/depth": [b""] * steps,
        "steps/observation/counters": INTEGERS * steps,
        "steps/observation/joints": [zlib.compress(row.tobytes()) for row in joints],
        "steps/observation/natural_language_instruction": [b"reach", *["größe".encode()] * 9][
            :steps
        ],
        "steps/action/world_vector": made.action.ravel().tolist(),
        "steps/action/open_gripper": [at % 2 for at in range(steps)],
    }


def write(root, records):
    metadata = group(file_path={"text": {}})
    splits = {"train": [records[:2], records[2:3]], "val": [records[3:]]}
    return write_rlds(root, STEPS, splits, episode_metadata=metadata)


@pytest.fixture(scope="module")
def records():
    return [record(example(lists(made))) for made in MADE]


@pytest.mark.parametrize("packed", [True, False])
def test_splits_cameras_nested_actions_and_language_are_read(tmp_path, cache, packed):
    write(tmp_path / "pick/1.0.0", [record(example(lists(made), packed)) for made in MADE])

    encode(tmp_path / "pick", cache)

    opened = lc.open(cache)
    assert stamps(cache, "blocks/image") == stamps(cache, "blocks/wrist") == expected_stamps(MADE)
    assert opened.splits == {"train": [0, 1, 2], "val": [3]}
    assert (opened.task(1), opened.task(1, frame=1), opened.fps) == ("reach", "größe", None)
    assert opened.read("action.world_vector", 1).tolist() == MADE[1].action.tolist()
    assert opened.read("action.open_gripper", 0).tolist() == [False, True, False]
    assert opened.read("observation.counters", 3).tolist() == [[INTEGERS[:3], INTEGERS[3:]]] * 2
    assert (opened.read("observation.joints", 2) == MADE[2].action.astype(np.float64) / 3).all()


@pytest.mark.parametrize(
    ("damage", "bad", "message"),
    [
        (lambda file: flip_byte(file, 3000), [0], "fails its checksum"),
        (lambda file: flip_byte(file, 2), [0, 1], "00000-of-00002 is damaged at byte 0"),
        (lambda file: file.write_bytes(file.read_bytes()[:-9]), [1], "is truncated"),
        (lambda file: file.write_bytes(b""), [0, 1], "ends early"),
        (lambda file: file.unlink(), [0, 1], "00000-of-00002 is missing"),
    ],
)
def test_damage_costs_only_its_own_episodes(tmp_path, cache, records, damage, bad, message):
    source = write(tmp_path / "pick", records)
    damage(source / "pick-train.tfrecord-00000-of-00002")

    with pytest.raises(lc.SourceError, match=f"(?s){message}.*Repair or fetch"):
        encode(source, cache)
    encode(source, cache, skip_bad=True)

    kept = {number: made.stamps for number, made in enumerate(MADE) if number not in bad}
    assert stamps(cache, "blocks/image") == kept


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("observation/image", lambda values: values[1:], "2 frames for 3 rows"),
        ("action/world_vector", lambda values: values[2:], "2 rows of action.world_vector"),
        ("action/world_vector", lambda values: values[1:], r"does not have the shape \[2\]"),
        ("action/world_vector", lambda values: [1] * 6, "another type than features.json"),
        ("observation/joints", lambda _: [zlib.compress(bytes(10**7))] * 3, "not have the shape"),
    ],
)
def test_values_that_do_not_fit_the_steps_are_named(tmp_path, cache, records, key, change, message):
    first = lists(MADE[0])
    first[f"steps/{key}"] = change(first[f"steps/{key}"])

    with pytest.raises(lc.SourceError, match=f"episode 0.*{message}"):
        encode(write(tmp_path / "pick", [record(example(first)), *records[1:]]), cache)


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ({"shardLengths": ["1", "1"]}, "more records than the 1"),
        ({"shardLengths": [str(10**12)]}, "the limit is"),
        ({"filepathTemplate": "../{SPLIT}"}, "Cannot read .*dataset_info.json"),
    ],
)
def test_a_wrong_description_is_refused(tmp_path, records, split, message):
    source = write(tmp_path / "pick", records)
    edit_json(source / "dataset_info.json", lambda info: info["splits"][0].update(split))

    with pytest.raises(lc.SourceError, match=message):
        open_source(source)


def test_any_record_with_a_valid_checksum_is_read_or_refused_with_our_own_error(tmp_path):
    steps = group(action=tensor("float32", 2), ids=tensor("int64"), task={"text": {}})
    values = {"steps/action": [0.5] * 4, "steps/ids": [300, -2], "steps/task": [b"push"] * 2}
    draw, records = random.Random(0), []
    for _ in range(1500):
        content = bytearray(example(values, packed=draw.random() < 0.5))
        for _ in range(draw.randint(1, 3)):
            at = draw.randrange(len(content))
            content[at : at + draw.randint(0, 2)] = draw.randbytes(draw.randint(0, 2))
        records.append(record(bytes(content)))
    source = open_source(write_rlds(tmp_path, steps, {"train": [records]}))

    read = []
    for episode in source.episodes:
        with contextlib.suppress(lc.SourceError):
            read.append({len(rows) for rows in source.rows(episode).columns.values()})

    assert 50 < len(read) < 1000
    assert all(len(lengths) == 1 for lengths in read)
