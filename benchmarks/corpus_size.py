"""The time and memory that a row costs the readers, at two sizes of corpus that are ten times apart.

    python -m benchmarks.corpus_size [sizes|cores] [TOKENIZER]

Each measurement runs in a new process with an empty cache. The text is the manual that ships with Python.
"""

import csv
import gzip
import json
import multiprocessing
import os
import random
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

import pyarrow
import pyarrow.parquet
import transformers

from tasks.data.chat import Chat
from tasks.data.documents import Documents
from trainer.engine.callbacks.meter import peak_resident_bytes

TEXT = " ".join(" ".join(topics.values()).split())
CHARACTERS, BATCHES = 300, 500
# The reader, the files' suffix, whether the tokenizer is used, and the smaller corpus's shards and rows.
MORE_ROWS = [
    (Documents, "jsonl.gz", False, (1, 50_000)),
    (Documents, "csv", False, (1, 30_000)),
    (Documents, "parquet", False, (1, 50_000)),
    (Documents, "jsonl.gz", True, (1, 6_000)),
    (Chat, "jsonl.gz", True, (1, 2_000)),
]
MORE_SHARDS = [(Documents, "jsonl.gz", False, (100, 250)), (Documents, "parquet", False, (100, 250))]


def write(folder, reader, suffix, shards, rows):
    rng = random.Random(0)
    folder.mkdir()
    for shard in range(shards):
        starts = (rng.randrange(len(TEXT) - CHARACTERS) for _ in range(rows))
        texts = [TEXT[start : start + CHARACTERS] for start in starts]
        path = folder / f"part-{shard}.{suffix}"
        if suffix == "parquet":
            pyarrow.parquet.write_table(pyarrow.table({"text": texts}), path)
        elif suffix == "csv":
            with path.open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows([text] for text in ["text", *texts])
        else:
            with gzip.open(path, "wt", compresslevel=1) as file:
                for text in texts:
                    row = (
                        {"prompt": text[:100], "completion": text[100:]} if reader is Chat else {"text": text}
                    )
                    print(json.dumps(row), file=file)


def read(folder, reader, tokenizer, cores):
    """Returns the CPU and wall seconds of filling the cache, a batch's CPU seconds, and the peak memory."""
    if cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    data = reader(folder / "data", tokenizer=tokenizer, context=512, batch_size=8, cache_dir=folder / "cache")
    cpu, wall = time.process_time(), time.perf_counter()
    data.setup("fit")
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    loader = iter(data.train_dataloader())
    next(loader)
    start = time.process_time()
    batches = sum(1 for _ in islice(loader, BATCHES))
    return cpu, wall, (time.process_time() - start) / batches, peak_resident_bytes()


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def measure(reader, suffix, tokenizer, shards, rows, cores=None):
    with TemporaryDirectory() as name:
        in_new_process(write, Path(name) / "data", reader, suffix, shards, rows)
        return in_new_process(read, Path(name), reader, tokenizer, cores)


def compare_sizes(tokenizer):
    print("| Data | Files | Tokens | Shards x rows | Caching, µs a row | A batch, µs | Peak memory, MiB |")
    print("|---|---|---|---|---|---|---|")
    for cases, growth in ((MORE_ROWS, (1, 10)), (MORE_SHARDS, (10, 1))):
        for reader, suffix, is_tokenized, small in cases:
            columns = []
            for shards, rows in (small, (small[0] * growth[0], small[1] * growth[1])):
                cpu, _, batch, peak = measure(
                    reader, suffix, tokenizer if is_tokenized else None, shards, rows
                )
                figures = (f"{1e6 * cpu / (shards * rows):.1f}", f"{1e6 * batch:.0f}", f"{peak / 2**20:.0f}")
                columns.append((f"{shards:,} x {rows:,}", *figures))
            cells = [reader.__name__.lower(), suffix, "BPE" if is_tokenized else "bytes"]
            print(f"| {' | '.join([*cells, *map(' → '.join, zip(*columns, strict=True))])} |", flush=True)


def compare_cores(tokenizer, rows=30_000):
    for cores in sorted({1, len(os.sched_getaffinity(0))}):
        _, wall, _, _ = measure(Documents, "jsonl.gz", tokenizer, 1, rows, cores)
        print(
            f"{cores} core(s): {rows * CHARACTERS / wall / 1e6:.2f} million characters a second", flush=True
        )


if __name__ == "__main__":
    part = sys.argv[1] if len(sys.argv) > 1 else "sizes"
    name = sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    # This downloads the tokenizer and imports its code once, for all processes.
    transformers.AutoTokenizer.from_pretrained(name)
    {"sizes": compare_sizes, "cores": compare_cores}[part](name)
