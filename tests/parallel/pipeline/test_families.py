"""Models of many families under pipeline. Each trains as it does unsplit, or is refused with the reason."""

from functools import partial
from importlib.util import find_spec

import pytest
import torch
from torch import nn
from torch.nn import functional

from tasks.language_model import LanguageModel
from tasks.models.cnn import CNN
from tasks.models.gpt import GPT
from tasks.models.resnet import ResNet
from tests.lightning.package import pl
from tests.parallel.pipeline.running import Cases, assert_as_unsplit, assert_refused, fit
from tests.tasks import language_models
from tests.tasks.language_models import VOCABULARY, padded_batch
from trainer.blocks import Pipeline
from trainer.engine.lightning.packages import adapt

transformers = pytest.importorskip("transformers", reason="needs the huggingface extra")

INTERLEAVED, WHOLE_BATCHES = Pipeline(schedule="interleaved"), Pipeline(micro_batches=1)
TEXTS = [padded_batch(), padded_batch((5, 17, 8), seed=1)]
IMAGES = [
    {"pixel_values": torch.randn(rows, 3, 32, 32, generator=torch.Generator().manual_seed(rows))}
    | {"labels": torch.arange(rows) % 2}
    for rows in (4, 3)
]
SOUNDS = [{"input_values": IMAGES[0]["pixel_values"].flatten(1), "labels": IMAGES[0]["labels"]}]
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def sgd(task):
    return torch.optim.SGD(task.parameters(), lr=0.01, momentum=0.9)


class OwnLoss(pl.LightningModule):
    """As people write a task for transformers: the model's own loss, and its own ``generate``."""

    def __init__(self, model):
        super().__init__()
        self.model = model.train()

    def training_step(self, batch, batch_idx):
        return self.model(**batch).loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx), batch_size=1)

    def predict_step(self, batch, batch_idx):
        if not (hasattr(self.model, "can_generate") and self.model.can_generate()):
            return self.training_step(batch, batch_idx)
        options = {"output_logits": True, "return_dict_in_generate": True, "num_beams": 1 + batch_idx}
        output = self.model.generate(batch["input_ids"][:2, :4], max_new_tokens=3, **options)
        return output.sequences, torch.stack(output.logits) / 10

    configure_optimizers = sgd


class Classifying(OwnLoss):
    def training_step(self, batch, batch_idx):
        return functional.cross_entropy(self.model(batch["pixel_values"]), batch["labels"])


class TorchTransformer(OwnLoss):
    def __init__(self):
        super().__init__(nn.Transformer(16, 2, 2, 2, 24, dropout=0.0, batch_first=True))
        self.embed, self.head = nn.Embedding(VOCABULARY, 16), nn.Linear(16, VOCABULARY)

    def training_step(self, batch, batch_idx):
        x, padding = self.embed(batch["input_ids"]), batch["attention_mask"] == 0
        x = self.model(x, x, src_key_padding_mask=padding, memory_key_padding_mask=padding)
        return functional.cross_entropy(self.head(x).transpose(1, 2), batch["labels"])


class Recurrent(OwnLoss):
    def __init__(self):
        super().__init__(nn.ModuleList(nn.LSTM(16, 16, batch_first=True) for _ in range(3)))
        self.embed, self.head = nn.Embedding(VOCABULARY, 16), nn.Linear(16, VOCABULARY)

    def training_step(self, batch, batch_idx):
        x = self.embed(batch["input_ids"])
        for layer in self.model:
            x, _ = layer(x)
        return functional.cross_entropy(self.head(x).transpose(1, 2), batch["labels"])


class Generating(LanguageModel):
    def predict_step(self, batch, batch_idx):
        return self.generate(batch["input_ids"][0, :4].tolist(), 4, temperature=0, context=64)

    configure_optimizers = sgd


def auto(kind, family, **settings):
    config = transformers.AutoConfig.for_model(family, **settings)
    rates = [key for key, value in vars(config).items() if "drop" in key and isinstance(value, float)]
    config.update(dict.fromkeys(set(rates) - settings.keys(), 0.0))
    return OwnLoss(getattr(transformers, f"AutoModelFor{kind}").from_config(config))


def causal(family, **settings):
    return OwnLoss(language_models.build(family, **settings))


def built_in_task(family, aux_loss=False):
    model = GPT(VOCABULARY, 64, 4, 32, 4) if family == "gpt" else language_models.build(family)
    return adapt(Generating(model, aux_loss, chunked_head=True, packing=True), pl.Callback())


def timm_model(name, **settings):
    return Classifying(pytest.importorskip("timm").create_model(name, num_classes=2, **settings))


def seq2seq(family, **settings):
    return auto("Seq2SeqLM", family, **TOKENS, decoder_start_token_id=0, d_model=32, **settings)


def vision(family, **settings):
    return auto("ImageClassification", family, **settings)


BART = {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 2, "attention_heads": 4, "ffn_dim": 48}.items()
}
FAMILIES = ("llama", "gpt2", "gemma2", "mixtral", "gpt_oss", "opt", "bloom", "mamba", "lfm2", "qwen3")
EXACT = {
    **{family: (partial(causal, family), TEXTS, Pipeline()) for family in FAMILIES},
    "gpt, packed and chunked": (partial(built_in_task, "gpt"), TEXTS, INTERLEAVED),
    "llama, packed and chunked": (partial(built_in_task, "llama"), TEXTS, Pipeline(micro_batches=2)),
    "gemma2, packed and chunked": (partial(built_in_task, "gemma2"), TEXTS, Pipeline(micro_batches=2)),
    "bert": (partial(auto, "MaskedLM", "bert", **SMALL, **TOKENS), TEXTS, Pipeline()),
    "modernbert": (partial(auto, "MaskedLM", "modernbert", **SMALL, **TOKENS), TEXTS, Pipeline()),
    "t5": (partial(seq2seq, "t5", num_layers=2, num_heads=4, d_kv=8, d_ff=48), TEXTS, INTERLEAVED),
    "bart": (partial(seq2seq, "bart", **BART), TEXTS, INTERLEAVED),
    "vit": (partial(vision, "vit", **SMALL, image_size=32, patch_size=8), IMAGES, Pipeline()),
    "swin": (
        partial(vision, "swin", image_size=32, embed_dim=8, depths=[2, 2], num_heads=[2, 2], window_size=2),
        IMAGES,
        INTERLEAVED,
    ),
    "convnext": (partial(vision, "convnext", hidden_sizes=[8] * 4, depths=[1] * 4), IMAGES, Pipeline()),
    "cnn": (lambda: Classifying(CNN(2, 3, 32, (4, 4, 8), 8, dropout=0)), IMAGES, WHOLE_BATCHES),
    "resnet": (lambda: Classifying(ResNet(2, 3, 32, width=4)), IMAGES, WHOLE_BATCHES),
    "nn.Transformer": (TorchTransformer, TEXTS, INTERLEAVED),
    "nn.LSTM": (Recurrent, TEXTS, Pipeline()),
}
# The cases share a launch, which a skip in one of them would end.
if find_spec("timm"):
    EXACT["timm vit"] = partial(timm_model, "test_vit", img_size=32), IMAGES, Pipeline()
    EXACT["timm efficientnet"] = partial(timm_model, "test_efficientnet"), IMAGES, WHOLE_BATCHES
REFUSED = {
    "router loss": (partial(built_in_task, "mixtral", aux_loss=True), TEXTS, "such as an auxiliary loss"),
    "albert": (partial(auto, "MaskedLM", "albert", **SMALL, **TOKENS), TEXTS, "needs at least 2 layers"),
    "wav2vec2": (
        partial(auto, "AudioClassification", "wav2vec2", **SMALL, conv_dim=[8] * 7, layerdrop=0.1),
        SOUNDS,
        "Set layerdrop to 0",
    ),
}


def run(name, split=True):
    make_task, data, pipeline = EXACT.get(name) or (*REFUSED[name][:2], Pipeline())
    return fit(make_task, [pipeline] if split else [], data, predict=True)


CASES = Cases(2, run, EXACT | REFUSED, quick=["llama", "llama, packed and chunked", "nn.LSTM"])


@pytest.mark.parametrize("name", CASES.parameters(EXACT))
def test_training_validation_and_generation_give_the_unsplit_results(name):
    assert_as_unsplit(CASES[name], run(name, split=False))


@pytest.mark.parametrize("name", CASES.parameters(REFUSED))
def test_a_family_that_cannot_be_cut_is_refused_with_the_reason(name):
    assert_refused(CASES[name], REFUSED[name][2])
