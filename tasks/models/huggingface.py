"""Models from transformers, by hub name or folder. No code that comes with a model is run."""

import difflib
from typing import Any

import torch
from pydantic import ConfigDict, NonNegativeInt, PositiveInt, validate_call
from safetensors import SafetensorError
from torch import nn

from ..extras import pretrained_source, require
from ..padding import fit_padding

_KEY = "model.name_or_path"


@validate_call
def causal_lm(
    name_or_path: str,
    pretrained: bool = True,
    config: dict[str, Any] | None = None,
    vocab_size: PositiveInt | None = None,
    context: PositiveInt | None = None,
) -> nn.Module:
    """Loads a causal language model with ``AutoModelForCausalLM``.

    Args:
        name_or_path: A name on the Hugging Face hub, or a folder that ``save_pretrained`` wrote.
        pretrained: Whether to load the weights. If not, only the architecture is used.
        config: Values that replace those in the model's ``config.json``.
        vocab_size: The data's vocabulary size, which is checked against the model's.
        context: The data's maximum sequence length, which is checked against the model's.

    Returns:
        The model, in fp32 and in training mode.
    """
    model = _load("AutoModelForCausalLM", name_or_path, pretrained, _config(name_or_path, config))
    _check_data_fits(model, name_or_path, vocab_size, context)
    if _attends_to_later_tokens(model):
        raise ValueError(
            f"{_KEY}: {name_or_path} lets each token see the later ones, so it would copy the next token and "
            "not predict it. Name a causal model, such as distilbert/distilgpt2."
        )
    model.made_for = "language_model"
    return model.train()


@validate_call(config=ConfigDict(coerce_numbers_to_str=True))
def classifier(
    name_or_path: str,
    labels: list[str],
    pretrained: bool = True,
    config: dict[str, Any] | None = None,
    vocab_size: PositiveInt | None = None,
    context: PositiveInt | None = None,
    pad_token_id: NonNegativeInt | None = None,
) -> nn.Module:
    """Loads a text classifier with ``AutoModelForSequenceClassification``.

    Args:
        name_or_path: A name on the Hugging Face hub, or a folder that ``save_pretrained`` wrote.
        labels: The names of the classes. They go into the model's config, so an export has them. A
            pretrained head of another size is replaced.
        pretrained: Whether to load the weights. If not, only the architecture is used.
        config: Values that replace those in the model's ``config.json``.
        vocab_size: The data's vocabulary size, which is checked against the model's.
        context: The data's maximum sequence length, which is checked against the model's.
        pad_token_id: The token that the data pads with.

    Returns:
        The model, in fp32 and in training mode. It takes batches that are padded on either side.
    """
    settings = _config(name_or_path, config)
    settings.id2label = dict(enumerate(labels))
    settings.label2id = {label: index for index, label in enumerate(labels)}
    settings.problem_type = "single_label_classification"
    if pad_token_id is not None:
        # A decoder classifies by the last token that is not padding.
        settings.get_text_config().pad_token_id = pad_token_id
    kind = "AutoModelForSequenceClassification"
    model = _load(kind, name_or_path, pretrained, settings, ignore_mismatched_sizes=True)
    _check_data_fits(model, name_or_path, vocab_size, context)
    fit_padding(model)
    model.made_for = "classification"
    return model.train()


def _config(name: str, changes: dict[str, Any] | None) -> Any:
    auto = require("transformers", "model._target_").AutoConfig
    with pretrained_source(_KEY, name) as source:
        config, unknown = auto.from_pretrained(
            source, trust_remote_code=False, return_unused_kwargs=True, **changes or {}
        )
    if misspelled := unknown.keys() & (changes or {}).keys():
        key = min(misspelled)
        near = difflib.get_close_matches(key, list(config.to_dict()), n=3, cutoff=0.4)
        hint = f"Did you mean {' or '.join(near)}?" if near else "Its config.json lists them."
        raise ValueError(f"model.config.{key}: {name} has no such setting. {hint}")
    return config


def _load(kind: str, name: str, pretrained: bool, config: Any, **options: Any) -> Any:
    auto = getattr(require("transformers", "model._target_"), kind)
    # Many checkpoints are stored in 16 bits, in which small updates are rounded away.
    common = {"dtype": torch.float32, "trust_remote_code": False}
    with pretrained_source(_KEY, name) as source:
        if not pretrained:
            return auto.from_config(config, **common)
        try:
            model, report = auto.from_pretrained(
                source, config=config, output_loading_info=True, **common, **options
            )
        except (RuntimeError, SafetensorError) as error:
            raise ValueError(error) from error
    # Only the head and the pooler may be randomly initialized.
    not_loaded = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    prefix = f"{model.base_model_prefix}."
    lost = sorted(key for key in not_loaded if key.startswith(prefix) and "pooler" not in key)
    if lost:
        raise ValueError(
            f"{_KEY}: {name} has no weights that fit {len(lost)} of the model's tensors, such as {lost[0]}. "
            "Check model.config, or set model.pretrained=false to start from random weights."
        )
    return model


def _check_data_fits(model: Any, name: str, vocab_size: int | None, context: int | None) -> None:
    known = model.get_input_embeddings().weight.shape[0]
    if vocab_size and vocab_size > known:
        raise ValueError(
            f"model.vocab_size: the data's vocabulary has {vocab_size} tokens, but that of {name} has "
            f"{known}. Set data.tokenizer to the model's own."
        )
    longest = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    positions = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if (padding := getattr(positions, "padding_idx", None)) is not None:
        # RoBERTa counts positions from after its padding index.
        longest -= padding + 1
    if context and 0 < longest < context:
        raise ValueError(
            f"model.context: {name} takes at most {longest} tokens, but the data has up to {context}. "
            f"Set data.context={longest} or less."
        )


def _attends_to_later_tokens(model: Any) -> bool:
    """Whether the model is bidirectional. transformers loads BERT as a causal model with only a warning."""
    last = model.get_input_embeddings().weight.shape[0] - 1
    tokens = torch.tensor([[last // 2, last // 3], [last // 2, last]])
    with torch.no_grad():
        one, other = model.eval()(tokens, attention_mask=torch.ones_like(tokens)).logits[:, 0]
    return bool((one - other).abs().max() > 1e-4 * one.std())
