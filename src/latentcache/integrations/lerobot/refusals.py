"""Knows where each policy's frozen method is, and which of LeRobot's settings rule out a cache."""

from typing import Any, NamedTuple

from latentcache._util import text
from latentcache.errors import UsageError
from latentcache.integrations.lerobot.options import Options


class VideoModel(NamedTuple):
    """The paths from a world-action policy to the frozen models that it keeps apart."""

    vae: str
    text: str
    """The method that embeds the task texts."""
    load: str | None = None
    """The method that loads both, for a policy that loads them only when it first needs them."""


class KnownPolicy(NamedTuple):
    path: str
    """The path from the policy to the method or module whose output is cached."""
    how_to_freeze: str = "--freeze"
    video: VideoModel | None = None
    """This is set if the method encodes a clip for each sample, and not single frames."""


_EXPERT_ONLY = "--policy.train_expert_only=true"
KNOWN_POLICIES = {
    "smolvla": KnownPolicy("model.vlm_with_expert.embed_image", _EXPERT_ONLY),
    "pi0": KnownPolicy("model.paligemma_with_expert.embed_image", _EXPERT_ONLY),
    "pi05": KnownPolicy("model.paligemma_with_expert.embed_image", _EXPERT_ONLY),
    "act": KnownPolicy("model.backbone"),
    "diffusion": KnownPolicy("diffusion.rgb_encoder.backbone"),
    "fastwam": KnownPolicy(
        "model._encode_video_latents", video=VideoModel("model.vae", "model.encode_prompt")
    ),
    "lingbot_va": KnownPolicy(
        "_encode_training_latents",
        video=VideoModel("_vae", "_get_t5_prompt_embeds", "_ensure_frozen_modules"),
    ),
}


def refusal(cause: str, remedy: str) -> UsageError:
    """Return the error for a run whose latents cannot be cached, though its frames can."""
    return UsageError(f"{cause} {remedy}, or pass --frames to cache decoded frames instead.")


def require_supported(cfg: Any, options: Options) -> None:
    """Refuse, before anything is loaded, the runs whose configuration rules out a cache."""
    if cfg.dataset.streaming:
        raise UsageError(
            "A streamed dataset is not on this machine, so it cannot be cached. Pass "
            "--dataset.streaming=false."
        )
    if cfg.is_reward_model_training:
        raise UsageError(
            "Only policies can train from a cache. Train a --reward_model with lerobot-train."
        )
    if options.frames:
        return
    if cfg.dataset.image_transforms.enable:
        raise refusal(
            "Augmentation changes the pixels at every step, and a cache holds one latent for each "
            "frame.",
            "Pass --dataset.image_transforms.enable=false",
        )
    if flag := unchecked_because(cfg):
        raise refusal(
            "The frozen method of a compiled or sharded policy cannot be replaced and checked.",
            f"Pass {flag}",
        )
    if not (options.frozen or cfg.policy.type in KNOWN_POLICIES):
        raise refusal(
            f"The frozen method is known for {text.listing(KNOWN_POLICIES)}, but not for "
            f"{cfg.policy.type}.",
            "Name it with --frozen PATH",
        )


def unchecked_because(cfg: Any) -> str | None:
    """If the policy cannot be run before LeRobot has prepared it, return the flag to change that.

    Only sharded runs defer the loading of their weights, so this covers those too.
    """
    if cfg.parallelism.is_sharded:
        return "--parallelism.dp_shard=1"
    return "--policy.compile_model=false" if getattr(cfg.policy, "compile_model", False) else None
