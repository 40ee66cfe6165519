"""What loading a 1.5 GB pretrained model on four ranks adds to the peak resident memory of a process.

python -m benchmarks.loading [--dtype float32] [LAYOUT ...]
"""

import argparse
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch

from benchmarks.soak import start
from trainer.chain import Refused
from trainer.engine.checkpoint.files.safetensors_writer import write_model

LAYOUTS = ["sharding", "lora,sharding", "tensor_parallel,sharding", "tensor_parallel,pipeline"]
LARGE = {"hidden_size": 1024, "intermediate_size": 4096, "vocab_size": 32000}
TINY = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 256}
# The layers that make 1.5 GB in each type.
LAYERS = {"float32": 20, "bfloat16": 45}


def peak_of(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


class StopWhenLoaded(pl.Callback):
    """Writes down the peaks of the ranks and of their launcher, and ends the run."""

    def __init__(self, result: str) -> None:
        self.result = result

    def on_fit_start(self, trainer: Any, module: pl.LightningModule) -> None:
        peaks = trainer.strategy.world.all_gather_object(peak_of(os.getpid()))
        if trainer.is_global_zero:
            Path(self.result).write_text(json.dumps([peak_of(os.getppid()), *peaks]))
        trainer.strategy.barrier()
        raise Refused("The model is loaded.")


def save_llama(folder: Path, dtype: str, layers: int, sizes: dict[str, int]) -> int:
    """Saves a random Llama as one safetensors file, and returns that file's size."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(**sizes, num_hidden_layers=layers, num_attention_heads=16, num_key_value_heads=4)
    config.dtype = dtype
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: w.shape for name, w in AutoModelForCausalLM.from_config(config).state_dict().items()}
    # Tensors of one shape share their values here, which saves time and changes nothing for the reader.
    values = {shape: (0.02 * torch.randn(shape)).to(getattr(torch, dtype)) for shape in set(shapes.values())}
    write_model({name: values[shape] for name, shape in shapes.items()}, folder, 1 << 40, {"format": "pt"})
    return (folder / "model.safetensors").stat().st_size


def peaks(model: Path, layout: str) -> list[int]:
    folder = model.with_name(f"{model.name}-{layout.replace(',', '-')}")
    result = folder.with_suffix(".json")
    arguments = ["model=hf_causal_lm", f"model.name_or_path={model}", f"+strategy=[{layout}]"]
    arguments += [f"data.path={json.__file__}", "data.tokenizer=null", "data.context=16", "data.batch_size=2"]
    arguments += [f"data.cache_dir={model.parent}", "trainer.accelerator=cpu", "trainer.devices=4"]
    arguments += ["+callbacks.stop._target_=benchmarks.loading.StopWhenLoaded"]
    start([*arguments, f"+callbacks.stop.result={result}"], folder).join()
    if not result.exists():
        raise SystemExit(folder.with_suffix(".txt").read_text())
    return json.loads(result.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", default=LAYOUTS)
    parser.add_argument("--dtype", choices=LAYERS, default="float32", help="the type in the file")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        tiny, large = Path(scratch, "tiny"), Path(scratch, "large")
        save_llama(tiny, options.dtype, 2, TINY)
        size = save_llama(large, options.dtype, LAYERS[options.dtype], LARGE)
        print(f"A file of {size / 1e9:.2f} GB in {options.dtype}, against the same run with a tiny model:")
        for layout in options.layouts:
            added = max(b - a for a, b in zip(peaks(tiny, layout), peaks(large, layout), strict=True))
            print(
                f"{layout}: adds at most {added / 2**20:.0f} MiB, {added / size:.2f} of the file", flush=True
            )


if __name__ == "__main__":
    main()
