"""Quantizes a model with llmcompressor or auto-round: `python THIS MODEL RECIPE FOLDER`.

It runs in those tools' environment. FOLDER/quantized gets the checkpoint, and FOLDER/plain the
weights that the tool says that it means.
"""

import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

GROUP_SIZE = 64  # 128 doesn't divide SmolLM2-135M's width


def with_auto_round(model, tokenizer, packing, folder, group_size=GROUP_SIZE):
    from auto_round import AutoRound

    options = {"sym": packing != "auto_awq", "iters": 0, "disable_opt_rtn": True}
    tool = AutoRound(
        model, tokenizer, bits=4, group_size=int(group_size), device_map="cpu", **options
    )
    tool.quantize()
    model.save_pretrained(f"{folder}/plain")
    tool.save_quantized(f"{folder}/quantized", format=packing)


def with_llmcompressor(model, tokenizer, preset, folder):
    from compressed_tensors.quantization import preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
    from transformers import CompressedTensorsConfig

    preset, _, order = preset.partition("+")
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.input_activations = None
    if scheme.weights.group_size == 128:
        scheme.weights.group_size = GROUP_SIZE
    if scheme.weights.block_structure:
        scheme.weights.block_structure = [GROUP_SIZE, GROUP_SIZE]
    options = {"config_groups": {"group_0": scheme}, "ignore": ["lm_head"]}
    if order:
        texts = Dataset.from_dict({"text": [text[:600] for text in topics.values()][-4:]})
        recipe = GPTQModifier(actorder=order, dampening_frac=0.1, **options)
        oneshot(
            model=model,
            processor=tokenizer,
            recipe=recipe,
            dataset=texts,
            num_calibration_samples=4,
        )
    else:
        oneshot(model=model, processor=tokenizer, recipe=QuantizationModifier(**options))
    model.save_pretrained(f"{folder}/quantized", save_compressed=True)
    expand = CompressedTensorsConfig(run_compressed=False)
    expanded = AutoModelForCausalLM.from_pretrained(
        f"{folder}/quantized", quantization_config=expand, dtype=torch.float32
    )
    plain = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
    plain.load_state_dict({name: expanded.state_dict()[name] for name in plain.state_dict()})
    plain.save_pretrained(f"{folder}/plain")


if __name__ == "__main__":
    name, recipe, folder, *options = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tool = with_auto_round if recipe.startswith("auto_") else with_llmcompressor
    tool(model, tokenizer, recipe, folder, *options)
    for kind in ("quantized", "plain"):
        tokenizer.save_pretrained(f"{folder}/{kind}")
