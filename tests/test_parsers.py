"""Seeded properties of the parsers written here: right on good input, and clear on any other."""

import contextlib
import json
import shutil
from fnmatch import fnmatchcase

import numpy as np
import pytest
import safetensors.numpy
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import builders
import latentcache as lc
from latentcache._util import text
from latentcache.bundle import checksums
from latentcache.bundle.sets import set_file, yaml_files
from latentcache.cli.maintenance import _days
from latentcache.encoders import prompts
from latentcache.encoders.settings import parse_sizes, write_sizes
from latentcache.encoders.spec import read_value, write_value
from latentcache.pipeline.partitions import Partition
from latentcache.scan.selection import Selection
from latentcache.sources import Episode, names, open_source
from latentcache.sources.folders.patterns import compile_pattern, find_layout
from latentcache.sources.hub import HubAddress
from latentcache.sources.io.json_files import read_lines
from latentcache.sources.lerobot import templates
from latentcache.store.tensorfile import TensorFile
from support import encode

quick = settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
NAMES = st.text("abxy_", min_size=1, max_size=4)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text(max_size=8)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=5,
)
PIECES = [*"{}[]$:,./\\*=@!-x01 \n\0é²", "..", "hf://", "03d", "episode", "frame", "a", "{a}"]
SOUP = st.lists(st.sampled_from(PIECES), max_size=10).map("".join)
EDITS = st.tuples(st.integers(0, 999), VALUES | SOUP | st.just(float("nan")))


def saved(content, encoding, ending):
    return content.replace("\n", ending).encode(encoding)


SAVING = st.tuples(
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "\r", " \r\n\r\n"]),
)


def edited(tree, place, value):
    """A copy of a JSON tree, with another value at one of its places."""
    tree = json.loads(json.dumps(tree))
    nodes, places = [tree], []
    for node in nodes:
        keys = list(node) if isinstance(node, dict) else range(len(node))
        places += [(node, key) for key in keys]
        nodes += [node[key] for key in keys if isinstance(node[key], dict | list)]
    node, key = places[place % len(places)]
    node[key] = value
    return tree


@pytest.mark.heavy
@pytest.mark.parametrize(
    "parse",
    [
        Selection.parse,
        parse_sizes,
        Partition.parse,
        HubAddress.parse,
        compile_pattern,
        _days,
        lambda written: prompts.render(written, {"a": 1.5, "x": {"a": "b"}}),
        lambda written: yaml_files.resolve(written, {"a": ["${x}"], "x": 1}),
    ],
)
@settings(max_examples=200)
@given(written=SOUP)
def test_any_text_is_parsed_or_refused_with_a_remedy(parse, written):
    try:
        parse(written)
    except lc.LatentCacheError as error:
        assert str(error).endswith(".") or isinstance(error, lc.SourceError)


@given(
    st.sets(st.integers(0, 29)),
    st.lists(st.tuples(*[st.none() | st.integers(0, 40)] * 2), max_size=3),
)
def test_a_selection_takes_what_pythons_slices_would(numbers, slices):
    every, numbers = list(range(30)), numbers | {0}
    terms = [*map(str, numbers), *(f"{a}:{b}".replace("None", "") for a, b in slices)]

    selection = Selection.parse(", ".join(terms))

    expected = sorted(numbers.union(*(every[a:b] for a, b in slices)))
    assert [e.number for e in selection.pick([Episode(n, "", 1) for n in every])] == expected
    assert Selection.parse(str(selection)) == selection


@pytest.mark.heavy
@given(
    st.dictionaries(st.just("") | NAMES, st.tuples(*[st.integers(1, 9999)] * 2), min_size=1), VALUES
)
def test_sizes_and_arguments_read_back_as_they_were_written(sizes, value):
    assert parse_sizes(write_sizes(sizes)) == sizes
    assert read_value(write_value(value)) == value


@given(
    st.lists(st.sampled_from(["a", "-", "é/", "[1]", "{n}", "{n:03d}", "{n:4}", "{key}"])),
    st.integers(0, 10**7),
    NAMES,
)
def test_a_template_is_filled_as_format_would_and_its_glob_matches(pieces, number, key):
    template = "".join(pieces)

    filled = templates.fill(template, {"n": number, "key": key})

    assert filled == template.format(n=number, key=key)
    assert fnmatchcase(filled, templates.as_glob(template, {"key": key}))


@settings(max_examples=300)
@given(SOUP, SOUP)
def test_no_template_or_value_leads_outside(tmp_path_factory, template, value):
    root = tmp_path_factory.getbasetemp()
    with contextlib.suppress(templates.BadTemplate):
        assert (
            (root / templates.fill(template, {"a": value, "x": 1})).resolve().is_relative_to(root)
        )


@given(st.text(max_size=5), st.text(max_size=5), st.floats(-1e3, 1e3))
def test_a_prompt_is_filled_as_format_would(literal, goal, speed):
    template = literal.replace("{", "{{").replace("}", "}}") + "{goal} at {speed:.1f}"
    labels = {"goal": goal, "speed": speed}

    assert prompts.render(template, labels) == template.format(**labels)


@given(
    st.sets(st.integers(0, 10**6), min_size=2, max_size=6),
    st.integers(0, 7),
    st.sampled_from(["ep", "demo_", "run 2-"]),
)
def test_numbered_files_are_ordered_and_numbered_by_value(tmp_path_factory, numbers, pad, prefix):
    listed = {f"{prefix}{number:0{pad}d}": number for number in numbers}
    files = [f"{name}/cam1/img_{number:0{pad}d}.png" for name, number in listed.items()]

    ordered = names.in_natural_order(listed)

    assert [listed[name] for name in ordered] == names.episode_numbers(ordered) == sorted(numbers)
    for pattern in (None, "{episode}/{camera}/*_{frame}.png"):
        found = find_layout(tmp_path_factory.getbasetemp(), files, pattern).files
        assert [file[:3] for file in found] == [(name, "cam1", n) for name, n in listed.items()]


@given(NAMES, NAMES, st.none() | NAMES, st.lists(NAMES, max_size=2))
def test_an_address_reads_back(owner, name, revision, inside):
    address = HubAddress(f"{owner}/{name}", revision, "/".join(inside))

    assert HubAddress.parse(str(address)) == address


@quick
@given(st.lists(st.dictionaries(NAMES, VALUES, max_size=2), max_size=4), SAVING)
def test_json_lines_read_the_same_however_they_were_saved(tmp_path, rows, saving):
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    (tmp_path / "rows.jsonl").write_bytes(saved(lines, *saving))

    assert [row for _, row in read_lines(tmp_path / "rows.jsonl")] == rows


@pytest.mark.heavy
@quick
@given(
    st.lists(st.text(max_size=6), min_size=1, max_size=3),
    SAVING,
    st.sampled_from(["list", "lines", "object"]),
)
def test_label_files_read_the_same_however_they_were_saved(tmp_path, goals, saving, shape):
    samples = [{"images": ["画像\\0.png"], "metadata": {"goal": goal}} for goal in goals]
    documents = {"list": [samples], "lines": samples, "object": [{"samples": samples}]}[shape]
    indent = None if shape == "lines" else 1
    content = "".join(json.dumps(d, ensure_ascii=False, indent=indent) + "\n" for d in documents)
    (tmp_path / "train.json").write_bytes(saved(content, *saving))

    source = open_source(tmp_path / "train.json")

    assert [source.rows(episode).labels["goal"] for episode in source.episodes] == goals
    assert source.locate(source.episodes[0], "images").files == (tmp_path / "画像/0.png",)


@quick
@given(st.dictionaries(NAMES, VALUES.filter(lambda v: "${" not in str(v)), min_size=1), SAVING)
def test_yaml_reads_the_same_however_it_was_saved_and_references_find_it(tmp_path, config, saving):
    content = yaml.safe_dump(
        {key: [value] for key, value in config.items()}, width=9999, default_style='"'
    )
    (tmp_path / "set.yaml").write_bytes(saved(content, *saving))

    found, _ = yaml_files.read_yaml(tmp_path / "set.yaml")

    assert {key: yaml_files.resolve(f"${{{key}[0]}}", found) for key in config} == config


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["meta/info.json", "meta/episodes.jsonl", "train.json"])
def test_any_edit_to_a_description_is_read_or_explained(name, tmp_path):
    root = builders.write_lerobot(tmp_path, [builders.episode(0, 2, segments=[(0, 2, "a")])])
    builders.write_labels(root / "train.json", builders.samples(1))
    original, source = json.loads((root / name).read_text()), root if "/" in name else root / name

    @settings(max_examples=120)
    @given(EDITS)
    def check(edit):
        (root / name).write_text(json.dumps(edited(original, *edit)))
        try:
            messages = lc.inspect(source, progress=False).problems
        except lc.SourceError as error:
            messages = [str(error)]
        assert not any(
            f"({kind}Error" in str(messages) for kind in ("Type", "Key", "Attribute", "Value")
        )

    check()


@quick
@given(EDITS)
def test_any_edit_to_a_set_file_is_read_or_explained(tmp_path, edit):
    (tmp_path / "snapshot.pt").touch()
    run = {"path": str(tmp_path), "views": ["top"], "encode": {"size": 8}, "val": [1]}
    content = {"version": 1, "build": "a.py:B", "encoder": "e", "dataset": "d", "runs": {"a": run}}
    (tmp_path / "set.yaml").write_text(json.dumps(edited(content, *edit)))

    with contextlib.chdir(tmp_path), contextlib.suppress(lc.UsageError, lc.BundleError):
        assert set_file.read_set(tmp_path / "set.yaml", None).runs[0].config.views


def test_any_edit_to_a_manifest_opens_or_is_called_damage(source, cache):
    encode(source, cache, episodes=0)
    [file] = cache.glob("versions/*.json")
    file.chmod(0o644)
    original, rows = json.loads(file.read_text()), lc.open(cache).read("blocks/top", 0)

    @settings(max_examples=200)
    @given(EDITS)
    def check(edit):
        file.write_text(json.dumps(edited(original, *edit)))
        with contextlib.suppress(lc.CacheError, lc.NotFoundError):
            np.testing.assert_array_equal(lc.open(cache).read("blocks/top", 0), rows)

    check()


@quick
@given(
    st.dictionaries(NAMES, st.lists(st.integers(1, 3), max_size=3), min_size=1),
    st.integers(0, 9999),
)
def test_tensor_files_read_as_safetensors_wrote_them_and_never_when_cut(tmp_path, shapes, cut):
    tensors = {n: np.arange(np.prod(s), dtype="f4").reshape(s) for n, s in shapes.items()}
    (file := tmp_path / "tensors").write_bytes(content := safetensors.numpy.save(tensors))

    np.testing.assert_equal({name: TensorFile(file).read(name) for name in shapes}, tensors)
    file.write_bytes(content[: cut % len(content)])
    with pytest.raises(ValueError, match="cut short|should have"):
        TensorFile(file)


@quick
@given(SOUP)
def test_a_line_added_to_checksums_is_reported_or_refused(tmp_path, name):
    shutil.rmtree(root := tmp_path / "bundle", ignore_errors=True)
    root.mkdir()
    (root / "a").write_text("content")
    checksums.write_checksums(root)
    with (root / checksums.CHECKSUMS).open("a") as file:
        file.write(f"{'0' * 64}  {name}\n")

    with contextlib.suppress(lc.BundleError):
        assert checksums.audit(root).faults()


@given(st.sets(st.integers(0, 60), min_size=1))
def test_spans_name_exactly_their_numbers(numbers):
    ends = [list(map(int, run.split("-"))) for run in text.spans(numbers).split(", ")]

    assert {number for run in ends for number in range(run[0], run[-1] + 1)} == numbers
