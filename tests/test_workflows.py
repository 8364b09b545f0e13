"""The scripts in `examples/` that write other trainers' files."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import builders
import latentcache as lc
import models
from builders import TOP, WRIST
from support import run_example


@pytest.mark.filterwarnings("ignore:head/images is withdrawn")
def test_beliefs(tmp_path, vlm, capsys):
    checkpoint, out = shutil.copytree(vlm, tmp_path / "sft"), tmp_path / "out"
    listed = builders.samples(3)
    labels = builders.write_labels(tmp_path / "labels" / "train.json", listed)
    head = torch.nn.Linear(16, 2).requires_grad_(False)

    def run():
        torch.save(head.state_dict(), checkpoint / "tta_head.pt")
        words = "--label_dir", labels.parent, "--out_dir", out, "--batch_size", 2
        run_example("cache_beliefs", "--sft_checkpoint", checkpoint, *words, "--prompt", "{goal}")
        saved = torch.load(out / "train.pt", weights_only=True)
        for row, sample in enumerate(listed):
            images = [Image.fromarray(frame) for frame in builders.stamped(sample["images"])]
            belief = models.belief(checkpoint, images, sample["metadata"]["goal"])
            mean, logvar = head(belief)
            for name, value in ("beliefs", belief), ("tta_means", mean), ("tta_vars", logvar.exp()):
                torch.testing.assert_close(saved[name][row], value, atol=1e-4, rtol=1e-4)
        return capsys.readouterr()

    assert "Skipping the split val" in run().err
    listed.reverse()
    builders.write_labels(labels, listed)
    head.bias += 1
    assert "encoded 0 samples and reused 3" in run().out
    models.write_vlm(checkpoint, seed=1)
    assert "encoded 3 samples" in run().out


@pytest.mark.heavy
def test_posteriors_of_a_trained_vae_and_of_a_diffusers_one_lie_side_by_side(tmp_path, capsys):
    import diffusers

    data = builders.write_frames_npy(tmp_path / "data", builders.episodes(9, 9, 9))
    pixels = torch.from_numpy(np.load(data / "frames.npy")).flatten(0, 1).permute(0, 3, 1, 2) / 255
    module = run_example("vae", "--data", data, "--ckpt", tmp_path / "vae.pt", "--steps", 60)
    first, last = (float(w) for w in capsys.readouterr().out.split() if w.startswith("0."))
    assert last < first / 3
    library = diffusers.AutoencoderKL(
        block_out_channels=(8, 8),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=4,
    ).eval()
    library.save_pretrained(tmp_path / "kl")

    for ckpt, suffix in ("vae.pt", "v1vae"), ("kl", "_kl"):
        words = "--ckpt", tmp_path / ckpt, "--data", data, "--suffix", suffix
        run_example("cache_posteriors", *words, "--device", "cpu", "--batch-size", 7)

    with torch.no_grad():
        own = module["load"](tmp_path / "vae.pt")(pixels)
        theirs = library.encode(pixels * 2 - 1).latent_dist
    for name, expected in {
        "mu_v1vae": own["mu"],
        "logvar_v1vae": own["logvar"],
        "mu_kl": theirs.mean,
        "logvar_kl": theirs.logvar,
    }.items():
        saved = np.load(data / f"{name}.npy")
        assert saved.dtype == np.float32
        np.testing.assert_allclose(saved, expected.reshape(3, 9, -1), atol=1e-4)
    meta = json.loads((data / "latent_meta_v1vae.json").read_text())
    assert (meta["ckpt"], meta["z_dim"]) == (str(tmp_path / "vae.pt"), 16)
    assert meta["shape"] == [3, 9, 16] and meta["note"]
    assert lc.status(data / "cache").ok


def test_video_latents_and_their_check_before_any_cache(tmp_path, wan, capsys):
    made = builders.episodes(9, 10, size=(64, 96))
    root = builders.write_lerobot(tmp_path / "data", made, "v3.0", cameras=(TOP, WRIST))
    words = "--wan_dir", wan, "--device", "cpu", "--cam_keys", WRIST

    run_example("cache_video_latents", *words, "--lerobot_root", root, "--size", "32x64")

    out = tmp_path / "data-lingbot"
    files = sorted(out.glob("latents/*/*/*"))
    assert [(file.parent.name, file.name) for file in files] == [
        (WRIST, "episode_000000_0_9.pth"),
        (WRIST, "episode_000001_0_10.pth"),
    ]
    shutil.rmtree(tmp_path / "data-cache")
    check = "cache_video_latents", *words, "--verify_episode0", "--verify_root", out
    run_example(*check)
    assert "Error of the video" in capsys.readouterr().out

    saved = torch.load(files[0])
    torch.save(saved | {"latent": 10 * saved["latent"] + 5}, files[0])
    with pytest.raises(SystemExit, match="scale or offset"):
        run_example(*check)
    assert not (tmp_path / "data-cache").exists()
