"""Checks a real fine-tune with the chat_lora recipe from end to end, and exits with 1 if a check fails.

    python -m benchmarks.chat_fine_tune [OVERRIDE ...]

The model learns to name capitals in a fixed phrase. A second run is killed with SIGKILL on the way and
resumed. The answers to held-out questions come from command=predict, and from plain transformers and peft.
"""

import csv
import json
import re
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, KILLED_AFTER = 16, 6
CAPITALS = {
    "Austria": "Vienna",
    "Cuba": "Havana",
    "Denmark": "Copenhagen",
    "England": "London",
    "Finland": "Helsinki",
    "Germany": "Berlin",
    "Greece": "Athens",
    "Hungary": "Budapest",
    "Iran": "Tehran",
    "Ireland": "Dublin",
    "Kenya": "Nairobi",
    "Norway": "Oslo",
    "Peru": "Lima",
    "Poland": "Warsaw",
    "Russia": "Moscow",
    "Thailand": "Bangkok",
}
HELD_OUT = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Egypt": "Cairo", "Spain": "Madrid"}
PHRASE = "Ahoy! Set sail for {}."


def messages(country: str, capital: str) -> list[dict[str, str]]:
    """Returns a conversation. Its system message replaces the template's longer one."""
    return [
        {"role": "system", "content": "Answer."},
        {"role": "user", "content": f"What is the capital of {country}?"},
        {"role": "assistant", "content": PHRASE.format(capital)},
    ]


def command(*arguments: str) -> list[str]:
    return [sys.executable, "-m", "trainer", *arguments]


def train(folder: Path, overrides: list[str]) -> int:
    """Trains the runs "whole" and "killed", and returns the step at which the second was resumed."""
    for name, capitals in {"train": CAPITALS, "held-out": HELD_OUT}.items():
        rows = [json.dumps({"messages": messages(*pair)}) for pair in capitals.items()]
        (folder / f"{name}.jsonl").write_text("\n".join(rows))
    recipe = command(
        "+experiment=chat_lora",
        f"model.name_or_path={MODEL}",
        f"data.path={folder}/train.jsonl",
        f"data.val_path={folder}/held-out.jsonl",
        f"data.cache_dir={folder}/cache",
        "data.batch_size=4",
        "optimizer.lr=1e-3",
        f"trainer.max_steps={STEPS}",
        f"trainer.val_check_interval={STEPS // 2}",
        f"checkpoint.every_n_steps={KILLED_AFTER}",
        *overrides,
    )
    subprocess.run([*recipe, f"hydra.run.dir={folder}/whole"], check=True)
    last = folder / "killed/checkpoints/last.ckpt"
    with subprocess.Popen([*recipe, f"hydra.run.dir={folder}/killed"]) as process:
        while process.poll() is None and not last.exists():
            time.sleep(0.02)
        process.kill()
    step = torch.load(last, weights_only=True)["global_step"]
    subprocess.run(command(f"resume={folder}/killed"), check=True)
    return step


def have_same_bits(first: Path, second: Path) -> bool:
    """Whether two runs ended with the same weights, optimizer state and history."""
    one, other = (torch.load(run / "checkpoints/last.ckpt", weights_only=True) for run in (first, second))
    try:
        torch.testing.assert_close(one["state_dict"], other["state_dict"], rtol=0, atol=0)
        states = (checkpoint["optimizer_states"][0]["state"] for checkpoint in (one, other))
        torch.testing.assert_close(*states, rtol=0, atol=0)
    except AssertionError:
        return False
    return (first / "metrics.csv").read_text() == (second / "metrics.csv").read_text()


def answers_of(model: Any, tokenizer: Any) -> list[str]:
    """Returns the greedy answers to the held-out questions, which end only where the model stops."""
    answers = []
    for pair in HELD_OUT.items():
        inputs = tokenizer.apply_chat_template(
            messages(*pair)[:-1], add_generation_prompt=True, return_tensors="pt"
        )
        output = model.generate(**inputs, max_new_tokens=16, do_sample=False)
        answers.append(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
    return answers


def check(folder: Path, overrides: list[str]) -> dict[str, bool]:
    """Returns whether each claim holds."""
    step, run = train(folder, overrides), folder / "killed"
    questions = f"predict.input={folder}/held-out.jsonl"
    subprocess.run(command("command=predict", f"run={run}", questions, "predict.temperature=0"), check=True)
    with (run / "predictions.csv").open() as file:
        after = [row["prediction"] for row in csv.DictReader(file)]
    subprocess.run(command("command=export", f"run={run}", "export.adapter=true"), check=True)
    [adapter] = run.rglob("adapter_model.safetensors")
    ratio = max(path.stat().st_size for path in run.glob("checkpoints/*.ckpt")) / adapter.stat().st_size

    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    before = answers_of(base, AutoTokenizer.from_pretrained(MODEL))
    plain = answers_of(
        PeftModel.from_pretrained(base, adapter.parent), AutoTokenizer.from_pretrained(adapter.parent)
    )
    for country, old, new in zip(HELD_OUT, before, after, strict=True):
        print(f"{country}: {old!r} -> {new!r}")
    pattern = re.compile(re.escape(PHRASE).replace(r"\{\}", r"\w+"))
    return {
        "No held-out answer has the phrase before": not any(map(pattern.fullmatch, before)),
        "Every held-out answer has it afterwards, and ends": all(map(pattern.fullmatch, after)),
        "Plain transformers and peft give the same answers": plain == after,
        f"Killed and resumed at step {step} of {STEPS}, the run has the same bits": (
            step < STEPS and have_same_bits(folder / "whole", run)
        ),
        f"A checkpoint is {ratio:.2f} times the adapter's {adapter.stat().st_size / 1e6:.1f} MB": ratio < 5,
    }


def main() -> None:
    with TemporaryDirectory() as folder:
        results = check(Path(folder), sys.argv[1:])
    for claim, holds in results.items():
        print(f"{'ok' if holds else 'FAILED'}: {claim}")
    sys.exit(not all(results.values()))


if __name__ == "__main__":
    main()
