"""Loss against bytes for DDP, localsgd, dgc and diloco, at equal tokens, on two hosts with a 100 Mbit/s link.

It takes root and iproute2. Bytes are the first host's, by its interface's counter, from the first step to the
end of the fit, which leaves both hosts with one model.
"""

import argparse
import json
import logging
import math
import sys
import warnings
from pathlib import Path
from typing import Any

from benchmarks import hosts
from benchmarks.quality.runs import parser_for, read, validation_loss

STEPS, BATCH, CONTEXT, LAYERS, WIDTH, LEARNING_RATE = 1000, 16, 32, 2, 96, 5e-3
VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "diloco, momentum 0.5": ("diloco", {"k_steps": 40, "bits": 4, "outer_momentum": 0.5}),
    "diloco, momentum 0.9": ("diloco", {"k_steps": 40, "bits": 4}),
    "DDP": ("ddp", {}),
    "localsgd, k = 250": ("localsgd", {"k_steps": 250, "begin_step": 0}),
    "dgc at 0.999": ("dgc", {"min_numel": 4096}),
}
COLOURS = {"ddp": "#555555", "localsgd": "#0072b2", "dgc": "#009e73", "diloco": "#d55e00"}


def measure(text: Path, block: str, settings: dict[str, Any]) -> dict[str, float]:
    import pytorch_lightning as pl
    import torch
    from pytorch_lightning.plugins.environments import LightningEnvironment

    from tasks.data.text import Text
    from tasks.language_model import LanguageModel
    from tasks.models.gpt import GPT
    from trainer import ChainStrategy
    from trainer.blocks import BLOCKS
    from trainer.engine.schedules import Linear

    class Measured(LanguageModel):
        def configure_optimizers(self) -> Any:
            optimizer = torch.optim.AdamW(self.parameters(), LEARNING_RATE, (0.9, 0.99), fused=True)
            return [optimizer], [{"scheduler": Linear(optimizer, STEPS, final=0.0), "interval": "step"}]

        def on_train_start(self) -> None:
            torch.distributed.barrier()
            self.sent_before = hosts.bytes_transmitted()

    pl.seed_everything(0, verbose=False)
    data = Text(text, context=CONTEXT, batch_size=BATCH)
    task = Measured(GPT(256, CONTEXT, LAYERS, WIDTH))
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    trainer = pl.Trainer(
        strategy=ChainStrategy([BLOCKS[block](**settings)] if block in BLOCKS else [], exact_resume=True),
        accelerator="cpu",
        devices=1,
        num_nodes=2,
        plugins=[LightningEnvironment()],
        max_steps=STEPS,
        limit_val_batches=0,
        **dict.fromkeys(quiet, False),
    )
    trainer.fit(task, datamodule=data)
    sent = hosts.bytes_transmitted() - task.sent_before
    return {"loss": validation_loss(task.model, data), "bytes": sent}


def path_of(folder: Path, block: str, settings: dict[str, Any]) -> Path:
    return folder / "-".join([block, *(f"{key}{value}" for key, value in settings.items()), "result.json"])


def as_rank(rank: int, options: argparse.Namespace) -> None:
    import torch.distributed as dist

    warnings.simplefilter("ignore")
    for name in ("trainer", "pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    left = [each for each in VARIANTS.values() if not path_of(options.folder, *each).exists()]
    dist.init_process_group("gloo", rank=rank, world_size=2)
    hosts.limit_rate("100mbit")
    for block, settings in left:
        result = measure(options.text, block, settings)
        if rank == 0:
            path_of(options.folder, block, settings).write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


def plot(results: dict[str, dict[str, float]]) -> str:
    """Returns an SVG of the loss against the bytes, which are on a logarithmic axis."""
    losses = [result["loss"] for result in results.values()]
    low, high = math.floor(min(losses) * 20) / 20, math.ceil(max(losses) * 20) / 20

    def place(size: float, loss: float) -> tuple[float, float]:
        return round(60 + 170 * math.log10(size / 1e6), 1), round(270 - 250 * (loss - low) / (high - low), 1)

    parts = ['<rect width="640" height="320" fill="white"/>']
    for power in range(4):
        x, _ = place(10 ** (6 + power), low)
        parts.append(f'<path d="M{x} 20V270" stroke="#ddd"/>')
        parts.append(f'<text x="{x}" y="288" text-anchor="middle">{10**power} MB</text>')
    for tick in range(round(low * 20), round(high * 20) + 1):
        _, y = place(1e6, tick / 20)
        parts.append(f'<path d="M60 {y}H620" stroke="#ddd"/><text x="24" y="{y + 4}">{tick / 20:.2f}</text>')
    parts.append('<text x="340" y="310" text-anchor="middle">Bytes that a host sends in the run</text>')
    parts.append(
        '<text transform="translate(14 145) rotate(-90)" text-anchor="middle">Validation loss</text>'
    )
    for name, result in results.items():
        (x, y), colour = place(result["bytes"], result["loss"]), COLOURS[VARIANTS[name][0]]
        parts.append(f'<circle cx="{x}" cy="{y}" r="5" fill="{colour}"/>')
        parts.append(f'<text x="{x + 9}" y="{y + 4}" fill="{colour}">{name}</text>')
    head = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 320" style="font: 12px sans-serif">'
    return "\n".join([head, *parts, "</svg>\n"])


def main() -> None:
    parser = parser_for("diloco", __doc__)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank is not None:
        as_rank(options.rank, options)
        return
    options.folder.mkdir(parents=True, exist_ok=True)
    if not all(path_of(options.folder, *each).exists() for each in VARIANTS.values()):
        hosts.run_on_two([sys.executable, "-m", __spec__.name, *sys.argv[1:]])
    results = {name: read(path_of(options.folder, *each)) for name, each in VARIANTS.items()}
    plain = results["DDP"]
    for name, own in results.items():
        loss = f"loss {own['loss']:.3f} ({own['loss'] / plain['loss'] - 1:+.1%})"
        print(f"{name:<44} {loss}  {own['bytes'] / 1e6:7.2f} MB ({plain['bytes'] / own['bytes']:.0f}x fewer)")
    (options.folder / "loss-against-bytes.svg").write_text(plot(results))


if __name__ == "__main__":
    try:
        main()
    except hosts.NoNamespaces as error:
        sys.exit(f"Two hosts cannot be made here: {error}")
