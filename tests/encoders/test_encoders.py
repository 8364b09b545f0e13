import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import builders
import latentcache as lc
from support import Counting, blocks, encode, expected_stamps, needs_cuda, stamps

NOISE = np.random.default_rng(0).integers(0, 256, (1, 3, 40, 80, 3), np.uint8)


@pytest.fixture
def noise(tmp_path):
    (tmp_path / "noise").mkdir()
    np.save(tmp_path / "noise/frames.npy", NOISE)
    return tmp_path / "noise"


def pixels_seen(pixels):
    return (pixels * 255).round().to(torch.uint8).permute(0, 2, 3, 1)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("fit", ["stretch", "crop", "pad"])
def test_resizing_matches_pillow(fit, interpolation, noise, cache):
    method = Image.Resampling[interpolation.upper()]
    pillow = {
        "stretch": lambda image: image.resize((24, 20), method),
        "crop": lambda image: image.resize((40, 20), method).crop((8, 0, 32, 20)),
        "pad": lambda image: ImageOps.pad(image, (24, 20), method),
    }[fit]

    encode(noise, cache, pixels_seen, size="20x24", fit=fit, interpolation=interpolation)

    expected = np.stack([pillow(Image.fromarray(frame)) for frame in NOISE[0]])
    np.testing.assert_allclose(
        lc.open(cache).read("blocks/frames", 0).astype(int), expected, atol=1
    )


def test_without_a_size_the_encoder_gets_the_frames_as_they_are(noise, cache):
    encode(noise, cache, lambda pixels: pixels.view(len(pixels), -1), dtype="float32")

    expected = (NOISE[0] / np.float32(255)).transpose(0, 3, 1, 2).reshape(3, -1)
    np.testing.assert_array_equal(lc.open(cache).read("blocks/frames", 0), expected)


def test_live_frames_get_the_cached_latents(noise, cache):
    encode(noise, cache, size=(16, 24), fit="crop")
    opened = lc.open(cache)
    live = opened.encoder("blocks", encoder=blocks, device="cpu")

    np.testing.assert_array_equal(live(NOISE[0]), opened.read("blocks/frames", 0))
    np.testing.assert_array_equal(live(NOISE[0, 1]), opened.read("blocks/frames", 0)[1])
    with pytest.raises(lc.UsageError, match="uint8"):
        live(NOISE[0] / 255)


def test_named_outputs_become_keys_and_integers_keep_their_type(noise, cache):
    def vae(pixels):
        mu = pixels.mean((2, 3))
        return {"mu": mu, "logvar": -mu, "code": torch.full((len(pixels),), 70001)}

    encode(noise, cache, vae, name="vae")

    opened = lc.open(cache)
    assert opened.keys() == ["vae/frames/code", "vae/frames/logvar", "vae/frames/mu"]
    assert opened.read("vae/frames/code", 0).tolist() == [70001] * 3
    assert opened.read("vae/frames/logvar", 0).dtype == np.float32
    np.testing.assert_allclose(
        opened.read("vae/frames/logvar", 0), -NOISE[0].mean((1, 2)) / 255, 1e-5
    )


def test_bfloat16_keeps_its_bits(noise, cache):
    encode(noise, cache, lambda pixels: pixels[:, :, 0, 0] * 1e30, dtype="bfloat16")

    expected = (NOISE[0, :, 0, 0] / np.float32(255) * np.float32(1e30)).astype(ml_dtypes.bfloat16)
    assert lc.open(cache).read("blocks/frames", 0).tobytes() == expected.tobytes()
    (batch,) = lc.open(cache).samples({"z": lc.Window("blocks/frames")}).batches(3, shuffle=False)
    np.testing.assert_array_equal(batch["z"], expected.astype(np.float32))


def test_a_module_runs_in_eval_mode_and_gets_its_mode_back(noise, cache):
    module = torch.nn.Sequential(torch.nn.BatchNorm2d(3, eps=1e-12), torch.nn.Dropout(0.5))

    encode(noise, cache, module, dtype="float32", device="cpu")

    expected = NOISE[0].transpose(0, 3, 1, 2) / 255
    np.testing.assert_allclose(lc.open(cache).read("blocks/frames", 0), expected, atol=1e-6)
    assert all(part.training for part in module.modules())


def test_the_compute_precision_is_used_but_not_for_the_canary(noise, cache):
    seen, layer = [], torch.nn.Linear(80, 2)
    layer.register_forward_hook(lambda _, __, output: seen.append(output.dtype))

    encode(noise, cache, layer, precision="bfloat16", device="cpu")

    assert seen == [torch.float32] * 3 + [torch.bfloat16]


def test_batches_span_episodes(dataset, cache):
    model = Counting()

    encode(dataset, cache, model, batch_size=10)

    assert model.batches[3:] == [10, 10, 6]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_the_batch_is_halved_until_it_fits(device, dataset, cache):
    def small_device(pixels):
        if len(pixels) > 5:
            raise torch.OutOfMemoryError
        return blocks(pixels)

    with pytest.warns(lc.LatentCacheWarning, match="out of memory") as caught:
        encode(dataset, cache, small_device, batch_size=16, device=device)

    assert [str(warning.message)[-2:] for warning in caught] == ["8.", "4."]
    assert stamps(cache) == expected_stamps(builders.episodes(5, 8, 6, 7))


@needs_cuda
def test_cuda_and_cpu_agree_and_share_a_cache(dataset, cache):
    layer = torch.nn.Conv2d(3, 16, 8, 8)
    encode(dataset, cache, layer, device="cuda", dtype="float32", episodes="0:2")

    assert encode(dataset, cache, layer, device="cpu", dtype="float32").reused == 2
    assert lc.verify(cache, reencode=4, encoder=layer, device="cpu").ok
    samples = lc.open(cache).samples({"z": lc.Window("blocks/top")})
    on_cuda, on_cpu = (next(samples.batches(8, device=d))["z"] for d in ("cuda", "cpu"))
    assert on_cuda.is_cuda and torch.equal(on_cuda.cpu(), on_cpu)


def overflowing(pixels):
    """Too large for float16 at the frame stamped 203, and only there."""
    means = blocks(pixels)
    is_203 = torch.tensor(builders.read_stamps(means.cpu().numpy())) == 203
    return means + 1e5 * is_203[:, None, None, None].to(means.device)


def test_overflow_in_the_storage_type_names_episode_and_frame(dataset, cache):
    with pytest.raises(lc.EncoderError, match="episode 2, frame 3 .* float16.*--dtype float32"):
        encode(dataset, cache, overflowing, batch_size=4)
    with pytest.warns(lc.LatentCacheWarning, match="episode 2: frame 3"):
        encode(dataset, cache, overflowing, skip_bad=True)

    assert lc.open(cache).episodes == [0, 1, 3]
    assert encode(dataset, cache, overflowing, name="wide", dtype="float32").encoded == 4


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: x.mean(), "one row for each of the 2 frames"),
        (lambda x: (x, x), "is a tuple"),
        (lambda x: {"a/b": x}, "without /"),
        (lambda x: x + torch.randn_like(x), "alone and in a batch"),
        (lambda x: x - x.mean(0), "alone and in a batch"),
        (lambda x: x / x.max(), "alone and in a batch"),
        (lambda x: x.roll(-1, 0).maximum(x[-1:]), "alone and in a batch"),
        (lambda x: x.to_sparse(), "dense"),
        (lambda x: sys.exit(0), "SystemExit"),
        (lambda x: 1 / 0, r"test_encoders.py:\d+ with ZeroDivisionError"),
        (lambda x: x[:, :, 0, : 1 + (len(x) > 2)], "changed in name, type or shape"),
    ],
)
def test_a_misbehaving_encoder_is_explained(model, message, dataset, cache):
    with pytest.raises(lc.EncoderError, match=message):
        encode(dataset, cache, model)


def test_a_factory_is_found_in_a_module(dataset, cache):
    result = lc.encode(dataset, cache, "torch.nn:AdaptiveAvgPool2d", args={"output_size": 2})

    assert lc.open(cache).read("AdaptiveAvgPool2d/top", 0).shape == (5, 3, 2, 2)
    assert result.encoded == 4


def test_frames_of_mixed_sizes_need_a_size(tmp_path, cache):
    made = [builders.episode(0), builders.episode(1, size=(64, 64))]
    source = builders.write_lerobot(tmp_path / "data", made)

    with pytest.raises(lc.SourceError, match="64x64 in episode 1"):
        encode(source, cache)
    encode(source, cache, size=32)

    assert stamps(cache) == expected_stamps(made)


def test_identical_bad_episodes_are_all_skipped(tmp_path, cache):
    made = [builders.episode(0), *[builders.episode(2)] * 7]
    source = builders.write_hdf5(tmp_path / "data.h5", made)

    with pytest.warns(lc.LatentCacheWarning, match="episodes 1-7: frame 3"):
        result = encode(source, cache, overflowing, skip_bad=True)

    assert (result.encoded, result.frames) == (1, 6)


def test_loading_and_each_phase_are_logged(noise, cache, caplog):
    with caplog.at_level("INFO", "latentcache"):
        encode(noise, cache, device="cpu")

    assert "Loading blocks on cpu, to encode frames" in caplog.messages
    assert "Encoding blocks on cpu: starting on 3 frames" in caplog.messages
    assert "Encoding blocks on cpu: took " in caplog.text
