"""The model and the conversations that every contestant trains on."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ITS_SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
TOY_SHAPE = {"vocab_size": 5000, "hidden_size": 72, "intermediate_size": 32, "num_hidden_layers": 2}
# Nothing follows the end of a turn, so that every contestant counts the same tokens.
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_ANSWER_SHARE = 0.3
_PROSE = " ".join(" ".join(topics[name] for name in sorted(topics)).split())


@dataclass(frozen=True)
class Examples:
    """One batch. Every step trains on all of it, so that the contestants' orders do not matter."""

    count: int
    longest: int
    mixed: bool

    def lengths(self) -> list[int]:
        """Mixed lengths are evenly spread, so that half of the padded batch is padding."""
        if not self.mixed:
            return [self.longest // 2] * self.count
        shortest = max(16, self.longest // 32)
        return [shortest + (self.longest - shortest) * i // (self.count - 1) for i in range(self.count)]


def save_model(folder: Path, shape: dict[str, int] | None) -> None:
    """Saves the hub's model, or with ``shape`` a random one of its shape with those changes, in bf16."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    if shape is None:
        tokenizer = transformers.AutoTokenizer.from_pretrained(HUB_MODEL)
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(HUB_MODEL)
    else:
        tokenizer = _own_tokenizer()
        torch.manual_seed(0)
        sizes: dict[str, Any] = {**_ITS_SHAPE, **shape}
        config = transformers.LlamaConfig(**sizes, pad_token_id=0, eos_token_id=2)
        model = transformers.LlamaForCausalLM(config).bfloat16()
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)


def _own_tokenizer() -> Any:
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    pairs = Tokenizer(models.BPE())
    pairs.pre_tokenizer, pairs.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    special, alphabet = ["<pad>", "<|im_start|>", "<|im_end|>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=2000, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    pairs.train_from_iterator([_PROSE[:100_000]], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=pairs, pad_token="<pad>", eos_token="<|im_end|>"
    )


def save_examples(path: Path, model: Path, examples: Examples) -> int:
    """Writes prompts and answers cut from Python's manual, and returns their number of tokens."""
    import transformers

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(model)
    text, rng = tokenizer(_PROSE[:100_000], verbose=False)["input_ids"], random.Random(0)
    rows = []
    for length in examples.lengths():
        start = rng.randrange(len(text) - length)
        middle = start + round(length * (1 - _ANSWER_SHARE))
        prompt, answer = (
            tokenizer.decode(text[a:b]).strip() for a, b in ((start, middle), (middle, start + length))
        )
        rows.append(
            {
                "prompt": [{"role": "user", "content": prompt}],
                "completion": [{"role": "assistant", "content": answer}],
            }
        )
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return sum(len(encode(tokenizer, row["prompt"] + row["completion"])) for row in rows)


def encode(tokenizer: Any, messages: list[Any], **options: Any) -> list[int]:
    return tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"]
