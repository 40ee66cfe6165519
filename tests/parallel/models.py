"""The tasks on which split runs are compared with unsplit ones."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional

from tasks.language_model import LanguageModel
from tasks.models.gpt import GPT

# Odd, so that neither the vocabulary nor the sequence divides evenly.
VOCABULARY, LENGTH = 37, 7
WIDTH, HEADS = 32, 4


def gpt(layers=2, dropout=0.0):
    return LanguageModel(GPT(VOCABULARY, LENGTH, layers, WIDTH, HEADS, dropout))


def hugging_face(model_type, **settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    sizes = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_hidden_layers": 2}
    config = AutoConfig.for_model(model_type, **tokens | sizes | {"initializer_range": 0.1} | settings)
    return LanguageModel(AutoModelForCausalLM.from_config(config).train())


def llama(layers=2, dropout=0.0, **settings):
    """With tied embeddings and grouped-query attention."""
    sizes = {"num_hidden_layers": layers, "num_key_value_heads": 2, "intermediate_size": 64}
    return hugging_face("llama", **sizes | settings, tie_word_embeddings=True, attention_dropout=dropout)


def gpt2(layers=2, dropout=0.0):
    dropouts = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), dropout)
    return hugging_face("gpt2", num_hidden_layers=layers, n_positions=LENGTH, **dropouts)


class OwnLayer(nn.Module):
    """Attention with separate projections, and an MLP whose gate and values come from one matrix."""

    def __init__(self, dropout):
        super().__init__()
        self.n_heads = HEADS
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.wq, self.wk, self.wv, self.wo = (nn.Linear(WIDTH, WIDTH, bias=part != "k") for part in "qkvo")
        self.gate_up, self.down = nn.Linear(WIDTH, 2 * 48), nn.Linear(48, WIDTH)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        normed = self.first_norm(x)
        heads = (w(normed).unflatten(-1, (self.n_heads, -1)) for w in (self.wq, self.wk, self.wv))
        mixed = functional.scaled_dot_product_attention(*(h.transpose(1, 2) for h in heads))
        x = x + self.dropout(self.wo(mixed.transpose(1, 2).flatten(2)))
        gate, up = self.gate_up(self.second_norm(x)).chunk(2, -1)
        return x + self.down(self.dropout(functional.silu(gate) * up))


class OwnTask(pl.LightningModule):
    """A user's task, which knows nothing of this project: regression on a sequence of tokens."""

    def __init__(self, layers=2, dropout=0.0, layer=OwnLayer):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(layer(dropout) for _ in range(layers))
        self.readout = nn.Linear(WIDTH, 1)

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.readout(x).squeeze(-1)

    def loss(self, batch):
        return functional.mse_loss(self(batch[0]), batch[1] / VOCABULARY)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), batch_size=len(batch[0]), sync_dist=True)


MODELS = {"gpt": gpt, "llama": llama, "gpt2": gpt2, "own": OwnTask}


def build(model, **settings):
    """``model`` is a name in ``MODELS``, or a function that returns a task."""
    torch.manual_seed(0)
    return MODELS.get(model, model)(**settings)


def rows(count, seed=0):
    """Rows of inputs, and of the tokens that follow them."""
    tokens = torch.randint(VOCABULARY, (count, LENGTH + 1), generator=torch.Generator().manual_seed(seed))
    return torch.utils.data.TensorDataset(tokens[:, :-1], tokens[:, 1:])
