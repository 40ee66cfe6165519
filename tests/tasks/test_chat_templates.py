"""Which tokens count under each kind of chat template, and the tokens that a base model is given."""

import json
import random

import pytest
import torch

from tasks.chat_tokens import add_chat_tokens
from tasks.data.chat import Chat
from tasks.data.chat.conversations import BadConversation, Conversation
from tasks.data.chat.tokenizer import ChatVocabulary
from tests.tasks.test_chat import turns

transformers = pytest.importorskip("transformers", reason="needs the huggingface extra")

EACH = "{% for m in messages %}"
PROMPT = "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
PLAIN = EACH + "<|{{ m.role }}|>{{ m.content }}<|end|> " + PROMPT
DROPS_REASONING = (
    EACH + "<|{{ m.role }}|>{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|end|>" + PROMPT
)
# The system message moves into the last user turn, and there is no generation prompt.
MOVES_SYSTEM = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]"
    "{% if loop.revindex <= 2 and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
    "{{ m.content }}[/INST]{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)
# Each maps to the end of an answer.
TEMPLATES = {
    "chatml": "<|im_end|>",
    PLAIN: "<|end|>",
    PLAIN + "{% if not add_generation_prompt %}<|end_of_text|>{% endif %}": "<|end|>",
    PLAIN.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}"): "<|end|>",
    PLAIN.replace("<|assistant|>", "<|assistant|><think>"): "<|end|>",
    "{{ messages | length }}" + PLAIN: "<|end|>",
    DROPS_REASONING: "<|end|>",
    MOVES_SYSTEM: "</s>",
    MOVES_SYSTEM.replace("loop.revindex <= 2", "loop.last"): "</s>",
    PLAIN.replace("<|end|>", "<turn|>"): "<turn|>",
    EACH + "<|{{ m.role }}|>{{ m.content }}" + PROMPT: "<|user|>",
}


def counted(vocabulary, messages, tools=None):
    formatted = vocabulary.template.format(Conversation(messages, tools))
    [(tokens, mask)] = vocabulary.encode_answers([formatted])
    return vocabulary.decode(tokens[mask].tolist())


@pytest.mark.parametrize(("template", "end"), TEMPLATES.items(), ids=range(len(TEMPLATES)))
def test_exactly_the_answers_count_even_if_turns_quote_each_other(pretrained, template, end):
    vocabulary, choices = ChatVocabulary(pretrained["gpt2"], template), random.Random(0)
    words = ["the", "assistant", "user", "日本語", "a\nb", "<|assistant|>x", f"x{end}x"]
    for _ in range(15):
        texts = [
            " ".join(choices.choices(words, k=choices.randint(1, 3)))
            for _ in range(choices.choice([2, 4, 6]))
        ]
        texts[-1] += "."
        messages = [{"role": "system", "content": "the"}, *turns(*texts)]
        assert counted(vocabulary, messages) == "".join(text + end for text in texts[1::2])


def test_a_system_message_that_is_written_only_in_prompts_is_trained_on():
    template = ChatVocabulary(None, MOVES_SYSTEM.replace("loop.revindex <= 2", "loop.last")).template
    conversation = Conversation([{"role": "system", "content": "S"}, *turns("q", "a", "r", "b")])
    assert template.format(conversation).text == "[INST]q[/INST]a</s>[INST]S r[/INST]b</s>"


def test_a_rewritten_turn_counts_as_the_template_writes_it_and_is_reported(tmp_path, caplog):
    messages = turns("q", "<think>hidden</think>one", "q", "<think>kept</think>two")
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"messages": messages}))
    data = Chat(path, template=DROPS_REASONING, val_fraction=0)
    data.setup("fit")
    [batch] = data.train_dataloader()
    assert batch["input_ids"][0].tolist() == data.tokenizer.apply_chat_template(messages)["input_ids"]
    labels = batch["labels"][batch["labels"] >= 0].tolist()
    assert data.decode(labels) == "one<|end|><think>kept</think>two<|end|>"
    assert "leaves out part of an answer" in caplog.text and "a.jsonl, line 1" in caplog.text


def test_an_assistant_may_speak_first_and_twice():
    vocabulary = ChatVocabulary(None, None)
    messages = [*turns("", "Hello")[1:], *turns("q", "one"), *turns("", "two")[1:]]
    assert counted(vocabulary, messages) == "Hello<|im_end|>one<|im_end|>two<|im_end|>"


def test_tool_calls_count_and_tool_results_do_not(tmp_path):
    call = {"name": "add", "arguments": {"a": 1}}
    as_text = {"type": "function", "function": {**call, "arguments": '{"a":1}'}}
    openai = [
        {"role": "assistant", "content": None, "tool_calls": [as_text]},
        {"role": "tool", "content": "R"},
    ]
    sharegpt = [{"from": "function_call", "value": json.dumps(call)}, {"from": "observation", "value": "R"}]
    question, answer = turns("q", "two")
    rows = [
        {"messages": [question, *middle, answer], "tools": [{"name": "add"}]} for middle in (openai, sharegpt)
    ]
    (path := tmp_path / "a.json").write_text(json.dumps(rows))
    own_end = (
        EACH + "<|{{ m.role }}|>{% if m.tool_calls %}{{ m.tool_calls[0].function.name + "
        "m.tool_calls[0].function.arguments }}<|call|>{% else %}{{ m.content }}<|end|>{% endif %}" + PROMPT
    )
    for template, expected in {
        "chatml": f"<tool_call>\n{json.dumps(call)}\n</tool_call><|im_end|>two<|im_end|>",
        own_end: 'add{"a": 1}<|call|>two<|end|>',
    }.items():
        data = Chat(path, template=template, val_fraction=0)
        data.setup("fit")
        [batch] = data.train_dataloader()
        assert [data.decode(row[row >= 0].tolist()) for row in batch["labels"]] == [expected] * 2
    assert data.decode(data.stop_token_ids) == "<|end|><|call|>"
    with pytest.raises(ValueError, match=r"line 1, has a tool call .* does not write"):
        Chat(path, template=PLAIN).setup("fit")
    openai[0]["tool_calls"] *= 2
    path.write_text(json.dumps(rows))
    with pytest.raises(ValueError, match=r"1 row(?s:.*)has a tool call .* does not write"):
        Chat(path, template=own_end).setup("fit")


def test_a_message_that_the_template_drops_is_refused():
    vocabulary = ChatVocabulary(None, PLAIN.replace("in messages", "in messages if m.role != 'system'"))
    with pytest.raises(BadConversation, match="system message"):
        counted(vocabulary, [{"role": "system", "content": "q"}, *turns("q", "a")])


def test_a_template_without_an_end_token_gets_the_end_of_text(pretrained):
    template = (
        EACH + "{{ m.role }}:{{ m.content }};{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )
    assert counted(ChatVocabulary(pretrained["gpt2"], template), turns("q", "a", "q", "b")) == "a;b;<end>"
    with pytest.raises(ValueError, match="no token ends an answer"):
        ChatVocabulary(None, template)


def test_the_date_in_a_template_is_fixed():
    vocabulary = ChatVocabulary(None, "{{ strftime_now('%d %b %Y') }}" + PLAIN)
    assert vocabulary.template.render(Conversation(turns("q"))).startswith("01 Jan 2025<|user|>")


def test_a_template_comes_from_a_file_or_another_tokenizer(pretrained, tmp_path):
    (tmp_path / "t.jinja").write_text(PLAIN, encoding="utf-8-sig")
    first = ChatVocabulary(pretrained["gpt2"], str(tmp_path / "t.jinja"))
    first.tokenizer.save_pretrained(tmp_path / "saved")
    own, borrowed = (
        ChatVocabulary(str(tmp_path / "saved"), None),
        ChatVocabulary(None, str(tmp_path / "saved")),
    )
    assert not own.chat_tokens.added and not own.chat_tokens.trained
    assert {counted(each, turns("q", "a")) for each in (first, own, borrowed)} == {"a<|end|>"}
    with pytest.raises(ValueError, match="another chat template"):
        first.check(ChatVocabulary(pretrained["gpt2"], PLAIN + ".").state())
    for template, cause in [
        (None, "has no chat template"),
        ("chatlm", "no file"),
        ("{% if %}", "cannot format"),
    ]:
        with pytest.raises(ValueError, match=f"data.template: .*{cause}"):
            ChatVocabulary(pretrained["gpt2"], template)


@pytest.mark.parametrize(("rows", "tied"), [(400, True), (400, False), (416, False)])
def test_a_base_model_gets_rows_for_the_added_tokens(pretrained, rows, tied):
    vocabulary = ChatVocabulary(pretrained["gpt2"], "chatml")
    tokenizer, tokens = vocabulary.tokenizer, vocabulary.chat_tokens
    assert sorted(tokenizer.convert_ids_to_tokens(tokens.trained)) == [
        "<|im_end|>",
        "<|im_start|>",
        "<|pad|>",
    ]
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config.from_pretrained(pretrained["gpt2"], vocab_size=rows, tie_word_embeddings=tied)
    )
    before = [model.transformer.wte.weight.clone(), model.lm_head.weight.clone()]
    add_chat_tokens(model, tokens)
    for old, new in zip(before, [model.transformer.wte.weight, model.lm_head.weight], strict=True):
        assert len(new) == max(rows, 403) and torch.equal(new[:400], old[:400])
        assert torch.equal(new[tokenizer.eos_token_id], old[0])
    assert tokenizer.eos_token == "<|im_end|>"
    assert model.generation_config.eos_token_id == [tokenizer.eos_token_id, 0]
    assert (model.lm_head.weight is model.transformer.wte.weight) == tied
