"""Writes tiny models of the real classes, with random weights, in the released models' formats.

`wan_latents`, `wan_text` and `belief` call diffusers and transformers directly. They give tests
expected values that do not depend on latentcache.
"""

import json

import torch
import torch.nn.functional as F

_WORDS = "push lift pull open close the it a red blue cube drawer t onto target circle then nudge"
_WAN_22 = {
    "z_dim": 48,
    "is_residual": True,
    "in_channels": 12,
    "out_channels": 12,
    "patch_size": 2,
    "scale_factor_spatial": 16,
}
_CHAT = (
    "{% for part in messages[0].content %}{{ part.text or '<image>' }} {% endfor %}"
    "{% if add_generation_prompt %}answer{% endif %}"
)


def tokenizer(*, ends=True, extra=(), **options):
    """Return a tokenizer with one token for each word. With `ends`, it appends `</s>` to a text."""
    import tokenizers
    import transformers

    special = ["<pad>", "</s>", "<unk>", *extra]
    vocabulary = {word: at for at, word in enumerate([*special, *_WORDS.split(), "answer", "&"])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    core.normalizer = tokenizers.normalizers.Lowercase()
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    core.add_special_tokens(special)
    if ends:
        core.post_processor = tokenizers.processors.TemplateProcessing(
            "$A </s>", special_tokens=[("</s>", 1)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="</s>", unk_token="<unk>", **options
    )


def write_wan(folder, version="2.2", *, seed=0, text_width=32):
    """Write a Wan pipeline with a VAE, a text encoder and a tokenizer."""
    import diffusers
    import transformers

    torch.manual_seed(seed)
    config = _WAN_22 if version == "2.2" else {"z_dim": 16}
    vae = diffusers.AutoencoderKLWan(
        base_dim=8,
        decoder_base_dim=8,
        latents_mean=(torch.randn(config["z_dim"]) / 5).tolist(),
        latents_std=(torch.rand(config["z_dim"]) + 0.4).tolist(),
        **config,
    )
    vae.save_pretrained(folder / "vae")
    text = transformers.UMT5Config(
        vocab_size=32,
        d_model=text_width,
        d_kv=8,
        d_ff=2 * text_width,
        num_heads=4,
        num_layers=2,
    )
    transformers.UMT5EncoderModel(text).save_pretrained(folder / "text_encoder")
    tokenizer().save_pretrained(folder / "tokenizer")
    (folder / "model_index.json").write_text(json.dumps({"_class_name": "WanPipeline"}))
    return folder


def write_vlm(folder, *, seed=0, layers=1):
    """Write a LLaVA model and its processor. The tokenizer pads on the left, as many do."""
    import transformers

    torch.manual_seed(seed)
    width = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": layers}
    width["num_attention_heads"] = 2
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=16, patch_size=8, **width),
        text_config=transformers.LlamaConfig(vocab_size=32, initializer_range=0.3, **width),
        image_token_index=3,
        vision_feature_layer=-1,
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16),
        tokenizer(ends=False, extra=["<image>"], padding_side="left"),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_CHAT,
    ).save_pretrained(folder)
    return folder


@torch.no_grad()
def wan_latents(folder, frames, size=None, mode="bilinear"):
    """Encode a whole clip in one call, and return `[latents, channels, height, width]`.

    The pixels are prepared as LingBot-VA's server prepares them.
    """
    import diffusers

    vae = diffusers.AutoencoderKLWan.from_pretrained(folder / "vae")
    pixels = torch.tensor(frames.copy()).permute(0, 3, 1, 2).float()
    pixels = F.interpolate(pixels, size, mode=mode) if size else pixels
    mu = vae.encode((pixels / 255 * 2 - 1).transpose(0, 1)[None]).latent_dist.mean[0]
    mean, std = (torch.tensor(vae.config[f"latents_{n}"])[:, None, None] for n in ("mean", "std"))
    return (mu.transpose(0, 1) - mean) / std


@torch.no_grad()
def wan_text(folder, text, *, zero=True):
    """Return a text's embedding, padded to 512 rows. With `zero`, the padding rows are zero."""
    import transformers

    tokens = transformers.AutoTokenizer.from_pretrained(folder / "tokenizer")(
        [text], padding="max_length", max_length=512, truncation=True, return_tensors="pt"
    )
    model = transformers.UMT5EncoderModel.from_pretrained(folder / "text_encoder")
    rows = model(tokens.input_ids, attention_mask=tokens.attention_mask).last_hidden_state[0]
    return rows * tokens.attention_mask[0, :, None] if zero else rows


@torch.no_grad()
def belief(folder, images, prompt, pool="last", layer=-1):
    """Return the pooled hidden state of one sample. It is run alone, so there is no padding."""
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(folder)
    content = [*({"type": "image"} for _ in images), {"type": "text", "text": prompt}]
    chat = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    inputs = processor(text=chat, images=list(images), return_tensors="pt")
    states = model(**inputs, output_hidden_states=True).hidden_states[layer][0]
    return states[-1] if pool == "last" else states.mean(0)
