"""Layers and architectures that tensor parallelism must split, or at least get right."""

from functools import partial

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional

from tasks.language_model import LanguageModel
from tests.parallel.models import HEADS, VOCABULARY, WIDTH, OwnTask, hugging_face


class Attending(nn.Module):
    """Fused queries, keys and values. Subclasses change how the heads are made."""

    def __init__(self, dropout):
        super().__init__()
        self.h = HEADS
        self.mix, self.back = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def heads(self, x):
        return [part.unflatten(-1, (self.h, -1)) for part in self.mix(x).chunk(3, -1)]

    def forward(self, x):
        mixed = functional.scaled_dot_product_attention(*(part.transpose(1, 2) for part in self.heads(x)))
        return x + self.back(mixed.transpose(1, 2).flatten(2))


class Interleaved(Attending):
    def heads(self, x):
        return self.mix(x).unflatten(-1, (self.h, 3, -1)).unbind(-2)


class NormedHeads(Attending):
    """One norm for all heads, of whose gradient each rank has a part."""

    def __init__(self, dropout):
        super().__init__(dropout)
        self.norm = nn.LayerNorm(WIDTH // HEADS)

    def heads(self, x):
        query, key, value = super().heads(x)
        return self.norm(query), self.norm(key), value


class NormedAcrossHeads(Attending):
    """Runs on a rank's heads alone, and silently gives something else."""

    def heads(self, x):
        query, key, value = super().heads(x)
        return query, key, value - value.mean(-2, keepdim=True)


class WidthFromInput(Attending):
    """As nanoGPT's attention."""

    def heads(self, x):
        batch, length, width = x.shape
        return [part.view(batch, length, self.h, width // self.h) for part in self.mix(x).split(width, 2)]


class ReadsWeight(Attending):
    def heads(self, x):
        mixed = functional.linear(x, self.mix.weight, self.mix.bias)
        return [part.unflatten(-1, (self.h, -1)) for part in mixed.chunk(3, -1)]


class Penalized(Attending):
    """Keeps a penalty on its split activations, for the task to add to the loss."""

    def heads(self, x):
        heads = super().heads(x)
        self.penalty = heads[0].square().mean()
        return heads


class PenalizedTask(OwnTask):
    def loss(self, batch):
        return super().loss(batch) + sum(layer.penalty for layer in self.layers)


class Observed(Attending):
    """Keeps a statistic of its split activations in a buffer."""

    def __init__(self, dropout):
        super().__init__(dropout)
        self.register_buffer("level", torch.zeros(()))

    def heads(self, x):
        heads = super().heads(x)
        self.level.lerp_(heads[0].detach().abs().mean(), 0.5)
        return heads


class MixesTokens(Attending):
    def forward(self, x):
        return super().forward(x).cumsum(1) / 4


def torchs_layer(dropout):
    return nn.TransformerEncoderLayer(WIDTH, HEADS, 64, dropout, batch_first=True)


def own(layer):
    return partial(OwnTask, layer=layer)


def decoder(model_type, **settings):
    return partial(hugging_face, model_type, **settings)


def bert():
    from transformers import BertConfig, BertForMaskedLM

    dropouts = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    sizes = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_hidden_layers": 2}
    config = BertConfig(vocab_size=VOCABULARY, intermediate_size=64, **sizes, **dropouts)
    return LanguageModel(BertForMaskedLM(config))


class TorchsEncoder(OwnTask):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.TransformerEncoder(torchs_layer(0.0), 2)])


class ModelLoss(OwnTask):
    """For a transformers model that computes its own loss. ``inputs`` makes its arguments from a batch."""

    def __init__(self, model, inputs):
        pl.LightningModule.__init__(self)
        self.model, self.inputs = model.train(), inputs

    def loss(self, batch):
        return self.model(**self.inputs(*batch)).loss


def vit():
    from transformers import ViTConfig, ViTForImageClassification

    def inputs(tokens, targets):
        images = (tokens[:, None, :6, None] * tokens[:, None, None, :6]).sin()
        return {"pixel_values": images, "labels": targets[:, 0] % 3}

    sizes = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_hidden_layers": 2}
    images = {"image_size": 6, "patch_size": 2, "num_channels": 1, "num_labels": 3}
    return ModelLoss(ViTForImageClassification(ViTConfig(intermediate_size=64, **sizes, **images)), inputs)


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    def inputs(tokens, targets):
        return {"input_ids": tokens, "labels": targets[:, :5].contiguous()}

    sizes = {"d_model": WIDTH, "d_kv": WIDTH // HEADS, "d_ff": 64, "num_heads": HEADS, "num_layers": 2}
    config = T5Config(vocab_size=VOCABULARY, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    return ModelLoss(T5ForConditionalGeneration(config), inputs)


_GROUPED = {"num_key_value_heads": 2, "intermediate_size": 64}
STAY_SPLIT = {
    "fused": own(Attending),
    "interleaved": own(Interleaved),
    "normed heads": own(NormedHeads),
    "torch's layer": own(torchs_layer),
}
"""Every pair's activations stay split."""
MORE_THAT_STAY_SPLIT = {
    "one key-value head": decoder("llama", num_key_value_heads=1, intermediate_size=64),
    "eager attention": decoder("llama", **_GROUPED, attn_implementation="eager"),
    "bert": bert,
    "vit": vit,
    "torch's encoder": TorchsEncoder,
    "falcon": decoder("falcon"),
    "llama4": decoder("llama4_text", **_GROUPED, head_dim=8, intermediate_size_mlp=48, num_local_experts=4),
    "mistral": decoder("mistral", **_GROUPED, sliding_window=4),
    "qwen2": decoder("qwen2", **_GROUPED),
    "gemma2": decoder("gemma2", **_GROUPED, head_dim=8),
    "attention probabilities from the layer": decoder(
        "gpt_neo", attention_types=[[["global", "local"], 1]], window_size=4
    ),
    "gpt_neox": decoder("gpt_neox", intermediate_size=64),
    "mixtral": decoder("mixtral", **_GROUPED, num_local_experts=4),
    "opt": decoder("opt", ffn_dim=64, word_embed_proj_dim=WIDTH, dropout=0.0),
    "phi3": decoder("phi3", **_GROUPED),
    "qwen3": decoder("qwen3", **_GROUPED, head_dim=16),
}
GATHERED = {
    "normed across heads": own(NormedAcrossHeads),
    "width from input": own(WidthFromInput),
    "statistic in a buffer": own(Observed),
    "reads its weight": own(ReadsWeight),
    "penalized": partial(PenalizedTask, layer=Penalized),
}
"""Their attention cannot be split by heads."""
MORE_THAT_ARE_GATHERED = {
    "three key-value heads": decoder(
        "llama", hidden_size=48, num_attention_heads=6, num_key_value_heads=3, intermediate_size=64
    ),
    "olmo2": decoder("olmo2", **_GROUPED),
    "keys and values from an earlier layer": decoder(
        "gemma4_text",
        **_GROUPED,
        **dict.fromkeys(("head_dim", "global_head_dim", "hidden_size_per_layer_input"), 8),
        vocab_size_per_layer_input=VOCABULARY,
        num_kv_shared_layers=1,
        layer_types=["full_attention"] * 2,
    ),
    "mamba": decoder("mamba"),
    "t5": t5,
}
