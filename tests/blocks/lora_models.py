"""Tiny Hugging Face models and a task for them, shared by the tests of lora."""

import pytorch_lightning as pl
import torch
import transformers

from tests.blocks.harness import adamw, rank

VOCABULARY = 50


def tiny(family="llama", kind="AutoModelForCausalLM", **changes):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    extra = {
        "llama": {"intermediate_size": 96, "tie_word_embeddings": True},
        "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 1, "eos_token_id": 2},
        "mixtral": {"intermediate_size": 32, "num_key_value_heads": 2, "num_local_experts": 2},
        "phi": {"intermediate_size": 96},
        "bert": {"intermediate_size": 96},
    }[family]
    config = transformers.AutoConfig.for_model(family, **sizes | extra | changes)
    torch.manual_seed(0)
    return getattr(transformers, kind).from_config(config).train()


def pretrained(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).train()


def randomize_trained(module):
    torch.manual_seed(1)
    for param in module.parameters():
        if param.requires_grad:
            torch.nn.init.normal_(param, std=0.05)


class Tuning(pl.LightningModule):
    def __init__(self, model, optimizer=None):
        super().__init__()
        self.model, self.build = model, optimizer or adamw()

    def training_step(self, tokens, index):
        return self.model(tokens, labels=tokens, use_cache=False).loss

    def validation_step(self, tokens, index):
        self.validated = self.model(tokens, use_cache=False).logits

    def configure_optimizers(self):
        return self.build(self.model)


def token_batches(count, seed=None, vocabulary=VOCABULARY):
    generator = torch.Generator().manual_seed(rank() if seed is None else seed)
    return list(torch.randint(vocabulary, (count, 2, 8), generator=generator))


PROBE = token_batches(1, seed=99)[0]


@torch.no_grad()
def logits(model):
    return model.eval()(PROBE).logits
