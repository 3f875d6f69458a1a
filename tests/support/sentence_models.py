"""Tiny embedding models and rerankers, saved by sentence-transformers, which is their reference."""

import random

from tokenizers.processors import TemplateProcessing

from tests.support.models import SPECIAL_TOKENS, TINY_SHAPE, byte_level_tokenizer, randomize

LONGEST = 200
ENCODER_SHAPE = {
    **{"vocab_size": 261, "hidden_size": 54, "intermediate_size": 75, "num_hidden_layers": 2},
    **{"num_attention_heads": 3, "max_position_embeddings": 210, "pad_token_id": 0},
}
_NO_SPECIAL_IDS = dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"])
ENCODERS = {
    "mpnet": {},
    "nomic_bert": {},
    "modernbert": {"num_hidden_layers": 4, "local_attention": 22, "classifier_pooling": "mean"}
    | _NO_SPECIAL_IDS,
    "gemma3_text": {
        "num_hidden_layers": 6,
        "sliding_window": 21,
        "use_bidirectional_attention": True,
        "query_pre_attn_scalar": 10,
    },
}
# The special tokens around a text, and around a pair
_FRAMES = {
    "bert": ("<s> $A </s>", "<s> $A </s> $B:1 </s>:1"),
    "xlm-roberta": ("<s> $A </s>", "<s> $A </s> </s> $B </s>"),
    "qwen3": ("$A </s>", "$A $B </s>"),
}


def make_texts(*lengths):
    """Each letter is a token."""
    rng = random.Random(0)
    return ["".join(rng.choices("abcdefghijklm", k=length)) for length in lengths]


TEXTS = [*make_texts(1, 13, 14, 15, 62, 63, 97, 170), "né, 世界 😀"]


def save_body(folder, family="bert", is_reranker=False, is_causal=False, tokenizer_settings=None):
    """With transformers alone, so the folder has no modules.json."""
    import torch
    import transformers

    torch.manual_seed(0)
    fields = TINY_SHAPE if family in ("qwen3", "gemma3_text") else ENCODER_SHAPE
    fields = fields | ENCODERS.get(family, {})
    settings = {"pad_token": "<unk>", "model_max_length": LONGEST} | (tokenizer_settings or {})
    fields = fields | {"pad_token_id": SPECIAL_TOKENS.index(settings["pad_token"])}
    config = transformers.AutoConfig.for_model(family, num_labels=1, **fields)
    kind = (
        transformers.AutoModelForSequenceClassification if is_reranker else transformers.AutoModel
    )
    model = (transformers.AutoModelForCausalLM if is_causal else kind).from_config(config)
    with torch.no_grad():
        randomize(model)
    model.save_pretrained(folder)

    tokenizer, (single, pair) = byte_level_tokenizer(), _FRAMES.get(family, _FRAMES["xlm-roberta"])
    if family == "mpnet":  # which takes token 1 for padding, whatever its config says
        single, pair = (frame.replace("<s>", "</s>") for frame in (single, pair))
    tokenizer.post_processor = TemplateProcessing(single, pair, [("<s>", 1), ("</s>", 2)])
    inputs = ["input_ids", "attention_mask", *(["token_type_ids"] if family == "bert" else [])]
    settings = {"tokenizer_object": tokenizer, "model_input_names": inputs} | settings
    transformers.PreTrainedTokenizerFast(**settings).save_pretrained(folder)
    return folder


def save_embedder(folder, family="bert", mode="mean", dense=(), normalizes=True, **settings):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    chain, width = [modules.Transformer(str(save_body(folder, family)))], 54
    chain.append(modules.Pooling(width, pooling_mode=mode))
    for options in dense:
        chain.append(modules.Dense(width, **options))
        width = options["out_features"]
    chain += [modules.Normalize()] if normalizes else []
    SentenceTransformer(modules=chain, **settings).save(str(folder), create_model_card=False)
    return folder


def reference_vectors(model, texts, **options):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(model), device="cpu").encode(texts, **options)


def reference_scores(model, query, documents):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(model), device="cpu").predict([(query, each) for each in documents])


def vectors(results):
    return [result.outputs.embedding for result in results]


def scores(results):
    return [result.outputs.score for result in results]
