import gzip
import struct

import numpy as np
import pytest
import pytorch_lightning as pl
import torch


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    torch.manual_seed(0)


@pytest.fixture
def trainer():
    def build(**options):
        quiet = dict.fromkeys(
            ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
        )
        return pl.Trainer(accelerator="cpu", **quiet, **options)

    return build


@pytest.fixture
def write_idx():
    def write(path, values):
        values = np.asarray(values, np.uint8)
        raw = struct.pack(f">4B{values.ndim}I", 0, 0, 8, values.ndim, *values.shape) + values.tobytes()
        path.write_bytes(gzip.compress(raw) if path.suffix.lower() == ".gz" else raw)

    return write


@pytest.fixture(scope="session")
def prose():
    from pydoc_data.topics import topics

    return topics["assignment"] + "Café, naïve: 日本語のテキスト。\n"


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory, prose):
    """Folders of a tiny GPT-2, stored in 16 bits and with no padding token, and of a tiny BERT."""
    transformers = pytest.importorskip("transformers", reason="needs the huggingface extra")
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    torch.manual_seed(0)
    root = tmp_path_factory.mktemp("pretrained")
    pairs = Tokenizer(models.BPE())
    pairs.pre_tokenizer, pairs.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    pairs.train_from_iterator(
        [prose], trainers.BpeTrainer(vocab_size=400, special_tokens=["<end>"], initial_alphabet=alphabet)
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=pairs, eos_token="<end>").save_pretrained(
        root / "gpt2"
    )
    config = transformers.GPT2Config(
        vocab_size=400, n_positions=32, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(config).bfloat16().save_pretrained(root / "gpt2")

    words = Tokenizer(models.BPE(unk_token="[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Metaspace()
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
    words.train_from_iterator([prose], trainers.BpeTrainer(vocab_size=200, special_tokens=special))
    words.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="[PAD]", unk_token="[UNK]"
    )
    tokenizer.save_pretrained(root / "bert")
    config = transformers.BertConfig(
        vocab_size=200,
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=32,
    )
    transformers.BertForMaskedLM(config).save_pretrained(root / "bert")
    return {name: str(root / name) for name in ("gpt2", "bert")}
