"""Models from transformers, by hub name or folder. No code that comes with a model is run."""

import copy
import difflib
import json
import logging
import shlex
from contextlib import suppress
from typing import Any

import torch
from pydantic import ConfigDict, InstanceOf, NonNegativeInt, PositiveInt, validate_call
from safetensors import SafetensorError
from torch import nn

from ..chat_tokens import ChatTokens, add_chat_tokens
from ..extras import pretrained_source, require
from ..padding import fit_padding
from .pretrained import DtypeName, Loading, from_pretrained, named_dtype

log = logging.getLogger(__name__)

_KEY = "model.name_or_path"
_SEQ2SEQ = "AutoModelForSeq2SeqLM"


@validate_call
def causal_lm(
    name_or_path: str | None,
    pretrained: bool = True,
    config: dict[str, Any] | None = None,
    vocab_size: PositiveInt | None = None,
    context: PositiveInt | None = None,
    dtype: DtypeName | None = None,
    eos_token_id: NonNegativeInt | None = None,
    chat_tokens: InstanceOf[ChatTokens] | None = None,
    loading: InstanceOf[Loading] | None = None,
) -> nn.Module:
    """Loads a causal language model with ``AutoModelForCausalLM``.

    Args:
        name_or_path: A name on the Hugging Face hub, or a folder that ``save_pretrained`` wrote. With
            None, ``config`` describes a new model, and its ``model_type`` names the architecture.
        pretrained: Whether to load the weights. If not, only the architecture is used.
        config: Values that replace those in the model's ``config.json``.
        vocab_size: The data's vocabulary size, which is checked against the model's.
        context: The data's maximum sequence length, which is checked against the model's.
        dtype: The type that the weights are stored in. By default fp32.
        eos_token_id: The end token of a new model. Its ``vocab_size`` and ``context`` are also the data's,
            unless ``config`` sets them.
        chat_tokens: The tokens that a chat template needs. The model gets embeddings for new ones.
        loading: How pretrained weights are read.

    Returns:
        The model, in training mode.
    """
    if name_or_path is None:
        from_data = {
            "vocab_size": vocab_size,
            "max_position_embeddings": context,
            "eos_token_id": eos_token_id,
        }
        settings = _new_config(config or {}, from_data, pretrained)
    else:
        settings = _config(name_or_path, config)
    name = name_or_path or settings.model_type
    model = _load("AutoModelForCausalLM", name, pretrained, settings, dtype, loading)
    if chat_tokens:
        add_chat_tokens(model, chat_tokens)
    _check_data_fits(model, name, vocab_size, context)
    # The trial would make every rank read all of a model of which it needs only a part.
    is_trusted = loading is not None and (
        loading.shapes_only or (loading.open_file is not None and _declares_causality(model))
    )
    if not is_trusted and _attends_to_later_tokens(model):
        raise ValueError(
            f"{_KEY}: {name} lets each token see the later ones, so it would copy the next token and "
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
    dtype: DtypeName | None = None,
    loading: InstanceOf[Loading] | None = None,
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
        dtype: The type that the weights are stored in. By default fp32.
        loading: How pretrained weights are read.

    Returns:
        The model, in training mode. It takes batches that are padded on either side.
    """
    settings = _with_labels(_config(name_or_path, config), labels, pretrained)
    if pad_token_id is not None:
        # A decoder classifies by the last token that is not padding.
        settings.get_text_config().pad_token_id = pad_token_id
    kind = "AutoModelForSequenceClassification"
    model = _load(kind, name_or_path, pretrained, settings, dtype, loading, ignore_mismatched_sizes=True)
    _check_data_fits(model, name_or_path, vocab_size, context)
    fit_padding(model)
    model.made_for = "classification"
    return model.train()


@validate_call(config=ConfigDict(coerce_numbers_to_str=True))
def image_classifier(
    name_or_path: str,
    labels: list[str],
    processor: str | None = None,
    pretrained: bool = True,
    config: dict[str, Any] | None = None,
    input_shape: tuple[PositiveInt, PositiveInt, PositiveInt] | None = None,
    dtype: DtypeName | None = None,
    loading: InstanceOf[Loading] | None = None,
) -> nn.Module:
    """Loads an image classifier with ``AutoModelForImageClassification``.

    Args:
        processor: The name or folder of its image processor. The built-in image data apply it, and the model
            does not. None gives pixels from 0 to 1.
        input_shape: The channels, height and width of the data's images, which are checked against the model.

    The other arguments are as for ``classifier``.
    """
    settings = _with_labels(_config(name_or_path, config), labels, pretrained)
    kind = "AutoModelForImageClassification"
    model = _load(kind, name_or_path, pretrained, settings, dtype, loading, ignore_mismatched_sizes=True)
    if input_shape is not None:
        _check_images_fit(model, name_or_path, input_shape)
    model.made_for = "classification"
    return model.train()


@validate_call
def seq2seq(
    name_or_path: str,
    pretrained: bool = True,
    config: dict[str, Any] | None = None,
    vocab_size: PositiveInt | None = None,
    context: PositiveInt | None = None,
    dtype: DtypeName | None = None,
    loading: InstanceOf[Loading] | None = None,
) -> nn.Module:
    """Loads an encoder-decoder with ``AutoModelForSeq2SeqLM``. The arguments are as for ``causal_lm``."""
    model = _load(_SEQ2SEQ, name_or_path, pretrained, _config(name_or_path, config), dtype, loading)
    _check_data_fits(model, name_or_path, vocab_size, context, ("data.context", "data.target_context"))
    model.made_for = "seq2seq"
    return model.train()


def _with_labels(config: Any, labels: list[str], pretrained: bool) -> Any:
    own = [str(name).casefold() for _, name in sorted((config.id2label or {}).items())]
    spellings = {label.casefold(): label for label in labels}
    if pretrained and sorted(own) == sorted(spellings) and own != list(spellings):
        override = f"data.labels={json.dumps([spellings[name] for name in own], ensure_ascii=False)}"
        log.warning(
            f"{_KEY}: its head has these labels in another order, so it starts with their meanings mixed "
            f"up. To keep what it has learned, add {shlex.quote(override)}."
        )
    config.id2label = dict(enumerate(labels))
    config.label2id = {label: index for index, label in enumerate(labels)}
    config.problem_type = "single_label_classification"
    return config


def _config(name: str, changes: dict[str, Any] | None) -> Any:
    auto = require("transformers", "model").AutoConfig
    with pretrained_source(_KEY, name) as source:
        config, unknown = auto.from_pretrained(
            source, trust_remote_code=False, return_unused_kwargs=True, **changes or {}
        )
    _refuse_unknown(unknown.keys() & (changes or {}).keys(), config, name)
    return config


def _new_config(changes: dict[str, Any], from_data: dict[str, int | None], pretrained: bool) -> Any:
    """Returns the config of the architecture ``changes["model_type"]``, which needs no file."""
    transformers = require("transformers", "model")
    values = dict(changes)
    kind = values.pop("model_type", None)
    if pretrained or kind is None:
        raise ValueError(
            f"{_KEY}: name a model, or set model.pretrained=false and describe a new one in model.config, "
            "starting with its model_type, such as llama."
        )
    if kind not in transformers.CONFIG_MAPPING:
        near = difflib.get_close_matches(str(kind), list(transformers.CONFIG_MAPPING.keys()), n=3, cutoff=0.4)
        raise ValueError(
            f"model.config.model_type: transformers has no {kind}. Try {' or '.join(near or ['llama'])}."
        )
    defaults = transformers.AutoConfig.for_model(kind)
    # rope_theta is short for an entry of rope_parameters.
    known = {*(getattr(defaults, "rope_parameters", None) or ()), "attn_implementation"}
    _refuse_unknown({key for key in values.keys() - known if not hasattr(defaults, key)}, defaults, kind)
    aliases = defaults.attribute_map
    given = {aliases.get(key, key) for key in values}
    for key, value in from_data.items():
        if value is not None and hasattr(defaults, key) and aliases.get(key, key) not in given:
            values[aliases.get(key, key)] = value
    # The defaults belong to the original model's tokenizer.
    values = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None, **values}
    try:
        return transformers.AutoConfig.for_model(kind, **values)
    except Exception as error:  # Its validation raises a class of huggingface_hub's own.
        raise ValueError(f"model.config: {' '.join(str(error).split())}") from error


def _refuse_unknown(keys: set[str], config: Any, name: str) -> None:
    if keys:
        key = min(keys)
        near = difflib.get_close_matches(key, list(config.to_dict()), n=3, cutoff=0.4)
        hint = f"Did you mean {' or '.join(near)}?" if near else "Its config.json lists them."
        raise ValueError(f"model.config.{key}: {name} has no such setting. {hint}")


def _load(
    kind: str,
    name: str,
    pretrained: bool,
    config: Any,
    dtype: DtypeName | None,
    loading: Loading | None,
    **options: Any,
) -> Any:
    auto = getattr(require("transformers", "model"), kind)
    with pretrained_source(_KEY, name) as source:
        if not pretrained:
            return auto.from_config(config, dtype=named_dtype(dtype), trust_remote_code=False)
        try:
            model, report = from_pretrained(auto, source, config, dtype, loading or Loading(), **options)
        except NotImplementedError:
            # It is a RuntimeError, but no fault of the files.
            raise
        except (RuntimeError, SafetensorError) as error:
            raise ValueError(error) from error
    # Only the head and the pooler may be randomly initialized.
    not_loaded = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    # T5 holds its encoder and decoder itself, under no prefix.
    prefix = "" if kind == _SEQ2SEQ and model.base_model is model else f"{model.base_model_prefix}."
    lost = sorted(key for key in not_loaded if key.startswith(prefix) and "pooler" not in key)
    if lost:
        raise ValueError(
            f"{_KEY}: {name} has no weights that fit {len(lost)} of the model's tensors, such as {lost[0]}. "
            "Check model.config, or set model.pretrained=false to start from random weights."
        )
    return model


def _check_data_fits(
    model: Any,
    name: str,
    vocab_size: int | None,
    context: int | None,
    length_keys: tuple[str, ...] = ("data.context",),
) -> None:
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
            f"Set {' '.join(f'{key}={longest}' for key in length_keys)} or less."
        )


def _check_images_fit(model: Any, name: str, shape: tuple[int, int, int]) -> None:
    """Tries the shape on a copy without weights. Some models take any size, and some only their own."""
    # Any other error means that the model needs real values to run.
    with suppress(RuntimeError), torch.random.fork_rng(devices=[]):
        try:
            with torch.device("meta"):
                weightless = type(model)(copy.deepcopy(model.config)).eval()
            # Not in that context: a table that BEiT caches for the whole process would have no values.
            weightless(torch.empty(1, *shape, device="meta"))
        except ValueError as error:
            raise ValueError(
                f"model.input_shape: {name} does not take images of shape {list(shape)}: "
                f"{str(error).rstrip('.')}. Set data.image_size and data.channels to the model's own."
            ) from error


def _declares_causality(model: Any) -> bool:
    """Whether the model has attention layers that say whether they are causal, and all of them are."""
    return {layer.is_causal for layer in model.modules() if hasattr(layer, "is_causal")} == {True}


def _attends_to_later_tokens(model: Any) -> bool:
    """Whether the model is bidirectional. transformers loads BERT as a causal model with only a warning."""
    last = model.get_input_embeddings().weight.shape[0] - 1
    tokens = torch.tensor([[last // 2, last // 3], [last // 2, last]])
    with torch.no_grad():
        one, other = model.eval()(tokens, attention_mask=torch.ones_like(tokens)).logits[:, 0]
    return bool((one - other).abs().max() > max(1e-4, 4 * torch.finfo(model.dtype).eps) * one.std())
