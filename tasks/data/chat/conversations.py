"""Turns a row of any supported format into messages, as transformers' chat templates take them."""

import ast
import json
from collections.abc import Container
from contextlib import suppress
from typing import Any, NamedTuple

from ..files import abbreviate
from ..records import Record
from ..records.columns import normalize_name

Message = dict[str, Any]

_MESSAGE_COLUMNS = ("messages", "conversations", "conversation")
_PROMPT_COLUMNS = ("instruction", "prompt", "question")
_CONTEXT_COLUMNS = ("input", "context")
_ANSWER_COLUMNS = ("completion", "output", "response", "answer")
COLUMNS = (
    *_MESSAGE_COLUMNS,
    *_PROMPT_COLUMNS,
    *_CONTEXT_COLUMNS,
    *_ANSWER_COLUMNS,
    *("system", "history", "tools"),
)
"""The columns that are read."""

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "ipython"), "tool"),
}
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


class BadConversation(ValueError):
    """A row cannot be trained on. The message continues a sentence that names its file and line."""


class Conversation(NamedTuple):
    """One row's messages, and the JSON schemas of the tools that the assistant may call."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None

    def before(self, index: int) -> "Conversation":
        """Returns the conversation up to, and without, the message at ``index``."""
        return Conversation(self.messages[:index], self.tools)

    def changed(self, index: int, **fields: Any) -> "Conversation":
        """Returns a copy in which the message at ``index`` has other values for ``fields``."""
        messages = list(self.messages)
        messages[index] = {**messages[index], **fields}
        return Conversation(messages, self.tools)


def conversation_of(record: Record, needs_answer: bool = True) -> Conversation:
    """Reads a row.

    Args:
        record: A row with a list of messages, or with a prompt and an answer.
        needs_answer: Whether to refuse empty answers. If not, the row may also be a prompt alone.

    Returns:
        Messages whose ``role`` is system, user, assistant or tool, and whose ``content`` is a string.
    """
    values = {name: value for name, value in record.values.items() if not _is_blank(value)}
    if column := _first_of(_MESSAGE_COLUMNS, values):
        messages = _messages(values[column], column)
    elif column := _first_of((*_PROMPT_COLUMNS, "input"), values):
        messages = _prompt_and_answer(values, column, needs_answer)
    elif column := _first_of((*_MESSAGE_COLUMNS, *_PROMPT_COLUMNS), [*map(normalize_name, record.names)]):
        raise BadConversation(f"has nothing in {column}. Fill it in, or remove the row.")
    else:
        hint = " For plain text, use data=documents." if "text" in record.names else ""
        raise BadConversation(
            f"has no conversation: its columns are {abbreviate([repr(name) for name in record.names], 8)}. "
            f"Give messages, or prompt and completion, or instruction and output.{hint}"
        )
    if "system" in values:
        system = {"role": "system", "content": _text(values["system"], "system")}
        if messages[0]["role"] != "system":
            messages.insert(0, system)
        elif messages[0]["content"] != system["content"]:
            raise BadConversation("has a system column, and a different system message. Keep one.")
    if needs_answer:
        _check_answers(messages)
    return Conversation(messages, _tools(values.get("tools", [])) or None)


def _is_blank(value: Any) -> bool:
    return value in (None, [], {}) or (isinstance(value, str) and not value.strip())


def _first_of(names: tuple[str, ...], present: Container[str]) -> str | None:
    return next((name for name in names if name in present), None)


def _parsed(value: Any) -> Any:
    """Returns the list or object that a string spells in JSON, or as pandas writes it. Else the value."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value, strict=False)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(value.strip())))
    return value


def _prompt_and_answer(values: dict[str, Any], column: str, needs_answer: bool) -> list[Message]:
    history = _parsed(values.get("history", []))
    if not isinstance(history, list) or not all(
        isinstance(pair, list) and len(pair) == 2 for pair in history
    ):
        raise BadConversation("has a history that is not a list of [prompt, answer] pairs. Correct it.")
    messages: list[dict[str, Any]] = [
        {"role": role, "content": _text(text, "history")}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    messages += _text_or_messages(values[column], column, "user")
    for extra in _CONTEXT_COLUMNS:
        if extra in values and extra != column:
            messages[-1]["content"] += f"\n\n{_text(values[extra], extra)}"
    # Earlier answers inside a prompt belong to the prompt.
    for message in messages[2 * len(history) :]:
        if message["role"] == "assistant":
            message["weight"] = 0
    if answer := _first_of(_ANSWER_COLUMNS, values):
        messages += _text_or_messages(values[answer], answer, "assistant")
    elif needs_answer:
        name = "output" if column in ("instruction", "input") else "completion"
        raise BadConversation(f"has an empty answer: {name} is missing or blank. Fill it in.")
    return messages


def _text_or_messages(value: Any, column: str, role: str) -> list[Message]:
    parsed = _parsed(value)
    first = parsed[0] if isinstance(parsed, list) and parsed else None
    # A text may be JSON itself, so a string counts as messages only if it has their keys.
    if isinstance(first, dict) and (
        {"role", "content"} <= first.keys() or (parsed is value and "type" not in first)
    ):
        return _messages(parsed, column)
    return [{"role": role, "content": _text(value, column)}]


def _messages(value: Any, column: str) -> list[Message]:
    value = _parsed(value)
    if not isinstance(value, list) or not value or not all(isinstance(each, dict) for each in value):
        raise BadConversation(
            f'has no list of messages in {column}. Write it as [{{"role": "user", "content": "..."}}, ...].'
        )
    return [_message(each, f"message {number}") for number, each in enumerate(value, 1)]


def _message(given: Message, place: str) -> Message:
    message = {name.strip().casefold(): value for name, value in given.items() if value is not None}
    name = message.pop("role" if "role" in message else "from", None)
    if name is None:
        raise BadConversation(f'has no role in {place}. Give it "role", or ShareGPT\'s "from".')
    spelling = str(name).strip().casefold()
    if (role := _ROLES.get(spelling)) is None:
        raise BadConversation(
            f"has the unknown role {str(name)[:40]!r} in {place}. Use system, user, assistant or tool."
        )
    if role != "assistant" and not {"content", "value"} & message.keys():
        raise BadConversation(f'has no text in {place}. Give it "content", or ShareGPT\'s "value".')
    content = message.pop("content" if "content" in message else "value", "")
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if spelling == "function_call":
        calls, content = content, ""
    if role == "tool" and not isinstance(content, str) and not _is_text_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    message |= {"role": role, "content": _text(content, place)}
    if not _is_blank(calls := _parsed(calls)):
        message["tool_calls"] = [
            _call(call, place) for call in (calls if isinstance(calls, list) else [calls])
        ]
    if message.get("weight", 1) not in (0, 1):
        raise BadConversation(f"has the weight {message['weight']!r} in {place}. Use 0 or 1.")
    return message


def _is_text_parts(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
        for part in value
    )


def _text(value: Any, place: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, int | float):
        return json.dumps(value)
    if _is_text_parts(value):
        return "".join(part["text"] for part in value)
    raise BadConversation(f"has something other than text in {place}. Give a string, or parts of type text.")


def _call(call: Any, place: str) -> dict[str, Any]:
    """OpenAI writes a call's arguments as a JSON string, which a template would quote a second time."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if isinstance(function, dict) and isinstance(function.get("name"), str):
        arguments = _parsed(function.get("arguments") or function.get("parameters") or {})
        if isinstance(arguments, dict):
            identifier = {"id": call["id"]} if "id" in call else {}
            function = {"name": function["name"], "arguments": arguments}
            return {**identifier, "type": "function", "function": function}
    raise BadConversation(
        f'has a broken tool call in {place}. Write it as {{"name": "...", "arguments": {{...}}}}.'
    )


def _tools(value: Any) -> list[dict[str, Any]]:
    value = _parsed(value)
    tools = [_parsed(tool) for tool in value] if isinstance(value, list) else [value]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadConversation("has tools that are not a list of JSON schemas. Correct them.")
    return tools


def _check_answers(messages: list[Message]) -> None:
    for number, message in enumerate(messages, 1):
        if message["role"] == "assistant" and not message["content"].strip() and "tool_calls" not in message:
            raise BadConversation(f"has an empty answer in message {number}. Fill it in, or remove it.")
