from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

import builders
import latentcache as lc
import models
from builders import episode, write_lerobot
from support import encode, encode_wan

TEXTS = ["Push the red cube", "open the drawer then lift it"]


@pytest.fixture
def source(tmp_path):
    return write_lerobot(tmp_path / "data", [episode(n, 2, task=TEXTS[n % 2]) for n in range(4)])


def lengths(texts):
    return [torch.full((1 + len(text.split()), 2), float(len(text))) for text in texts]


def test_each_distinct_text_is_encoded_and_stored_once(tmp_path, cache):
    made = [episode(n, 2, task=TEXTS[n % 2]) for n in range(100)]
    source, seen = builders.write_hdf5(tmp_path / "data.h5", made), []

    result = encode(source, cache, lambda t: seen.extend(t) or lengths(t), kind="texts", name="t")

    opened = lc.open(cache)
    assert [text for text in seen if text in ("", *TEXTS)] == ["", *TEXTS]
    assert (result.texts, lc.status(cache).streams["t/task"]["rows"]) == (3, 1 + 5 + 7)
    assert opened.read("t/task", 99).tolist() == [[28, 28]] * 7
    assert opened.read_text("t/task", "").tolist() == [[0, 0]]
    with pytest.raises(lc.NotFoundError, match="no rows for 'wave'"):
        opened.read_text("t/task", "wave")


def test_the_size_of_texts_is_stated_in_advance_and_must_fit(tmp_path, cache, wan, monkeypatch):
    made = [episode(n, 2, task=TEXTS[n % 2]) for n in range(100)]
    source, tower = builders.write_hdf5(tmp_path / "data.h5", made), wan / "text_encoder"

    planned = encode(source, cache, tower, dry_run=True)

    actions = 100 * 2 * 2 * 4
    assert (planned.texts, planned.new_bytes) == (3, (1 + 5 + 7) * 32 * 2 + actions)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=planned.new_bytes))
    with pytest.raises(lc.CacheError, match="of disk space"):
        encode(source, cache, tower)
    assert not cache.exists()


@pytest.mark.parametrize("padding", ["zero", "model"])
def test_wan_texts_match_umt5_under_either_padding(padding, source, cache, wan):
    encode_wan(source, cache, wan, text_padding=padding, dtype="float32")

    for text in ("", *TEXTS):
        rows = lc.open(cache).read_text("wan/task", text)
        assert len(rows) == (512 if padding == "model" else len(text.split()) + 1)
        expected = models.wan_text(wan, text, zero=padding == "zero")
        np.testing.assert_allclose(rows, expected[: len(rows)], atol=2e-5)
    with pytest.raises(lc.MismatchError, match="text_padding"):
        other = {"zero": "model", "model": "zero"}[padding]
        encode_wan(source, cache, wan, text_padding=other, dtype="float32")


def test_wan_prompts_are_cleaned_as_its_pipeline_does(tmp_path, cache, wan):
    source = write_lerobot(tmp_path / "data", [episode(0, 2, task=" push &amp;amp;\n lift ")])

    encode_wan(source, cache, wan, dtype="float32")

    expected = models.wan_text(wan, "push & lift")[:4]
    np.testing.assert_allclose(lc.open(cache).read("wan/task", 0), expected, atol=2e-5)


@pytest.mark.heavy
def test_real_t5_matches_transformers(source, cache):
    name = "google-t5/t5-small"

    lc.encode(source, cache, name, progress=False)

    tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXTS[0], return_tensors="pt")
    with torch.no_grad():
        expected = transformers.T5EncoderModel.from_pretrained(name)(**tokens).last_hidden_state[0]
    rows = lc.open(cache).read("t5-small/task", 0)
    assert rows.dtype.name == "bfloat16"
    np.testing.assert_allclose(rows.astype(np.float32), expected, rtol=2**-8, atol=1e-5)


@pytest.mark.heavy
@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
@pytest.mark.parametrize("pool", ["tokens", "cls"])
def test_the_text_tower_of_a_two_tower_model(family, pool, source, cache, tmp_path):
    narrow = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    narrow["num_attention_heads"] = 2
    ids = {"vocab_size": 32, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 1}
    config = getattr(transformers, f"{family}Config")(
        text_config=narrow | ids | {"max_position_embeddings": 12},
        vision_config=narrow | {"image_size": 16, "patch_size": 8},
    )
    model = getattr(transformers, f"{family}Model")(config).eval()
    model.save_pretrained(tmp_path / "tower")
    models.tokenizer().save_pretrained(tmp_path / "tower")

    encode(source, cache, tmp_path / "tower", kind="texts", pool=pool, dtype="float32")

    padding = {"padding": "max_length", "max_length": 12} if family == "Siglip" else {}
    tokens = models.tokenizer()(TEXTS[0], return_tensors="pt", **padding)
    with torch.no_grad():
        output = model.text_model(tokens.input_ids)
    expected = output.pooler_output if pool == "cls" else output.last_hidden_state[0, :5]
    np.testing.assert_allclose(lc.open(cache).read("blocks/task", 0), expected, atol=1e-5)


def test_a_text_cut_at_the_limit_is_a_warning(source, cache, wan):
    with pytest.warns(
        lc.LatentCacheWarning, match="5 tokens.*\n  episodes 1, 3: 'open the.* has 7"
    ):
        encode(source, cache, wan / "text_encoder", max_tokens=5)

    assert len(lc.open(cache).read("blocks/task", 1)) == 5


def test_a_new_text_makes_another_encoders_text_stream_partial(source, cache):
    encode(source, cache, lengths, kind="texts", name="t")
    write_lerobot(source, [episode(n, 2, task="wave" if n == 2 else TEXTS[0]) for n in range(4)])

    with pytest.warns(lc.LatentCacheWarning, match="t/task for episode 2 were withdrawn"):
        encode(source, cache)

    with pytest.raises(lc.NotFoundError, match="partial"):
        lc.open(cache).read("t/task", 2)
    assert len(lc.open(cache).read("t/task", 3)) == 5
    assert encode(source, cache, lengths, kind="texts", name="t").texts == 1
    assert lc.status(cache).ok and lc.verify(cache, reencode=4, name="t", encoder=lengths).ok


def test_an_edited_text_encoder_is_caught(source, cache):
    encode(source, cache, lengths, kind="texts")

    with pytest.raises(lc.MismatchError, match="canary"):
        encode(source, cache, lambda texts: lengths([t.strip() for t in texts]), kind="texts")


def test_a_dataset_without_texts_is_refused(tmp_path, cache):
    source = builders.write_frames_npy(tmp_path / "data", builders.episodes(3, 3))

    with pytest.raises(lc.SourceError, match="no task texts"):
        encode(source, cache, lengths, kind="texts")
