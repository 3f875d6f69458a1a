"""Files that the formats' own tools have made. `make tool-check` runs these, and CI doesn't.

LLAMA_CPP      a checkout of llama.cpp, with `llama-quantize` built in build/bin
TOOLS_PYTHON   a Python with llmcompressor, auto-round and the needs of llama.cpp's converter
"""

import json
import os
import shutil
import subprocess
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from camshaft import LLM, LoRARequest, ModelError, SamplingParams
from camshaft.protocol.quantization import QuantizedFormat
from camshaft.workers.weights.safetensors_files import SafetensorsCheckpoint
from tests.frontend.model.test_families import LONG_ROPE
from tests.frontend.model.test_tasks import REAL_TEXTS
from tests.support.adapters import LEARNED, train_adapter
from tests.support.models import (
    FAMILIES,
    REAL_MODEL,
    edit_json,
    load_reference,
    reference_logprobs,
    save_tiny_model,
)
from tests.support.quantized_checkpoints import quantize_checkpoint
from tests.support.sentence_models import (
    TEXTS,
    reference_scores,
    reference_vectors,
    save_body,
    save_embedder,
    scores,
    vectors,
)
from tests.support.vision_models import (
    VISION_FAMILIES,
    assert_matches_with_images,
    save_vision_model,
)
from tests.workers.backends.cpu.test_arithmetic import PROMPT
from tests.workers.models import test_tower
from tests.workers.weights.test_gguf_files import scores_in_process

pytestmark = pytest.mark.timeout(1800)
LLAMA_CPP = Path(os.environ["LLAMA_CPP"])
PYTHON = os.environ["TOOLS_PYTHON"]
# The converter knows tokenizers by their hashes, so it is told to leave the tiny models' one out.
WITHOUT_VOCABULARY = """
import sys, convert_hf_to_gguf as tool
find = tool.get_model_class
def without_vocabulary(*arguments, **keywords):
    found = find(*arguments, **keywords)
    for each in [found, *(its for its in vars(found).values() if isinstance(its, type))]:
        each.set_vocab = lambda self: None
    return found
tool.get_model_class = without_vocabulary
tool.main()
"""
DECODERS = {
    **{name: FAMILIES[name] for name in ("gemma4_unified_text", "ministral3", "gpt_oss", "lfm2")},
    "gpt_oss in MXFP4": {"hidden_size": 96, "intermediate_size": 160, "head_dim": 16}
    | FAMILIES["gpt_oss"],
    "gemma2": FAMILIES["gemma2"] | {"query_pre_attn_scalar": 10},  # GGUF doesn't hold it
    "phi3": FAMILIES["phi3"] | LONG_ROPE | {"sliding_window": None},
    **{f"{name} fused": FAMILIES[name] for name in ("llama", "qwen3_5_text")},
    "qwen2 fused": {},
}
IQ_TYPES = "iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"


def convert(folder, path, *flags, has_vocabulary=True):
    program = ["convert_hf_to_gguf.py"] if has_vocabulary else ["-c", WITHOUT_VOCABULARY]
    command = [PYTHON, *program, folder, "--outtype", "f32", "--outfile", path, *flags]
    subprocess.run(command, cwd=LLAMA_CPP, check=True, env=os.environ | {"PYTHONPATH": ""})
    return path


def download(name):
    wanted = ["*.json", "*.txt", "*.model", "model.safetensors"]
    return Path(
        snapshot_download(name, allow_patterns=wanted, ignore_patterns=["onnx/*", "openvino/*"])
    )


@pytest.mark.parametrize("case", DECODERS)
def test_a_decoder_through_the_converter(case, tmp_path):
    changes = {name: value for name, value in DECODERS[case].items() if name != "swiglu_limit"}
    source = folder = save_tiny_model(tmp_path / "model", case, "float32", **changes)
    if "MXFP4" in case:
        from safetensors.torch import load_file, save_file

        source = quantize_checkpoint(folder, tmp_path / "quantized", "mxfp4")
        edit_json(source / "config.json", quantization_config={"quant_method": "mxfp4"})
        plain, quantized = (load_file(each / "model.safetensors") for each in (folder, source))
        # As published, only its experts are quantized.
        tensors = {name: its for name, its in plain.items() if "experts" not in name}
        tensors |= {name: its for name, its in quantized.items() if "experts" in name}
        save_file(tensors, source / "model.safetensors")
    if "unified" in case:  # the converter knows only the published class
        text = json.loads((folder / "config.json").read_text())
        source = shutil.copytree(folder, tmp_path / "multimodal")
        published = {
            "architectures": ["Gemma4UnifiedForConditionalGeneration"],
            "model_type": "gemma4_unified",
        }
        del text["architectures"], text["hidden_size_per_layer_input"]
        (source / "config.json").write_text(json.dumps(published | {"text_config": text}))
    flags = ["--fuse-qkv"] if "fused" in case else []
    flags += ["--no-mtp"] if "qwen3_5" in case else []
    file = convert(source, tmp_path / "model.gguf", *flags, has_vocabulary=False)
    found = scores_in_process(file, tokenizer=str(folder))
    expected = reference_logprobs(load_reference(folder), PROMPT)[range(len(found)), PROMPT[1:]]
    assert np.abs(found - expected).max() < 1e-3


def as_published(folder, family):
    """The converter knows only the names and the layouts of published files."""
    from safetensors.torch import load_file, save_file

    usual = {"image_seq_length": 25, "image_mean": [0] * 3, "image_std": [1] * 3}
    edit_json(folder / "preprocessor_config.json", **usual | VISION_FAMILIES[family][3])
    config = json.loads((folder / "config.json").read_text())
    if family == "idefics3":
        config["text_config"]["architectures"] = ["VLlama3ForCausalLM"]
    if family == "gemma4_unified":
        config["audio_config"] = {"audio_embed_dim": 8}
        del config["text_config"]["hidden_size_per_layer_input"]
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if family == "gemma3":
            name = name.replace("vision_tower.", "vision_tower.vision_model.")
        is_transposed = family == "qwen3_vl_moe" and ".experts." in name
        tensors[name] = tensor.mT.contiguous() if is_transposed else tensor
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_vision_model_through_the_converter(family, tmp_path):
    changes = {}
    if "gemma" in family:  # the converter cuts tables to the tokenizer's size
        changes = {"vocab_size": 263, "vocab_size_per_layer_input": 263}
    if family == "gemma3":  # GGUF holds neither the queries' scale nor the pattern of layers
        kinds = ["sliding_attention"] * 5 + ["full_attention"]
        changes |= {"query_pre_attn_scalar": 10, "num_hidden_layers": 6, "layer_types": kinds}
    folder = save_vision_model(tmp_path / "model", family, **changes)
    source = as_published(shutil.copytree(folder, tmp_path / "source"), family)
    flags = ["--no-mtp"] if "qwen3_5" in family else []
    file = convert(source, tmp_path / "model.gguf", *flags, has_vocabulary=False)
    mmproj = convert(source, tmp_path / "mmproj.gguf", "--mmproj", has_vocabulary=False)
    # Nor does an mmproj file hold these.
    lost = {"qwen": "size", "gemma4": "max_soft_tokens"}
    options = {o: VISION_FAMILIES[family][3][o] for f, o in lost.items() if family.startswith(f)}
    settings = {"tokenizer": folder, "dtype": "float32", "mm_processor_kwargs": options}
    with LLM(file, mmproj=mmproj, **settings) as llm:
        [result] = llm.chat(test_tower.CHAT, test_tower.SCORED)
    assert_matches_with_images(result, folder, family, test_tower.IMAGES)
    with LLM(source, dtype="float32") as llm:
        [result] = llm.chat(test_tower.CHAT, test_tower.SCORED)
    assert_matches_with_images(result, folder, family, test_tower.IMAGES)


@pytest.mark.parametrize("family", ["nomic_bert", "gemma3_text", "qwen3"])
def test_a_random_embedder_through_the_converter(family, tmp_path):
    dense = [
        {"out_features": size, "bias": False, "activation_function": torch.nn.Identity()}
        for size in (41, 54)
    ]
    options = {"gemma3_text": {"dense": dense}, "qwen3": {"mode": "lasttoken"}}.get(family, {})
    folder = save_embedder(tmp_path / "model", family, **options)
    expected = reference_vectors(folder, TEXTS)
    if family == "nomic_bert":  # the converter knows only the published spelling of config.json
        off = (
            "causal",
            "qkv_proj_bias",
            "mlp_fc1_bias",
            "mlp_fc2_bias",
            "prenorm",
            "rotary_emb_interleaved",
        )
        published = {"n_positions": 8192, "activation_function": "swiglu", "rotary_emb_fraction": 1}
        edit_json(
            folder / "config.json",
            **published,
            **dict.fromkeys(off, False),
            rotary_emb_scale_base=None,
        )
        tokenizer = json.loads((folder / "tokenizer.json").read_text())
        shutil.copytree(folder, tmp_path / "tokenizer")
        edit_json(folder / "tokenizer.json", model=tokenizer["model"] | {"type": "WordPiece"})
    flags = ["--sentence-transformers-dense-modules"] if "dense" in options else []
    file = convert(folder, tmp_path / "model.gguf", *flags, has_vocabulary=False)
    tokenizer = tmp_path / "tokenizer" if family == "nomic_bert" else folder
    with LLM(file, tokenizer=str(tokenizer), dtype="float32") as llm:
        np.testing.assert_allclose(vectors(llm.embed(TEXTS)), expected, atol=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "FacebookAI/xlm-roberta-base",
        "FacebookAI/roberta-base",
        "answerdotai/ModernBERT-base",
    ],
)
def test_a_real_embedder_through_the_converter(name, tmp_path):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(name, device="cpu")
    model.max_seq_length = 256
    model.save(str(tmp_path / "model"), create_model_card=False)
    expected = model.encode(REAL_TEXTS, normalize_embeddings=True)
    for file in download(name).glob("*"):
        if file.name.startswith(("token", "sentencepiece")):
            shutil.copy(file, tmp_path / "model")
    with LLM(convert(tmp_path / "model", tmp_path / "model.gguf"), dtype="float32") as llm:
        found = vectors(llm.embed(REAL_TEXTS, truncate_prompt_tokens=256))
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("family", ["xlm-roberta", "modernbert"])
def test_a_reranker_through_the_converter(family, tmp_path):
    folder = save_body(tmp_path / "model", family, is_reranker=True)
    file = convert(folder, tmp_path / "model.gguf", has_vocabulary=False)
    with LLM(file, tokenizer=str(folder), dtype="float32") as llm:
        found = scores(llm.score("abc", TEXTS))
    np.testing.assert_allclose(found, reference_scores(folder, "abc", TEXTS), atol=1e-4)


def test_the_converter_spoils_a_bert_reranker(tmp_path):
    file = convert(download("cross-encoder/ms-marco-MiniLM-L6-v2"), tmp_path / "model.gguf")
    with pytest.raises(ModelError, match="converter drops"):
        LLM(file)


def test_qwen3_reranker_through_the_converter(tmp_path):
    folder = save_tiny_model(tmp_path / "Qwen3-Reranker", "qwen3", "float32", vocab_size=49152)
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    for file in download(REAL_MODEL).glob("token*"):
        shutil.copy(file, folder)
    with LLM(convert(folder, tmp_path / "model.gguf"), dtype="float32") as llm:
        [result] = llm.score("valves", ["A camshaft opens them."])
    text = tokenizer.decode(result.prompt_token_ids)
    assert "<Query>: valves\n<Document>: A camshaft opens them.<|im_end|>" in text
    logprobs = reference_logprobs(load_reference(folder), result.prompt_token_ids)[-1]
    yes, no = np.exp(logprobs[tokenizer.convert_tokens_to_ids(["yes", "no"])])
    assert result.outputs.score == pytest.approx(yes / (yes + no), abs=1e-4)


def compare_with_plain(model, reference):
    """Exact arithmetic gives the plain weights' logprobs, and the default their perplexity."""
    tokens = AutoTokenizer.from_pretrained(REAL_MODEL).encode("\n".join(topics.values())[:20000])
    pieces = [tokens[start : start + 512] for start in range(0, 2048, 512)]
    expected = np.array(
        [reference_logprobs(reference, each)[range(511), each[1:]] for each in pieces]
    )
    found = {}
    for dtype, count in (("float32", 1), ("auto", len(pieces))):
        with LLM(model, dtype=dtype) as llm:
            results = llm.generate(pieces[:count], SamplingParams(max_tokens=1, prompt_logprobs=0))
        found[dtype] = np.array(
            [
                [
                    its[token].logprob
                    for its, token in zip(
                        each.prompt_logprobs[1:], each.prompt_token_ids[1:], strict=True
                    )
                ]
                for each in results
            ]
        )
    error = np.abs(found["float32"] - expected[:1]).max()
    change = np.exp(expected.mean() - found["auto"].mean()) - 1
    print(f"\nRESULT logprobs within {error:.1e}, and perplexity {change:+.2%}")
    assert error < 1e-3 and abs(change) < 0.005


@pytest.mark.parametrize(
    "recipe",
    [
        "auto_awq",
        "auto_gptq",
        "auto_round",
        "W4A16",
        "W4A16_ASYM",
        "W8A8",
        "FP8_DYNAMIC",
        "FP8_BLOCK",
        "NVFP4A16",
        "MXFP4A16",
    ],
)
def test_smollm2_quantized_by_a_formats_own_tool(recipe, tmp_path):
    script = Path(__file__).parent / "support" / "quantize_with_tools.py"
    subprocess.run([PYTHON, script, download(REAL_MODEL), recipe, tmp_path], check=True)
    [config] = (tmp_path / "quantized").rglob("config.json")
    reference = load_reference(tmp_path / "plain")
    if "NVFP4" in recipe:  # the tool expands it only to bfloat16, which ours must round to
        files = [str(config.parent / "model.safetensors")]
        ours = SafetensorsCheckpoint(files, quantized=QuantizedFormat("compressed-tensors"))
        for name, parameter in reference.named_parameters():
            if "proj" in name:
                exact = torch.tensor(ours.read(name, *parameter.shape).dequantize())
                assert torch.allclose(exact, parameter, rtol=2**-8 + 1e-6, atol=0)
                parameter.data = exact
    compare_with_plain(config.parent, reference)


def test_smollm2_with_every_iq_type(tmp_path):
    """Only its down matrices have rows that these types' blocks divide."""
    writer = gguf.GGUFWriter(tmp_path / "imatrix.gguf", "llama")
    flags = ["--imatrix", tmp_path / "imatrix.gguf"]
    for layer, type_name in enumerate(IQ_TYPES * 2, 12):
        name = f"blk.{layer}.ffn_down.weight"
        writer.add_tensor(f"{name}.in_sum2", np.ones((1, 1536), np.float32))
        writer.add_tensor(f"{name}.counts", np.ones((1, 1), np.float32))
        flags += ["--tensor-type", f"blk.{layer}.ffn_down={type_name}"]
    writer.add_array("imatrix.datasets", ["ones"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    files = convert(download(REAL_MODEL), tmp_path / "f32.gguf"), tmp_path / "mixed.gguf"
    subprocess.run([LLAMA_CPP / "build/bin/llama-quantize", *flags, *files, "Q8_0"], check=True)

    tensors = {each.name: each for each in gguf.GGUFReader(files[1]).tensors}
    assert {each.tensor_type.name.lower() for each in tensors.values()} > set(IQ_TYPES)
    reference = load_reference(REAL_MODEL)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 30)
    for name, parameter in reference.named_parameters():
        tensor = tensors[names.get_name(name, try_suffixes=[".weight"])]
        weights = gguf.dequantize(tensor.data, tensor.tensor_type)
        if "q_proj" in name or "k_proj" in name:
            weights = weights.reshape(-1, 32, 2, 576).swapaxes(1, 2).reshape(weights.shape)
        parameter.data = torch.tensor(weights)
    compare_with_plain(files[1], reference)


def test_a_trained_adapter_on_a_q4_k_m_base(tmp_path):
    train_adapter(tmp_path / "adapter")
    whole = convert(download(REAL_MODEL), tmp_path / "model.gguf")
    quantize = [LLAMA_CPP / "build/bin/llama-quantize", whole, tmp_path / "q4.gguf", "Q4_K_M"]
    subprocess.run(quantize, check=True)
    chat = [{"role": "user", "content": "How high is the tallest mountain?"}]
    loras = [None, LoRARequest("a", 1, tmp_path / "adapter")]
    with LLM(tmp_path / "q4.gguf") as llm:
        base, tuned = llm.chat([chat, chat], SamplingParams(temperature=0), lora_request=loras)
    assert tuned.outputs[0].text == LEARNED and "Arr" not in base.outputs[0].text
