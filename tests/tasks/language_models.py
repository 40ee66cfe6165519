"""Tiny transformers models of many families, padded batches, and plain transformers' results for them."""

import torch

VOCABULARY = 97
LENGTHS = (13, 4, 22, 9)

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.2,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
_NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}

# The windows are longer than the examples of the task's own check, and shorter than those of the tests.
PACKABLE = {
    "llama": {"tie_word_embeddings": True},
    "gpt2": _NO_DROPOUT,
    "gemma2": {
        "sliding_window": 11,
        "attn_logit_softcapping": 0.5,
        "final_logit_softcapping": 2.0,
        "attn_implementation": "eager",
    },
    "mistral": {"sliding_window": 11},
    "mixtral": _EXPERTS,
    "gpt_oss": {**_EXPERTS, "sliding_window": 11},
    "cohere": {"logit_scale": 0.25},
    "granite": {"logits_scaling": 3.0},
    "phi": {},
    "opt": {"dropout": 0.0, "ffn_dim": 48, "word_embed_proj_dim": 16},
}
UNPACKABLE = {
    "lfm2": {"layer_types": ["conv", "full_attention"], "initializer_range": 0.002},
    "mamba": {},
    "bloom": {},
    "llama4_text": {
        "attention_chunk_size": 11,
        "intermediate_size_mlp": 48,
        "no_rope_layers": [1, 1],
        **_EXPERTS,
    },
}


def build(family, **changes):
    """Returns a model of the family in training mode, with the same weights at each call."""
    import transformers

    settings = {**_COMMON, **{**PACKABLE, **UNPACKABLE}.get(family, {}), **changes}
    attention = settings.pop("attn_implementation", None)
    config = transformers.AutoConfig.for_model(family, **settings)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).train()


def padded_batch(lengths=LENGTHS, seed=0, vocabulary=VOCABULARY):
    """Returns random examples as ``data=chat`` gives them. Their first third is a prompt without labels."""
    generator, lengths = torch.Generator().manual_seed(seed), torch.tensor(lengths)[:, None]
    positions = torch.arange(int(lengths.max()))
    mask = positions < lengths
    tokens = torch.randint(3, vocabulary, mask.shape, generator=generator) * mask
    labels = tokens.where(mask & (positions >= lengths // 3), -100)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


def gradients(model, loss):
    """Returns the loss and the gradients of the model's trainable weights, by name."""
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    found = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
    return {"loss": loss.detach(), **dict(zip(weights, found, strict=True))}


def assert_same(actual, expected, tolerance=1e-4, label=""):
    """Checks each tensor against the largest value of the expected one."""
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        limit = tolerance * max(float(value.abs().max()), 1e-2)
        assert float((actual[name] - value).abs().max()) <= limit, f"{name} {label}"
