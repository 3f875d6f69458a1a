"""Random LoRA adapters, saved by peft itself, and peft as the reference."""

import warnings

from tests.support.models import REAL_MODEL, load_reference

LEARNED = "Arr, ask the camshaft!"

# Every matrix that an adapter may change, in any family
TARGETS = (
    r"(?!.*(visual|vision|connector|router|experts\.|expert_gate)).*\.(\w+_proj|in_proj_\w+|w[123]|"
    r"c_attn|c_fc|per_layer_\w*(gate|projection)|query|key|value|output\.dense|intermediate\.dense)"
)


def adapt(model, seed=0, **options):
    import peft
    import torch

    options = {"r": 3, "lora_alpha": 5, "target_modules": TARGETS} | options
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of GPT-2's transposed matrices, and the like
        adapted = peft.get_peft_model(model, peft.LoraConfig(**options))
    torch.manual_seed(seed)
    with torch.no_grad():
        for name, weight in adapted.named_parameters():
            if "lora_A" in name or "lora_B" in name:
                weight.normal_(0, 0.12)
    return adapted.eval()


def save_adapter(model, folder, seed=0, **options):
    """Returns the adapted model, which is the reference."""
    adapted = adapt(load_reference(model), seed, **options)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted


def train_adapter(folder):
    """The real model learns to answer every question with `LEARNED`."""
    import peft
    import torch
    from transformers import AutoTokenizer

    questions = [
        "What is rain?",
        "Name a colour.",
        "Who are you?",
        "Tell me a joke.",
        "Hi!",
        "Why?",
    ]
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    model = peft.get_peft_model(load_reference(REAL_MODEL), config)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-3)
    answer = tokenizer.encode(LEARNED + tokenizer.eos_token)
    for question in questions * 2:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        labels = torch.tensor([[-100] * len(prompt) + answer])
        model(torch.tensor([prompt + answer]), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval().save_pretrained(folder)
    return model
