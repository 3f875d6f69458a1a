"""Tiny random vision models and random images, with transformers as the reference."""

import base64
import io
import json

import numpy as np
from PIL import Image

from tests.support import models
from tests.support.models import TINY_SHAPE, byte_level_tokenizer, randomize, save_tokenizer

REAL_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PICTURE_TOKEN = 260  # the first one that is added to the tokenizer
_SIGLIP = {"hidden_size": 42, "intermediate_size": 57, "num_hidden_layers": 2}
_SIGLIP |= {"num_attention_heads": 3, "patch_size": 5}
_QWEN = {"depth": 3, "hidden_size": 36, "intermediate_size": 57, "num_heads": 3, "patch_size": 5}
_QWEN |= {"out_hidden_size": 54, "num_position_embeddings": 49}
_QWEN3_VL = _QWEN | {"deepstack_visual_indexes": [0, 2]}
_QWEN_ROTARY = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [3, 2, 1]}
_QWEN3 = {"num_hidden_layers": 3, "head_dim": 12, "rope_parameters": _QWEN_ROTARY}
_QWEN3_5 = models.QWEN3_5 | {"rope_parameters": _QWEN_ROTARY | {"partial_rotary_factor": 0.5}}
_GEMMA4 = {"hidden_size": 42, "intermediate_size": 57, "num_hidden_layers": 2, "head_dim": 16}
_GEMMA4 |= {"num_attention_heads": 3, "num_key_value_heads": 3, "patch_size": 4}
_GEMMA4 |= {"position_embedding_size": 215}
_SEES_AHEAD = {"use_bidirectional_attention": "vision", "sliding_window": 81}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.25]}
_QWEN_PROCESSOR = _COLOURS | {"patch_size": 5, "size": {"shortest_edge": 900, "longest_edge": 6000}}
_GEMMA4_PROCESSOR = {"patch_size": 4, "max_soft_tokens": 70}
# The language model, the tower, the rest of config.json, and the image processor
VISION_FAMILIES = {
    "idefics3": (
        {"model_type": "llama", "pad_token_id": 0},
        _SIGLIP | {"image_size": 40},
        {"scale_factor": 2, "pad_token_id": 0},
        _COLOURS | {"size": {"longest_edge": 120}, "max_image_size": {"longest_edge": 40}},
    ),
    "gemma3": (
        models.FAMILIES["gemma3_text"],
        _SIGLIP | {"image_size": 75, "vision_use_head": False},
        {"mm_tokens_per_image": 25},
        _COLOURS | {"size": {"height": 75, "width": 75}},
    ),
    "qwen3_vl": (_QWEN3, _QWEN3_VL, {}, _QWEN_PROCESSOR),
    "qwen3_vl_moe": (_QWEN3 | models.EXPERTS, _QWEN3_VL, {}, _QWEN_PROCESSOR),
    "qwen3_5": (_QWEN3_5, _QWEN, {}, _QWEN_PROCESSOR),
    "gemma4 with clipping": (
        models.FAMILIES["gemma4_text"],
        _GEMMA4 | {"use_clipped_linears": True},
        {},
        _GEMMA4_PROCESSOR,
    ),
    "gemma4 that sees ahead": (
        models.FAMILIES["gemma4_text with experts"] | _SEES_AHEAD,
        _GEMMA4 | {"standardize": True},
        {},
        _GEMMA4_PROCESSOR,
    ),
    "gemma4_unified": (
        models.FAMILIES["gemma4_unified_text"] | _SEES_AHEAD,
        {"patch_size": 4, "mm_embed_dim": 42, "output_proj_dims": 42, "mm_posemb_size": 73},
        {},
        _GEMMA4_PROCESSOR,
    ),
}
_LABELS = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
# By the start of a family's name: the template's marker, the tokens, and the image processor
_MARKUP = {
    "idefics3": ("<image>", ["<image>", "<fake_token_around_image>", "<global-img>", *_LABELS]),
    "gemma3": ("<start_of_image>", ["<image_soft_token>", "<start_of_image>", "<end_of_image>"]),
    "gemma4": ("<|image|>", ["<|image|>", "<|image>", "<image|>"]),
    "qwen": (
        "<|vision_start|><|image_pad|><|vision_end|>",
        ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"],
    ),
}
_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ 'MARKER' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}</s>{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def _by_prefix(table, family):
    return next(value for prefix, value in table.items() if family.startswith(prefix))


def save_vision_model(folder, family="idefics3", max_shard_size="1GB", **text_changes):
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    text, tower, outer, processor = VISION_FAMILIES[family]
    sizes = {"vocab_size": 275, "vocab_size_per_layer_input": 275, "eos_token_id": models.EOS}
    text = TINY_SHAPE | text | sizes | {"bos_token_id": 1} | text_changes
    token = "image_token_index" if family == "gemma3" else "image_token_id"
    config = AutoConfig.for_model(
        family.split()[0], text_config=text, vision_config=tower, **outer, **{token: PICTURE_TOKEN}
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        randomize(model)
        for name, buffer in model.named_buffers():
            if name.endswith(("_min", "_max")):  # tight enough to matter
                bound = 1.5 if "input" in name else float(torch.empty(()).uniform_(1, 2))
                buffer.fill_(bound if name.endswith("max") else -1.1 * bound)
            elif ".std_" in name:
                buffer.normal_(1, 0.3)
        if family == "gemma3":  # llama.cpp's converter always rounds this one
            projection = model.model.multi_modal_projector.mm_input_projection_weight
            projection.copy_(projection.half())
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    marker, tokens = _by_prefix(_MARKUP, family)
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens(tokens)
    save_tokenizer(folder, tokenizer, _TEMPLATE.replace("MARKER", marker))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def random_image(width, height, seed=0):
    """Smooth, so that resizing leaves it unlike any other."""
    coarse = np.random.default_rng([seed, width, height]).integers(0, 256, (7, 9, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def to_bytes(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def to_base64(image):
    return base64.b64encode(image if isinstance(image, bytes) else to_bytes(image)).decode()


def to_url(image):
    return f"data:image/png;base64,{to_base64(image)}"


def question(*pieces):
    """A chat of one message. Each piece is a text, a Pillow image or a file's bytes."""
    parts = [
        {"type": "text", "text": piece}
        if isinstance(piece, str)
        else {"type": "image_url", "image_url": {"url": to_url(piece)}}
        for piece in pieces
    ]
    return [{"role": "user", "content": parts}]


def reference_with_images(folder, family, token_ids, images):
    """[position, token] logprobs, by transformers' model and its Pillow image processor."""
    import torch
    import transformers

    names = {"idefics3": "Idefics3", "gemma3": "Gemma3", "gemma4": "Gemma4", "qwen": "Qwen2VL"}
    kind = getattr(transformers, f"{_by_prefix(names, family)}ImageProcessorPil")
    processor = kind(**json.loads((folder / "preprocessor_config.json").read_text()))
    inputs = dict(processor([images] if family == "idefics3" else images, return_tensors="pt"))
    for unused in ("num_crops", "num_soft_tokens_per_image"):
        inputs.pop(unused, None)
    tokens = torch.tensor([token_ids])
    is_picture = (tokens == PICTURE_TOKEN).int()
    if family != "idefics3":
        inputs["token_type_ids" if family == "gemma3" else "mm_token_type_ids"] = is_picture
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", attn_implementation="eager"
    )
    if family == "gemma4_unified":
        inputs |= _for_unified(model, inputs, is_picture)
    with torch.inference_mode():
        return model(input_ids=tokens, **inputs).logits[0].log_softmax(-1).numpy()


def _for_unified(model, inputs, is_picture):
    """Its own processor needs torchvision, so this regroups Gemma 4's patches 3 by 3.

    The masks are those that the model makes for `generate`. Its `forward` would let full-attention
    layers see ahead too, which no other Gemma 4 does.
    """
    import torch

    patches = torch.zeros(len(inputs["pixel_values"]), 70, 3, 4, 3, 4, 3)
    places = torch.full((len(patches), 70, 2), -1)
    for image, all_places in enumerate(inputs["image_position_ids"]):
        columns = (int(all_places[:, 0].max()) + 1) // 3
        for values, (x, y) in zip(inputs["pixel_values"][image], all_places.tolist(), strict=True):
            if x >= 0:
                token = y // 3 * columns + x // 3
                patches[image, token, y % 3, :, x % 3] = values.view(4, 4, 3)
                places[image, token] = torch.tensor([x // 3, y // 3])
    embeddings = torch.zeros(*is_picture.shape, 1)
    masks = model.create_masks_for_generate(
        model.config, embeddings, None, None, None, mm_token_type_ids=is_picture
    )
    return {
        "pixel_values": patches.flatten(2),
        "image_position_ids": places,
        "attention_mask": masks,
    }


def assert_matches_with_images(result, folder, family, images, tolerance=1e-3):
    """A greedy result with logprobs and prompt logprobs."""
    [choice], prompt = result.outputs, result.prompt_token_ids
    tokens = prompt + choice.token_ids
    expected = reference_with_images(folder, family, tokens, images)
    assert choice.token_ids == expected[len(prompt) - 1 : -1].argmax(-1).tolist()
    positions = result.prompt_logprobs[1:] + choice.logprobs
    for row, entries in zip(expected[:-1], positions, strict=True):
        for token, entry in entries.items():
            assert token == PICTURE_TOKEN or abs(entry.logprob - row[token]) < tolerance
