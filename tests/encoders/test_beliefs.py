import json

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from PIL import Image

import builders
import latentcache as lc
import models
from builders import samples, write_labels
from support import encode, first_and_last, head


@pytest.fixture
def labels(tmp_path):
    return write_labels(tmp_path / "labels" / "train.json", samples(5))


def believe(labels, cache, model=first_and_last, **options):
    return encode(labels, cache, model, **{"name": "vlm"} | options)


def add_head(labels, cache, model=head, **options):
    return encode(labels, cache, model, **{"name": "tta", "parent": "vlm"} | options)


def seen_stamps(cache):
    opened = lc.open(cache)
    rows = (opened.read("vlm/images", n).reshape(2, 8, 8, 3) for n in opened.episodes)
    return [builders.read_stamps(pair) for pair in rows]


def pictures(stamps):
    return [Image.fromarray(frame) for frame in builders.stamped(stamps)]


@pytest.mark.parametrize("pool", ["last", "mean"])
def test_a_belief_in_a_padded_batch_equals_the_samples_alone(pool, tmp_path, cache, vlm):
    listed = samples(5)
    listed[1]["images"] = [7]
    labels = write_labels(tmp_path / "train.json", listed)

    believe(labels, cache, vlm, prompt="the {goal}", pool=pool, batch_size=8)

    for number, sample in enumerate(listed):
        prompt = f"the {sample['metadata']['goal']}"
        expected = models.belief(vlm, pictures(sample["images"]), prompt, pool)
        np.testing.assert_allclose(
            lc.open(cache).read("vlm/images", number)[0], expected, atol=1e-5
        )


@pytest.mark.slow
def test_real_smolvlm_matches_transformers_in_a_padded_batch(tmp_path, cache):
    name, listed = "HuggingFaceTB/SmolVLM-256M-Instruct", samples(4)[::3]
    labels = write_labels(
        tmp_path / "train.json", [s | {"images": s["images"][:1]} for s in listed]
    )

    believe(labels, cache, name, prompt="Goal: {goal}", batch_size=2)

    expected = models.belief(name, pictures([0]), "Goal: lift")
    np.testing.assert_allclose(lc.open(cache).read("vlm/images", 0)[0], expected, atol=2e-3)


@pytest.mark.parametrize("shape", ["array", "lines", "object", "renamed", "video"])
def test_label_files_of_every_shape_give_each_sample_its_images(shape, labels, cache):
    listed, options = json.loads(labels.read_text()), None
    if shape == "renamed":
        listed = [{"frame_paths": s["images"], "meta": s["metadata"]} for s in listed]
        options = {"images": "frame_paths", "metadata": "meta"}
    if shape == "video":
        builders.write_video(labels.with_name("run.mp4"), builders.stamped(range(9)))
        listed = [{"video": "run.mp4", "frames": [n, n + 1], "tta": n / 2} for n in range(5)]
    lines = "".join(f"{json.dumps(sample)}\r\n" for sample in listed)
    wrapped = {"version": 2, "classes": ["a"], "data": listed} if shape == "object" else listed
    labels.write_text("\ufeff" + (lines if shape == "lines" else json.dumps(wrapped)))

    believe(labels, cache, source_args=options)

    opened = lc.open(cache)
    assert seen_stamps(cache) == [[n, n + 1] for n in range(5)]
    assert (opened.labels(3)["tta"], opened.read("tta", 3).tolist()) == (1.5, [1.5])
    assert believe(labels, cache).encoded == 0 and lc.status(cache).ok


def test_reordering_or_an_unseen_label_encodes_nothing(labels, cache, vlm):
    believe(labels, cache, vlm, prompt="{goal}")
    before, listed = lc.open(cache), samples(5)[::-1]
    listed[0]["metadata"]["tta"] = 9.0
    write_labels(labels, listed)
    assert not lc.status(cache).ok

    result = believe(labels, cache, vlm, prompt="{goal}")

    after = lc.open(cache)
    assert (result.encoded, result.published, after.labels(0)["tta"]) == (0, True, 9.0)
    for number in range(5):
        assert (after.read("vlm/images", number) == before.read("vlm/images", 4 - number)).all()

    listed[1]["metadata"]["goal"] = "push"
    listed[2]["images"].reverse()
    write_labels(labels, listed)
    assert list(believe(labels, cache, vlm, prompt="{goal}").reasons) == [1, 2]
    assert lc.verify(cache, reencode=5, progress=False).ok


def test_an_own_model_is_keyed_by_all_metadata_unless_it_names_its_fields(labels, tmp_path):
    given = []

    def narrow(images, metadata):
        given.extend(metadata)
        return first_and_last(images, metadata)

    narrow.fields = ["goal"]
    for model in (first_and_last, narrow):
        believe(labels, tmp_path / model.__name__, model)
    listed = samples(5)
    listed[3]["metadata"]["tta"] = 9.0
    write_labels(labels, listed)

    assert list(believe(labels, tmp_path / "first_and_last").reasons) == [3]
    assert believe(labels, tmp_path / "narrow", narrow).encoded == 0
    assert {tuple(metadata) for metadata in given} == {("goal",)}


def test_a_model_adapted_to_renamed_labels_can_replace_the_old(labels, cache):
    believe(labels, cache, lambda _, labels: torch.tensor([[own["tta"]] for own in labels]))
    write_labels(labels, [s | {"metadata": {"time": 7.0}} for s in samples(5)])

    def adapted(_, labels):
        return torch.tensor([[own["time"]] for own in labels])

    with pytest.raises(lc.MismatchError, match="no longer takes the labels"):
        believe(labels, cache, adapted)
    with pytest.warns(lc.LatentCacheWarning, match="tta for samples 0-4 were withdrawn"):
        assert believe(labels, cache, adapted, replace=True).encoded == 5


def test_a_model_that_sees_its_batchs_padding_is_refused(labels, cache):
    def unmasked(images, labels):
        return first_and_last(images, labels) / len(images)

    with pytest.raises(lc.EncoderError, match="alone and in a batch"):
        believe(labels, cache, unmasked)


def test_a_new_head_reads_the_cached_beliefs_and_no_image(labels, cache, monkeypatch):
    believe(labels, cache)
    monkeypatch.setattr("latentcache.sources.labels.decode_image", None)

    add_head(labels, cache)

    opened = lc.open(cache)
    for number in range(5):
        expected = builders.block_means(builders.stamped([number])).sum()
        np.testing.assert_allclose(opened.read("tta/images/mean", number), [expected], rtol=1e-5)
    batch = next(iter(opened.samples({"z": lc.Window("vlm/images", [0])}).batches(5, seed=0)))
    assert batch["z"].shape == (5, 1, 384)


def test_a_head_follows_its_parent(labels, cache):
    believe(labels, cache)
    add_head(labels, cache)
    listed = samples(5)
    listed[2]["images"] = [8, 9]
    write_labels(labels, listed)

    with pytest.raises(lc.SourceError, match="sample 2: its rows in vlm/images are missing or out"):
        add_head(labels, cache)
    with pytest.warns(lc.LatentCacheWarning, match="tta/images for sample 2 were withdrawn"):
        believe(labels, cache)
    assert list(add_head(labels, cache).reasons) == [2]
    assert lc.verify(cache, reencode=5, name="tta", encoder=head).ok

    with pytest.warns(lc.LatentCacheWarning, match="tta/images is withdrawn, as its parent"):
        believe(labels, cache, lambda *given: first_and_last(*given) + 1, replace=True)
    assert lc.open(cache).keys() == ["tta", "vlm/images"]
    assert list(lc.status(cache).encoders) == ["vlm"]


def test_a_head_on_frames(dataset, cache):
    encode(dataset, cache)

    encode(dataset, cache, lambda rows: rows.flip(-1), name="bgr", parent="blocks/top")

    opened = lc.open(cache)
    assert (opened.read("bgr/top", 1) == opened.read("blocks/top", 1)[..., ::-1]).all()


def test_bad_samples_are_all_named_and_can_be_skipped(labels, cache, vlm):
    listed = json.loads(labels.read_text())
    del listed[1]["metadata"]["goal"]
    listed[3]["images"][0] = "images/gone.png"
    labels.write_text(json.dumps(listed))

    with pytest.raises(lc.SourceError) as refusal:
        believe(labels, cache, vlm, prompt="{goal}")

    assert "sample 1: it has no `goal`, which the prompt needs" in str(refusal.value)
    assert "sample 3: camera images: a file is missing (images/gone.png)" in str(refusal.value)
    with pytest.warns(lc.LatentCacheWarning, match="Skipping 2 bad samples"):
        believe(labels, cache, vlm, prompt="{goal}", skip_bad=True)
    assert lc.open(cache).episodes == [0, 2, 4]


def test_sources_and_encoders_of_different_kinds_are_refused(labels, dataset, cache, vlm, wan):
    with pytest.raises(lc.UsageError, match="holds episodes.*Name a label file"):
        believe(dataset, cache, vlm)
    with pytest.raises(lc.UsageError, match="holds samples.*vision-language model"):
        believe(labels, cache, wan)
    with pytest.raises(lc.NotFoundError, match="the cache has none"):
        add_head(labels, cache)
    with pytest.raises(lc.UsageError, match="no template"):
        believe(labels, cache, vlm, prompt="{goal")


def test_the_live_encoder_gives_a_sample_its_cached_belief(labels, cache, vlm):
    believe(labels, cache, vlm, prompt="{goal}")
    opened = lc.open(cache)

    live = opened.encoder("vlm")(builders.stamped([2, 3]), opened.labels(2))

    np.testing.assert_allclose(live, opened.read("vlm/images", 2)[0], atol=1e-5)


def test_the_live_encoder_takes_labels_from_hydra(labels, cache, vlm):
    believe(labels, cache, vlm, prompt="{goal}")
    live, images = lc.open(cache).encoder("vlm"), builders.stamped([2, 3])
    plain = {"goal": ["lift", {"cube": "red"}]}

    assert torch.equal(live(images, OmegaConf.create(plain)), live(images, plain))


def test_a_sample_pointed_at_absent_images_loses_its_belief(labels, cache):
    believe(labels, cache)
    listed = json.loads(labels.read_text())
    listed[2]["images"] = ["images/77.png", "images/78.png"]
    labels.write_text(json.dumps(listed))
    assert not lc.status(cache).ok

    with pytest.warns(lc.LatentCacheWarning):
        believe(labels, cache, skip_bad=True)

    assert lc.open(cache).episodes == [0, 1, 3, 4]


def test_a_sample_that_is_moved_and_relabelled_at_once_is_still_one_sample(labels, cache):
    believe(labels, cache)
    listed = samples(5)
    listed[1]["metadata"]["tta"] = 99.0
    write_labels(labels, listed[::-1])

    assert list(believe(labels, cache).reasons) == [3]
    assert lc.open(cache).episodes == list(range(5))


def test_other_source_args_cannot_outdate_another_encoder(labels, cache):
    listed = json.loads(labels.read_text())
    labels.write_text(json.dumps([s | {"wrist": s["images"][::-1]} for s in listed]))
    believe(labels, cache)

    with pytest.raises(lc.MismatchError, match="would outdate vlm/images"):
        believe(labels, cache, name="wrist", source_args={"images": "wrist"})


def test_a_head_needs_no_images_and_never_outlasts_an_ancestor(labels, cache):
    believe(labels, cache)
    (labels.parent / "images").rename(labels.parent / "away")
    add_head(labels, cache, lambda rows: rows + 1, name="middle")
    add_head(labels, cache, parent="middle")
    assert lc.open(cache).read("tta/images/mean", 4).shape == (1,)
    with pytest.raises(lc.NotFoundError, match="a name of its own"):
        add_head(labels, cache, name="vlm", parent="middle", replace=True)
    (labels.parent / "away").rename(labels.parent / "images")
    lc.drop(cache, "middle")

    with pytest.warns(lc.LatentCacheWarning, match="tta/images is withdrawn"):
        believe(labels, cache, lambda *given: -first_and_last(*given), replace=True)


def test_the_sample_that_a_model_fails_on_is_named(labels, cache, vlm):
    listed = samples(5)
    listed[3]["metadata"]["goal"] = "<image> lift"
    write_labels(labels, listed)

    with pytest.raises(lc.EncoderError, match="On sample 3: "):
        believe(labels, cache, vlm, prompt="{goal}")


def test_live_samples_are_given_just_the_metadata_as_cached_ones_were(labels, cache):
    write_labels(labels, [sample | {"id": n} for n, sample in enumerate(samples(5))])

    def count(_, metadata):
        return torch.tensor([[float(len(own))] for own in metadata])

    believe(labels, cache, count)
    opened = lc.open(cache)

    live = opened.encoder("vlm", encoder=count)(builders.stamped([2, 3]), opened.labels(2))
    assert live.tolist() == opened.read("vlm/images", 2)[0].tolist() == [2]
