"""Time for each row and peak memory of data=chat, at some rows and at ten times as many.

    python -m benchmarks.chat_rows [ROWS] [TOKENIZER]

Each size runs in a process of its own. It tokenizes a JSON Lines file of conversations with one to three
answers into an empty cache, groups them under batch_tokens, and loads one epoch.
"""

import json
import random
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

from tasks.data.chat import Chat


def write_rows(path: Path, rows: int) -> None:
    """Writes conversations whose messages are passages of Python's manual."""
    words, choices = " ".join(topics.values()).split(), random.Random(0)
    with path.open("w") as file:
        for _ in range(rows):
            messages = []
            for role in ("user", "assistant") * choices.randint(1, 3):
                start = choices.randrange(len(words) - 40)
                messages.append(
                    {"role": role, "content": " ".join(words[start : start + choices.randint(5, 40)])}
                )
            file.write(json.dumps({"messages": messages}) + "\n")


def measure(rows: int, tokenizer: str) -> str:
    """Returns a line of the table."""
    with TemporaryDirectory() as folder:
        path = Path(folder) / "chats.jsonl"
        write_rows(path, rows)
        data = Chat(path, tokenizer, context=2048, batch_tokens=2048, cache_dir=Path(folder))
        start = time.process_time()
        data.setup("fit")
        tokenized = time.process_time()
        for _ in data.train_dataloader():
            pass
        loaded = time.process_time()
    setup, load = ((end - begin) / rows * 1e6 for begin, end in [(start, tokenized), (tokenized, loaded)])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return f"| {rows:,} | {setup:.0f} | {load:.0f} | {peak:.0f} | {data.tokens_per_batch() / 2048:.1%} |"


def main(rows: str = "10000", tokenizer: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    """Prints the table."""
    print("| Rows | Setup, CPU µs a row | Loading, CPU µs a row | Peak MiB | Batches filled |")
    print("|---|---|---|---|---|")
    for size in (int(rows), 10 * int(rows)):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            print(process.submit(measure, size, tokenizer).result())


if __name__ == "__main__":
    main(*sys.argv[1:])
