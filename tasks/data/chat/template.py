"""Formats conversations with a chat template, and finds the assistant's turns in the text.

Few templates mark those turns, and many write a turn differently once another follows it. So the template is
treated as a function from messages to text, and positions come from comparing its results.
"""

import copy
import json
import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

from .conversations import REASONING_FIELDS, BadConversation, Conversation, Message

# Text that no template or row contains, and that JSON escaping and trimming leave as it is.
_MARK, _NEXT_MARK = "zq7Mark0qz", "zq7Mark1qz"
# Some templates write today's date. The tokens would then change between a run and its resume.
# transformers passes only plain data to a template, so the date's function is replaced in Jinja.
_DATE_FIELDS = {f"%{code}": datetime(2025, 1, 1).strftime(f"%{code}") for code in "aAbBdHmMSyY"} | {
    "%-d": "1"
}
_FIXED_DATE = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('{code}', '{value}')" for code, value in _DATE_FIELDS.items())
    + " }}{% endmacro %}"
)
_UNFINISHED_TAG = re.compile(r"<[^<>\s]*\Z")
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"x": _MARK}}}

_QUESTION = {"role": "user", "content": "Question"}
_ANSWER = {"role": "assistant", "content": _MARK}
SAMPLE = Conversation([_QUESTION, _ANSWER, {"role": "user", "content": _NEXT_MARK}])
"""A conversation that every template can format."""
_TOOL_SAMPLE = Conversation(
    [
        _QUESTION,
        {"role": "assistant", "content": "", "tool_calls": [_CALL]},
        {"role": "tool", "name": "f", "tool_call_id": _CALL["id"], "content": _NEXT_MARK},
    ]
)
_OTHER_TEMPLATE = "Set data.template to one that does, such as chatml."


class Formatted(NamedTuple):
    """A conversation as text.

    Attributes:
        text: What the template wrote.
        answers: The start and end of each assistant turn that counts, in characters.
        shortened: Whether the template left out part of an answer, such as an earlier turn's reasoning.
    """

    text: str
    answers: list[tuple[int, int]]
    shortened: bool


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Returns the length of the longest prefix that two sequences share."""
    differences = (at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


def render(tokenizer: Any, conversation: Conversation, generation_prompt: bool = False) -> str:
    """Returns the text of ``conversation``, followed by the start of an answer if ``generation_prompt``."""
    try:
        source = tokenizer.get_chat_template(tools=conversation.tools)
        return tokenizer.apply_chat_template(
            conversation.messages,
            tools=conversation.tools,
            add_generation_prompt=generation_prompt,
            tokenize=False,
            chat_template=_FIXED_DATE + source if "strftime_now" in source else source,
        )
    except Exception as error:  # A template is a program, and may raise anything.
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise BadConversation(
            f"is refused by the chat template ({cause}). Correct it, or set data.template."
        ) from error


class ChatTemplate:
    """A tokenizer's chat template.

    Attributes:
        stops: The tokens that end an assistant turn, as text. The first ends a conversation's last answer.
        writes_stop: Whether the template writes any of them. If not, the end-of-text token is used.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added = {str(token) for token in tokenizer.added_tokens_decoder.values()}
        # The longest comes first, as it does in the tokenizer.
        names = sorted(filter(str.strip, added), key=len, reverse=True)
        self._added = re.compile("|".join(map(re.escape, names)) or "(?!)")
        self._after_stop = ""
        self._written_roles: set[tuple[str, bool]] = set()
        self._system_only_in_prompts = self._writes_system_only_in_prompts()
        # Most templates take a tool call's arguments as an object, and a few only as JSON text.
        self._arguments_as_text = not self._formats(_TOOL_SAMPLE) and self._formats(
            _with_text_arguments(_TOOL_SAMPLE)
        )
        self.stops = self._answer_stops()
        self.writes_stop = bool(self.stops)
        self._call_stop = self._tool_call_stop() if self.stops else None
        self.stops = list(filter(None, [*(self.stops or [tokenizer.eos_token]), self._call_stop]))
        self._stop = re.compile("|".join(map(re.escape, self.stops)) or "(?!)")
        self.writes_tools = self._lists_tools()

    def render(self, conversation: Conversation, generation_prompt: bool = False) -> str:
        """See the function ``render``."""
        if self._arguments_as_text:
            conversation = _with_text_arguments(conversation)
        text = render(self.tokenizer, conversation, generation_prompt)
        roles = [message["role"] for message in conversation.messages]
        if self._system_only_in_prompts and roles[:1] == ["system"] and roles[-2:] == ["user", "assistant"]:
            # The model must be trained on the prompt that it will be given, with the system message.
            without = render(
                self.tokenizer, conversation._replace(messages=conversation.messages[1:-1]), True
            )
            if text.startswith(without):
                return render(self.tokenizer, conversation.before(-1), True) + text.removeprefix(without)
        return text

    # What the template does, found once from samples

    def _formats(self, sample: Conversation) -> bool:
        try:
            render(self.tokenizer, sample)
        except BadConversation:
            return False
        return True

    def _writes_system_only_in_prompts(self) -> bool:
        """Mistral's templates put the system message into the last message, and only if that is a user's."""
        sample = Conversation([{"role": "system", "content": _NEXT_MARK}, _QUESTION, _ANSWER])
        try:
            prompt, whole = render(self.tokenizer, sample.before(2), True), render(self.tokenizer, sample)
        except BadConversation:
            return False
        return _NEXT_MARK in prompt and _NEXT_MARK not in whole

    def _ends_of(self, sample: Conversation) -> tuple[str, str]:
        """What follows the sample's answer as the last message, and when another message follows."""
        last = self.render(sample.before(2)).partition(_MARK)[2]
        return last, self.render(sample).partition(_MARK)[2].partition(_NEXT_MARK)[0]

    def _answer_stops(self) -> list[str]:
        if _MARK not in self.render(SAMPLE.before(2)):
            raise BadConversation("loses the assistant's answer.")
        last, earlier = self._ends_of(SAMPLE)
        stops = self._added.findall(last)[:1]
        if self.tokenizer.eos_token in self._added.findall(last[: shared_length(last, earlier)]):
            stops = [self.tokenizer.eos_token]
        if stops:
            self._after_stop = last.partition(stops[0])[2]
        self._closes_last_turn = bool(stops)
        # In some templates an earlier turn has another end token, or only the next turn's header ends it.
        if not stops or stops[0] not in earlier:
            stops += self._added.findall(earlier)[:1]
        return stops

    def _tool_call_stop(self) -> str | None:
        """The token that ends a turn with tool calls, if it differs from those that end an answer."""
        try:
            last, earlier = self._ends_of(_TOOL_SAMPLE)
        except BadConversation:
            return None
        if any(stop in earlier for stop in self.stops):
            return None
        if self._closes_last_turn:
            return next(reversed(self._added.findall(last.removesuffix(self._after_stop))), None)
        return next(iter(self._added.findall(earlier.removeprefix(last))), None)

    def _lists_tools(self) -> bool:
        parameters = {"type": "object", "properties": {}, "required": []}
        tool = {"type": "function", "function": {"name": _MARK, "description": "f", "parameters": parameters}}
        try:
            return _MARK in self.render(Conversation([_QUESTION], [tool]), generation_prompt=True)
        except BadConversation:
            return False

    # One conversation

    def format(self, conversation: Conversation) -> Formatted:
        """Formats a conversation, and raises ``BadConversation`` if the template loses a message of it."""
        text, answers, shortened, end = self.render(conversation), [], False, 0
        for index, message in enumerate(conversation.messages):
            if message["role"] == "assistant":
                self._check_calls_written(conversation, index)
            else:
                self._check_written(conversation, index, text)
        for index, message in enumerate(conversation.messages):
            if message["role"] != "assistant":
                continue
            start = max(end, self._start_of(conversation, index, text))
            if index == len(conversation.messages) - 1:
                text, end = self._closed(text, message)
            else:
                end = self._end_of(conversation, index, text, start)
            if message.get("weight", 1):
                answers.append((start, end))
                shortened |= _is_shortened(message, text[:end], start)
        return Formatted(text, answers, shortened)

    def _check_written(self, conversation: Conversation, index: int, text: str) -> None:
        role, content = (conversation.messages[index][key] for key in ("role", "content"))
        # Finding a short text proves little, so the first message of each kind is replaced by a mark too.
        kind = (role, index == 0)
        if kind in self._written_roles and content.strip() in text:
            return
        if _MARK not in self.render(conversation.changed(index, content=_MARK)):
            raise BadConversation(
                f"has a {role} message (message {index + 1}) that the chat template does not write. "
                f"{_OTHER_TEMPLATE}"
            )
        self._written_roles.add(kind)

    def _check_calls_written(self, conversation: Conversation, index: int) -> None:
        """Some templates write no tool calls, and some only the first of a message."""
        if not (calls := conversation.messages[index].get("tool_calls")):
            return
        names = [f"{_MARK}{number}x" for number in range(len(calls))]
        renamed = [
            {**call, "function": {**call["function"], "name": name}}
            for call, name in zip(calls, names, strict=True)
        ]
        text = self.render(conversation.changed(index, tool_calls=renamed))
        if not all(name in text for name in names):
            raise BadConversation(
                f"has a tool call (message {index + 1}) that the chat template does not write. "
                f"{_OTHER_TEMPLATE}"
            )

    def _start_of(self, conversation: Conversation, index: int, text: str) -> int:
        """Where the assistant's turn at ``index`` starts in ``text``: after its generation prompt."""
        if index > 0 and text.startswith(prompt := self.render(conversation.before(index), True)):
            return len(prompt)
        if index == 0 or conversation.messages[index - 1]["role"] == "assistant":
            marked = self.render(conversation.changed(index, content=_MARK))
            return shared_length(text, marked) if _MARK in marked else 0
        # The template rewrites earlier text, so only what follows the previous message is compared.
        content = conversation.messages[index - 1]["content"]
        kept = len(content.rstrip())
        anchored = conversation.changed(index - 1, content=content[:kept] + _MARK + content[kept:])
        _, found, header = self.render(anchored.before(index), True).rpartition(_MARK)
        rest = self.render(anchored).rpartition(_MARK)[2]
        if not found or not text.endswith(rest):
            raise _not_found(index)
        # A prompt's <think> and an answer's <tool_call> start alike, but the whole tag is the answer's.
        shared = _UNFINISHED_TAG.sub("", rest[: shared_length(header, rest)])
        return len(text) - len(rest) + len(shared)

    def _end_of(self, conversation: Conversation, index: int, text: str, start: int) -> int:
        """Where the assistant's turn at ``index``, which is not the last message, ends in ``text``."""
        alone = self.render(conversation.before(index + 1)).removesuffix(self._after_stop)
        if len(alone) > start and text.startswith(alone) and alone.endswith(tuple(self.stops)):
            return len(alone)
        following = conversation.messages[index + 1]
        marked = self.render(conversation.changed(index + 1, content=_MARK + following["content"]))
        ends = [stop.end() for stop in self._stop.finditer(text, start, shared_length(text, marked))]
        if ends:
            # An answer may quote the stop token. But a following tool call may not have shown the mark.
            return ends[0] if following["role"] == "assistant" else ends[-1]
        # No token ends this turn, so it ends where it would as the last one.
        if (end := shared_length(text, alone)) > start:
            return end
        content = conversation.messages[index]["content"]
        rest = self.render(conversation.changed(index, content=content.rstrip() + _MARK)).rpartition(_MARK)[2]
        if not text.endswith(rest) or len(text) - len(rest) <= start:
            raise _not_found(index)
        return len(text) - len(rest)

    def _closed(self, text: str, last: Message) -> tuple[str, int]:
        """The text, with a stop token after its last answer if it had none, and the end of that answer."""
        through_stop = text.removesuffix(self._after_stop).rstrip()
        if through_stop.endswith(tuple(self.stops)):
            return text, len(through_stop)
        text += self._call_stop if self._call_stop and "tool_calls" in last else self.stops[0]
        return text, len(text)


def _with_text_arguments(conversation: Conversation) -> Conversation:
    messages = copy.deepcopy(conversation.messages)
    for message in messages:
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return Conversation(messages, conversation.tools)


def _not_found(index: int) -> BadConversation:
    return BadConversation(
        f"has an answer (message {index + 1}) that cannot be found in what the chat template writes. "
        "Set data.template to another template, or data.train_on=all."
    )


def _is_shortened(message: Message, text: str, start: int) -> bool:
    """Words are compared, since templates change white space. The prompt may have opened ``<think>``."""
    given = " ".join(str(message.get(field, "")) for field in ("content", *REASONING_FIELDS))
    turn = text[start:]
    if given.strip() in turn:
        return False
    return any(word not in turn for word in re.findall(r"\w+", re.sub(r"</?think>", " ", given)))
