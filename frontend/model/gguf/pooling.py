"""Translates how a GGUF file embeds or reranks into the files of sentence-transformers."""

import json
import re
from typing import Any

from camshaft.frontend.model.families import CLASSIFIER_SUFFIX
from camshaft.frontend.model.families.options import Unsupported, check_value
from camshaft.frontend.model.gguf.tensors import Tensors

_MODES = {1: "mean", 2: "cls", 3: "lasttoken"}  # by llama.cpp's number
# For each family of encoders, its class, and its names for the tensors of a classifier
_CLASSIFIERS = {
    "bert": ("Bert", {"cls": "pooler.dense", "cls.output": "classifier"}),
    "modernbert": (
        "ModernBert",
        {"cls": "head.dense", "cls.norm": "head.norm", "cls.output": "classifier"},
    ),
}
_Module = tuple[str, dict[str, Any]]  # its class, and its config.json


def write_pooling_files(
    metadata: dict[str, Any], tensors: Tensors, config: dict[str, Any]
) -> dict[str, Any]:
    """Returns files by name, or none if it generates. It edits `tensors` and `config` to match."""
    prefix = metadata["general.architecture"] + "."
    given = {key.removeprefix(prefix): value for key, value in metadata.items()}
    if "cls.output.weight" in tensors and config["model_type"] not in _CLASSIFIERS:
        return _score_by_answers(given)
    if "cls.output.weight" in tensors or "cls.weight" in tensors:
        config |= _rename_classifier(given, tensors, config["model_type"])
        return {}
    if not (pooling_type := given.get("pooling_type")):
        return {}
    check_value("pooling_type", pooling_type, _MODES)
    modules: list[_Module] = [("Pooling", {"pooling_mode": _MODES[pooling_type]})]
    for name in ("dense_2", "dense_3"):
        if weight := tensors.pop(f"{name}.weight", None):
            folder = f"{len(modules) + 1}_Dense"
            tensors[f"{folder}/linear.weight"] = weight
            if bias := tensors.pop(f"{name}.bias", None):
                tensors[f"{folder}/linear.bias"] = bias
            dense = {"out_features": weight.shape[0], "bias": bool(bias)}
            modules.append(("Dense", dense | {"activation_function": "torch.nn.Identity"}))
    return _as_files([*modules, ("Normalize", {})])  # llama.cpp and Ollama normalize by default


def _rename_classifier(given: dict[str, Any], tensors: Tensors, family: str) -> dict[str, Any]:
    check_value("family with a classifier", family, _CLASSIFIERS)
    stem, names = _CLASSIFIERS[family]
    config = {
        "architectures": [stem + CLASSIFIER_SUFFIX],
        "classifier_bias": "cls.bias" in tensors,
        "classifier_pooling": _MODES[given.get("classifier.pooling_type", 1)],
        "classifier_activation": given.get("classifier.activation"),
    }
    for theirs, ours in names.items():
        if f"{theirs}.weight" not in tensors:
            raise Unsupported(
                f"its classifier has no {theirs}.weight. llama.cpp's converter drops that from "
                "BERT's rerankers, which changes their scores. Use the original model."
            )
        for kind in ("weight", "bias"):
            if tensor := tensors.pop(f"{theirs}.{kind}", None):
                tensors[f"{ours}.{kind}"] = tensor
    *labels, _ = tensors["classifier.weight"].shape
    return config | {"num_labels": labels[0] if labels else 1}


def _score_by_answers(given: dict[str, Any]) -> dict[str, Any]:
    """The converter has cut the head down to the rows of "yes" and "no"."""
    check_value("classifier's labels", given.get("classifier.output_labels"), (["yes", "no"],))
    pieces = re.split("{(query|document)}", given["tokenizer.chat_template.rerank"])
    expressions = [
        f"(messages | selectattr('role', 'eq', '{piece}') | first).content"
        if n % 2
        else json.dumps(piece, ensure_ascii=False)
        for n, piece in enumerate(pieces)
    ]
    message = {"method": "forward", "method_output_name": "logits", "format": "flat"}
    return _as_files([("LogitScore", {"true_token_id": 0, "false_token_id": 1})]) | {
        "chat_template.jinja": "{{ " + " ~ ".join(expressions) + " }}",
        "config_sentence_transformers.json": {"model_type": "CrossEncoder"},
        "sentence_bert_config.json": {
            "transformer_task": "text-generation",
            "modality_config": {"message": message},
            "module_output_name": "causal_logits",
        },
    }


def _as_files(modules: list[_Module]) -> dict[str, Any]:
    listed = [{"type": "Transformer", "path": ""}]
    files = {}
    for number, (kind, config) in enumerate(modules, 1):
        listed.append({"type": kind, "path": f"{number}_{kind}"})
        files[f"{number}_{kind}/config.json"] = config
    return files | {"modules.json": listed}
