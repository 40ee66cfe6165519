"""The tokens that a chat template needs of a model, and how a Hugging Face model is given them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class ChatTokens:
    """What ``data=chat`` tells a model about its tokenizer.

    Attributes:
        stop: The tokens that end an answer.
        pad: The padding token.
        added: For each token that was added to the tokenizer, the older tokens whose mean embedding it
            starts from.
        trained: The tokens whose embeddings have to be trained even if the rest of the model is frozen.
    """

    stop: tuple[int, ...]
    pad: int
    added: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    trained: tuple[int, ...] = ()

    def fill_added_rows(self, table: Tensor) -> None:
        """Sets the added tokens' rows of ``table``: an embedding, or an output head's weight or bias."""
        with torch.no_grad():
            for token, sources in self.added.items():
                table[token] = table[list(sources)].float().mean(0)


def add_chat_tokens(model: Any, tokens: ChatTokens) -> None:
    """Gives a Hugging Face model embeddings for the added tokens, and makes it stop at the end of an answer.

    Args:
        model: A causal language model, with its weights loaded or on the meta device. It gets the attribute
            ``trained_token_ids``.
        tokens: The data module's ``chat_tokens``.
    """
    size = max(tokens.added, default=0) + 1
    # Rows beyond the tokenizer's size are unused, and many models have some to spare.
    if size > model.get_input_embeddings().weight.shape[0]:
        model.resize_token_embeddings(size, mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        for table in () if layer is None else layer.parameters(recurse=False):
            tokens.fill_added_rows(table)
    model.trained_token_ids = list(tokens.trained)

    generation = model.generation_config
    known = generation.eos_token_id
    known = [known] if isinstance(known, int) else list(known or ())
    generation.eos_token_id = list(dict.fromkeys([*tokens.stop, *known]))
    generation.pad_token_id = tokens.pad
    # Some inference servers read only config.json. Its pad_token_id stays, as it decides the embedding's
    # padding_idx.
    if tokens.stop[0] not in known:
        model.config.get_text_config().eos_token_id = tokens.stop[0]
