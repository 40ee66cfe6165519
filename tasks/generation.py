"""Samples tokens from a language model, with a key-value cache where the model has one."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from .models.gpt import GPT, Attention, KeyValueCache, Layer


@torch.no_grad()
def generate(
    task: Any,
    tokens: list[int],
    count: int,
    temperature: float,
    context: int,
    stop: Collection[int] = (),
    use_cache: bool = True,
) -> list[int]:
    """Continues a text by sampling.

    Args:
        task: A LightningModule that maps token ids to logits, and holds the model as ``model``.
        tokens: The prompt's token ids.
        count: The most tokens to generate.
        temperature: Divides the logits. 0 is greedy decoding.
        context: How many of the latest tokens the model sees.
        stop: Tokens that end the text.
        use_cache: Whether the model may be called directly, with a cache, in place of the task.

    Returns:
        The new token ids, without the prompt and the stop token.
    """
    if not tokens:
        raise ValueError("predict.prompt: the prompt has no tokens. Give some text to continue.")
    text = list(tokens)

    def is_done() -> bool:
        return len(text) == len(tokens) + count or (len(text) > len(tokens) and text[-1] in stop)

    with _evaluating(task):
        # Once the text outgrows the context, every token's position changes in each step, so no cache helps.
        cached = min(count, context + 1 - len(text)) if use_cache else 0
        if cached > 0 and (continue_text := _cached_generator(task.model)):
            text += continue_text(
                task.model, torch.tensor([text], device=task.device), cached, temperature, stop
            )
        while not is_done():
            text.append(
                _sample(task(torch.tensor([text[-context:]], device=task.device))[0, -1], temperature)
            )
    return [token for token in text[len(tokens) :] if token not in stop]


@torch.no_grad()
def generate_from_source(
    task: Any,
    tokens: list[int],
    count: int,
    temperature: float,
    context: int,
    stop: Collection[int] = (),
    empty_target: Sequence[int] = (),
) -> list[int]:
    """Returns the target that a Hugging Face encoder-decoder writes for the source ``tokens``.

    The arguments are ``generate``'s. ``context`` is not used, because the data has fitted the source to it.
    ``empty_target`` is what a multilingual tokenizer makes of an empty target, which names the language.
    """
    model = task.model
    if not hasattr(model, "generation_config"):
        raise ValueError(f"task: {type(model).__name__} cannot generate. Prediction needs model=hf_seq2seq.")
    start = _decoder_start(model, empty_target, stop)
    # A decoder with learned positions has none beyond this.
    if positions := getattr(model.config, "max_position_embeddings", None):
        count = min(count, positions - len(start[1:]))
    with _evaluating(task):
        source = torch.tensor([tokens], device=task.device)
        written = _generate_with_transformers(model, source, count, temperature, stop, start)
    return [token for token in written if token not in stop]


def _decoder_start(model: Any, empty_target: Sequence[int], stop: Collection[int]) -> list[int]:
    """The decoder's inputs before a target's text, as in training. They choose the language."""
    if not empty_target:
        return []
    first = model.config.decoder_start_token_id
    if shift := getattr(model, "prepare_decoder_input_ids_from_labels", None):
        # mBART starts from the target's last token.
        first = int(shift(labels=torch.tensor([empty_target]))[0, 0])
    return [first, *takewhile(lambda token: token not in stop, empty_target)]


@contextmanager
def _evaluating(task: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in task.modules()}
    task.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def _sample(logits: Tensor, temperature: float) -> int:
    logits = logits.cpu().double()
    if temperature > 0:
        return int(((logits - logits.max()) / temperature).softmax(-1).multinomial(1))
    return int(logits.argmax())


def _cached_generator(model: nn.Module) -> Callable[..., list[int]] | None:
    if hasattr(model, "generation_config") and hasattr(model, "generate"):
        return _generate_with_transformers
    # A subclass, or a layer that was replaced, may not pass the cache on.
    if isinstance(model, GPT) and type(model).forward is GPT.forward and type(model).features is GPT.features:
        layers: list[Any] = list(model.blocks)
        if all(
            type(layer).forward is Layer.forward and type(layer.attention).forward is Attention.forward
            for layer in layers
        ):
            return _generate_with_gpt
    return None


def _generate_with_gpt(
    model: GPT, prompt: Tensor, count: int, temperature: float, stop: Collection[int]
) -> list[int]:
    cache, inputs, new = KeyValueCache(), prompt, []
    for _ in range(count):
        new.append(_sample(model(inputs, cache)[0, -1], temperature))
        if new[-1] in stop:
            break
        inputs = prompt.new_tensor([new[-1:]])
    return new


def _generate_with_transformers(
    model: Any,
    prompt: Tensor,
    count: int,
    temperature: float,
    stop: Collection[int],
    start: Sequence[int] = (),
) -> list[int]:
    """transformers knows each architecture's cache. Sampling stays ours, so a seed gives the same text."""
    from transformers import GenerationConfig, LogitsProcessorList

    def keep_sampled(_: Tensor, scores: Tensor) -> Tensor:
        chosen = torch.full_like(scores, -torch.inf)
        chosen[0, _sample(scores[0], temperature)] = 0
        return chosen

    # The model's own settings, such as a repetition penalty, would fill in any that are left unset.
    own = model.generation_config
    model.generation_config = GenerationConfig(
        max_new_tokens=count,
        use_cache=True,
        eos_token_id=list(stop) or None,
        pad_token_id=min(stop, default=None),
        decoder_start_token_id=start[0] if start else own.decoder_start_token_id,
        bos_token_id=own.bos_token_id,
    )
    try:
        output = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            logits_processor=LogitsProcessorList([keep_sampled]),
            **({"decoder_input_ids": prompt.new_tensor([start])} if start else {}),
        )
    finally:
        model.generation_config = own
    # An encoder-decoder's output starts with the decoder's start token, and not with the prompt.
    return output[0, max(1, len(start)) if model.config.is_encoder_decoder else prompt.shape[1] :].tolist()
