"""The training loops that are compared. Each runs in a new process, which calls ``main``."""

import json
import os
import re
import sys
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from benchmarks.fine_tuning.workload import encode

CONTEXT = 1024


@dataclass
class Job:
    """What to run. The process writes its ``Result`` over the job's file."""

    loop: str
    model: str
    examples: str
    batch_size: int
    steps: int
    device: str
    lora: bool
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def learning_rate(self) -> float:
        return 2e-4 if self.lora else 2e-5


@dataclass
class Result:
    losses: list[float] = field(default_factory=list)
    ends: list[float] = field(default_factory=list)
    """The wall clock at the end of each step."""
    peak: int = 0
    """Up to the last step: on a GPU the most bytes allocated, and otherwise the most resident memory."""

    def end_step(self, loss: Any) -> None:
        self.losses.append(float(loss))
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            self.peak = torch.cuda.max_memory_allocated()
        else:
            # Unlike getrusage's peak, this one is not inherited from the parent process.
            self.peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
        self.ends.append(time.perf_counter())


RESULT = Result()


def recorder() -> Any:
    import pytorch_lightning as pl

    class Recorder(pl.Callback):
        def on_train_batch_end(self, trainer: Any, task: Any, outputs: Any, *_: Any) -> None:
            RESULT.end_step(outputs["loss"])
            if trainer.global_step == trainer.max_steps:
                # The others write no checkpoint either.
                _finish()

    return Recorder()


def ours(job: Job) -> None:
    """The recipe as shipped, through the command line, with a constant learning rate as the others have."""
    from trainer.app.cli import main

    main(
        [
            f"+experiment=chat_{'lora' if job.lora else 'full'}",
            f"model.name_or_path={job.model}",
            f"data.path={job.examples}",
            f"data.batch_size={job.batch_size}",
            "data.val_fraction=0",
            "data.cache_dir=cache",
            "data.num_workers=0",
            "scheduler=constant",
            f"trainer.max_steps={job.steps}",
            f"trainer.accelerator={job.device}",
            "+callbacks.recorder._target_=benchmarks.fine_tuning.contestants.recorder",
            *job.options.get("overrides", ()),
        ]
    )


def _model_and_adapter(job: Job, bf16: bool) -> tuple[Any, Any]:
    import peft
    import transformers

    dtype = torch.bfloat16 if bf16 and job.lora else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=dtype)
    adapter = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    return model, adapter if job.lora else None


def sft_trainer(job: Job) -> None:
    """TRL's ``SFTTrainer``. The job's options are ``accumulate`` and those of its ``SFTConfig``."""
    import datasets
    import transformers
    import trl

    class Recorder(transformers.TrainerCallback):
        def on_log(self, *_: Any, logs: Any = None, **__: Any) -> None:
            if "loss" in logs:
                RESULT.end_step(logs["loss"])

    options = dict(job.options)
    passes = job.batch_size if options.pop("accumulate", False) else 1
    settings = trl.SFTConfig(
        output_dir="trl",
        per_device_train_batch_size=job.batch_size // passes,
        gradient_accumulation_steps=passes,
        max_steps=job.steps,
        learning_rate=job.learning_rate,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=job.device == "cpu",
        # TRL refuses a limit that it cannot enforce on one long row.
        max_length=None if job.options.get("padding_free") else CONTEXT,
        **options,
    )
    model, adapter = _model_and_adapter(job, settings.bf16)
    rows = datasets.Dataset.from_list(_rows(job))
    trl.SFTTrainer(model, settings, train_dataset=rows, peft_config=adapter, callbacks=[Recorder()]).train()


def plain_loop(job: Job) -> None:
    """transformers and peft on padded batches, with the options ``bf16`` and ``gradient_checkpointing``."""
    import peft
    import transformers

    model, adapter = _model_and_adapter(job, job.options["bf16"])
    if job.options["gradient_checkpointing"]:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model = (peft.get_peft_model(model, adapter) if adapter else model).to(job.device).train()
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(job.model), []
    for row in _rows(job):
        tokens = encode(tokenizer, row["prompt"] + row["completion"])
        prompt = len(encode(tokenizer, row["prompt"], add_generation_prompt=True))
        rows.append({"input_ids": tokens, "labels": [-100] * prompt + tokens[prompt:]})
    batch = transformers.DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=8)(rows).to(job.device)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, job.learning_rate, weight_decay=0.0, fused=True)
    for _ in range(job.steps):
        with torch.autocast(job.device, torch.bfloat16, enabled=job.options["bf16"]):
            loss = model(**batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        RESULT.end_step(loss.detach())


def _rows(job: Job) -> list[Any]:
    return [json.loads(line) for line in Path(job.examples).read_text().splitlines()]


def _finish() -> None:
    Path(sys.argv[1]).write_text(json.dumps(asdict(RESULT)))
    os._exit(0)


def main() -> None:
    """Runs the job in the file that the first argument names."""
    job = Job(**json.loads(Path(sys.argv[1]).read_text()))
    {"ours": ours, "sft_trainer": sft_trainer, "plain_loop": plain_loop}[job.loop](job)
    _finish()
