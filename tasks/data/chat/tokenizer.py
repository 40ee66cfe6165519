"""The tokenizer of ``data=chat``: its chat template, and the tokens that are added for a base model."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from ...chat_tokens import ChatTokens
from ...extras import require
from ..cache import digest
from ..decoding import read_text
from ..files import locate
from ..vocabulary import Pretrained, load_tokenizer, names_bytes
from .conversations import BadConversation
from .template import SAMPLE, ChatTemplate, Formatted, render, shared_length

_KEY = "data.template"
_CHATML = """\
{%- if tools %}
    {{- '<|im_start|>system\\nYou may call these tools:\\n' }}
    {%- for tool in tools %}{{ tool | tojson }}{{ '\\n' }}{% endfor %}
    {{- '<|im_end|>\\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n' }}
    {%- if message.reasoning_content %}
        {{- '<think>\\n' + message.reasoning_content + '\\n</think>\\n' }}
    {%- endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {%- if message.content or not loop.first %}{{ '\\n' }}{% endif %}
        {{- '<tool_call>\\n' + (call.function or call) | tojson + '\\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""
# How templates spell control tokens: <|im_end|>, the same with full-width bars, <|turn>, <turn|>, [|end|].
_BARRED_TOKEN = re.compile(r"<[|\uff5c][\w\u2581]+[|\uff5c]?>|<\w+\|>|\[\|\w+\|\]")
# Such as <end_of_turn> and </s>. Around a tool call or reasoning, tags like these are ordinary text.
_TAG_TOKEN = re.compile(r"</?s>|<(?!tool)[a-z]+(?:_[a-z]+)+>")


class ChatVocabulary(Pretrained):
    """A Hugging Face tokenizer with a chat template.

    Args:
        name: The tokenizer's hub name or folder. None uses the bytes of UTF-8, and ChatML by default.
        template: See ``Chat``.

    Attributes:
        template: The template.
        template_digest: Changes with the template's text.
        chat_tokens: What the model has to know of the tokens.
    """

    def __init__(self, name: str | None, template: str | None) -> None:
        if name is None or names_bytes(name):
            name, tokenizer, template = "bytes", _byte_tokenizer(), template or "chatml"
        else:
            tokenizer = load_tokenizer("data.tokenizer", name)
        if not template and not tokenizer.chat_template:
            raise ValueError(
                f"{_KEY}: {name} has no chat template, as is usual for a base model. Set {_KEY}=chatml, or "
                "name a Jinja file or a tokenizer that has one."
            )
        end_of_text = tokenizer.eos_token_id
        try:
            added, trained = _install(tokenizer, template) if template else ({}, [])
            self.template = ChatTemplate(tokenizer)
        except BadConversation as error:
            cause = error.__cause__ or "it does not write the assistant's answer"
            raise ValueError(
                f"{_KEY}: the template {'that it gives' if template else f'of {name}'} cannot format a "
                f"question and an answer ({cause}). Correct it, or set {_KEY}=chatml."
            ) from error
        if not self.template.stops:
            raise ValueError(
                f"{_KEY}: no token ends an answer, and {name} has no end-of-text token, so the model could "
                f"not learn to stop. End each answer with a token such as <|end|>, or set {_KEY}=chatml."
            )
        stops = tokenizer.convert_tokens_to_ids(self.template.stops)
        if end_of_text is not None:
            # The model already predicts this token where a text ends.
            added |= {stop: (end_of_text,) for stop in stops if stop in added}
            stops.append(end_of_text)
        if template and "eos_token" not in str(tokenizer.chat_template):
            tokenizer.eos_token = self.template.stops[0]
        self.use(name, tokenizer)
        self.template_digest = digest(tokenizer.chat_template, tokenizer.bos_token)
        self.chat_tokens = ChatTokens(tuple(dict.fromkeys(stops)), self.pad, added, tuple(trained))

    def encode_answers(self, rows: list[Formatted]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns each row's token ids, and for each token whether it overlaps one of the row's answers."""
        has_offsets = self.tokenizer.is_fast
        encoded = self.tokenizer(
            [row.text for row in rows],
            add_special_tokens=False,
            return_attention_mask=False,
            return_offsets_mapping=has_offsets,
            verbose=False,
        )
        results = []
        for number, (row, tokens) in enumerate(zip(rows, encoded["input_ids"], strict=True)):
            in_answer = np.zeros(len(tokens), bool)
            if has_offsets:
                starts, ends = np.array(encoded["offset_mapping"][number]).reshape(-1, 2).T
                for start, end in row.answers:
                    in_answer |= (ends > start) & (starts < end)
            else:
                for answer in row.answers:
                    first, last = (shared_length(tokens, self.encode(row.text[:at])) for at in answer)
                    in_answer[first:last] = True
            results.append((np.array(tokens, np.int32), in_answer))
        return results

    def state(self) -> dict[str, Any]:
        return {**super().state(), "template": self.template_digest}

    def check(self, state: dict[str, Any]) -> None:
        if state.get("template", self.template_digest) != self.template_digest:
            raise ValueError(
                f"{_KEY}: the run was trained with another chat template. Restore it, or start a new run."
            )
        super().check(state)


def _byte_tokenizer() -> Any:
    """A Hugging Face tokenizer in which the token id of each byte is its value, as in ``Vocabulary``."""
    transformers = require("transformers", "data=chat")
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    backend = Tokenizer(models.BPE({char: byte for byte, char in bytes_to_unicode().items()}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def _install(tokenizer: Any, template: str) -> tuple[dict[int, tuple[int, ...]], list[int]]:
    """Gives the tokenizer the template and its tokens, and returns ``ChatTokens.added`` and ``trained``."""
    tokenizer.chat_template, known = _read_template(template, tokenizer)
    source = str(tokenizer.chat_template)
    missing = {
        f"{kind}_token": f"<|{kind}|>"
        for kind in ("bos", "eos", "pad")
        if getattr(tokenizer, f"{kind}_token") is None and (kind == "pad" or f"{kind}_token" in source)
    }
    size = max(tokenizer.get_vocab().values()) + 1
    pieces = {name: tokenizer.encode(name, add_special_tokens=False) for name in missing.values()}
    tokenizer.add_special_tokens(missing)

    sample = render(tokenizer, SAMPLE, generation_prompt=True)
    if known is None:
        from tokenizers import AddedToken

        names = [*_BARRED_TOKEN.findall(source + sample), *_TAG_TOKEN.findall(sample)]
        known = [AddedToken(name, special=True, normalized=False) for name in dict.fromkeys(names)]
    used = [token for token in known if str(token).startswith(("<", "[")) and str(token) in source + sample]
    pieces = {str(token): tokenizer.encode(str(token), add_special_tokens=False) for token in used} | pieces
    tokenizer.add_tokens([token for token in used if str(token) not in tokenizer.added_tokens_encoder])

    ids = {name: tokenizer.convert_tokens_to_ids(name) for name in pieces}
    added = {ids[name]: tuple(pieces[name] or [0]) for name in pieces if ids[name] >= size}
    # A base model may have a template's tokens without ever having been trained on them.
    return added, sorted(ids.values())


def _read_template(template: str, tokenizer: Any) -> tuple[Any, list[Any] | None]:
    """Returns the template that ``data.template`` names, and the added tokens of its tokenizer if any."""
    if template.casefold() == "chatml":
        has_start = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
        return "{{- bos_token }}\n" + _CHATML if has_start else _CHATML, None
    if "{{" in template or "{%" in template:
        return template, None
    path = Path(template).expanduser()
    if path.is_file() or (
        not path.is_dir() and path.suffix.casefold() in (".jinja", ".jinja2", ".j2", ".txt")
    ):
        return "".join(read_text(_KEY, locate(_KEY, path), None)), None
    if "/" not in template and not path.is_dir():
        raise ValueError(
            f"{_KEY}: {template} is no file or folder. Give chatml, a Jinja file, or the folder or hub name "
            "(owner/name) of a tokenizer that has a template."
        )
    other = load_tokenizer(_KEY, template)
    if not other.chat_template:
        raise ValueError(
            f"{_KEY}: {template} has no chat template. Name an instruction-tuned model, or chatml."
        )
    return other.chat_template, list(other.added_tokens_decoder.values())
