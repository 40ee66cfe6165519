"""``data=chat``: conversations for fine-tuning, with the loss on the assistant's turns.

A row becomes a conversation (``conversations``), which the chat template formats (``template``) and the
tokenizer encodes (``tokenizer``). ``encoding`` caches the tokens, and ``datasets`` splits and batches them.
"""

from .datamodule import Chat

__all__ = ["Chat"]
