"""Writes the stopped runs in this folder, with the code of a release.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/app/released/tasks/record.py [NAME ...]

Each run's folder has `stopped`, a run that a signal stopped after step 4 of 8, and `finished`, the history,
evaluation and exported weights of the same run without the stop. `inputs` has the made-up data and models.
"""

import gzip
import multiprocessing
import os
import random
import shutil
import signal
import struct
import sys
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from trainer.tasks.classification import Classification
from trainer.tasks.language_model import LanguageModel

from trainer.app.cli import main

HERE = Path(__file__).parent.resolve()
# Runs record their working folder, so it has a neutral name.
PROJECT = Path("/tmp/project")
WORDS = ["red", "green", "blue", "tall", "short", "warm", "cold", "dry"]

COMMON = "trainer.max_steps=8 trainer.val_check_interval=3 trainer.log_every_n_steps=1 data.batch_size=4"
# With Adam's default epsilon, a gradient that is only rounding error moves its weight by a full step.
ADAM = "optimizer.lr=0.02 optimizer.eps=1e-3"
TEXT = "data.path=inputs/text.txt data.context=8"
TABLE = "task=classification data=labelled_text data.path=inputs/reviews.csv data.context=24"
GPT = "model.layers=1 model.width=4 model.heads=1"
RUNS = {
    "gpt-text": f"{TEXT} {GPT} {ADAM} scheduler=cosine +strategy=[recompute,lamb,dgc] trainer.devices=2 "
    "strategy.dgc.min_numel=60 checkpoint.monitor=null",
    "gpt-classifier-labelled-text": f"{TABLE} model=gpt_classifier {GPT} optimizer=momentum "
    "optimizer.lr=0.05 scheduler=linear +strategy=[amp,clip] checkpoint.monitor=null",
    "cnn-idx": "task=classification data=idx data.path=inputs/idx data.flip=true data.shift=1 model=cnn "
    "model.widths=[2] model.hidden=4 optimizer=momentum optimizer.lr=0.05 scheduler=constant "
    "+strategy=[localsgd] strategy.localsgd.k_steps=3 trainer.devices=2",
    "resnet-image-folder": "task=classification data=image_folder data.path=inputs/images data.image_size=8 "
    "model=resnet model.depths=[1] model.width=2 optimizer=momentum optimizer.lr=0.5 scheduler=linear "
    "+strategy=[lars,gradient_merge,ema] strategy.gradient_merge.k_steps=2 checkpoint.monitor=null",
    "hf-causal-lm-text": f"{TEXT} model=hf_causal_lm model.name_or_path=inputs/gpt2 {ADAM} scheduler=cosine "
    "+strategy=[recompute,ema] checkpoint.monitor=null",
    "hf-classifier-labelled-text": f"{TABLE} model=hf_classifier model.name_or_path=inputs/gpt2 {ADAM} "
    "scheduler=constant +strategy=[fp16_allreduce] trainer.devices=2 checkpoint.monitor=null",
}


def write_inputs(folder):
    words, pixels = random.Random(0), np.random.default_rng(0)
    (folder / "idx").mkdir(parents=True)
    (folder / "text.txt").write_text(" ".join(words.choices(WORDS, k=240)) + "\n")
    texts = sorted({" ".join(words.choices(WORDS, k=words.randint(1, 4))) for _ in range(40)})
    rows = [f"{text},{'warm' if 'r' in text[:3] else 'cold'}\n" for text in texts]
    (folder / "reviews.csv").write_text("text,label\n" + "".join(rows))
    images, labels = pixels.integers(0, 256, (40, 6, 6), np.uint8), np.arange(40, dtype=np.uint8) % 3
    for name, values in (("images-idx3", images), ("labels-idx1", labels)):
        header = struct.pack(f">4B{values.ndim}I", 0, 0, 8, values.ndim, *values.shape)
        (folder / f"idx/train-{name}-ubyte.gz").write_bytes(gzip.compress(header + values.tobytes(), mtime=0))
    for number in range(18):
        path = folder / "images" / ("dark", "light")[number % 2] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.integers(0, (128, 256)[number % 2], (8, 8, 3), np.uint8)).save(path)
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["<end>", *WORDS])}, "<end>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
    tokenizer.save_pretrained(folder / "gpt2")
    torch.manual_seed(0)
    sizes = {"vocab_size": 9, "n_positions": 24, "n_embd": 4, "n_layer": 1, "n_head": 1}
    config = transformers.GPT2Config(**sizes, initializer_range=0.3, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder / "gpt2")


def stop_after_step_4(task, *args):
    if task.global_step == 4:
        os.kill(os.getpid(), signal.SIGTERM)


def command(arguments, stop):
    if stop:
        LanguageModel.on_train_batch_end = Classification.on_train_batch_end = stop_after_step_4
    sys.argv = ["trainer", *arguments]
    main(arguments)


def run(line, stop=False):
    process = multiprocessing.get_context("fork").Process(target=command, args=(line.split(), stop))
    process.start()
    process.join()
    assert process.exitcode == (143 if stop else 0), line


def record(name):
    finished, stopped = Path(name, "finished"), Path(name, "stopped")
    run(f"{COMMON} {RUNS[name]} hydra.run.dir={stopped}", stop=True)
    run(f"{COMMON} {RUNS[name]} hydra.run.dir={finished}")
    run(f"command=eval run={finished}")
    run(f"command=export run={finished}")
    shutil.rmtree(HERE / name, ignore_errors=True)
    # The log and the environment describe the machine, and step-4.ckpt repeats last.ckpt.
    left_out = shutil.ignore_patterns("train.log", "environment.json", "step-*.ckpt", "*.lock")
    shutil.copytree(stopped, HERE / stopped, ignore=left_out)
    (HERE / finished).mkdir()
    for file in ("metrics.csv", "eval.json", "export/model.safetensors"):
        shutil.copy(finished / file, HERE / finished)


if __name__ == "__main__":
    if not (HERE / "inputs").exists():
        write_inputs(HERE / "inputs")
    PROJECT.mkdir()
    try:
        shutil.copytree(HERE / "inputs", PROJECT / "inputs")
        os.chdir(PROJECT)
        os.environ["XDG_CACHE_HOME"] = str(PROJECT / "cache")
        for name in sys.argv[1:] or RUNS:
            record(name)
    finally:
        shutil.rmtree(PROJECT)
