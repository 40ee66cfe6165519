"""The text of ``--help``."""

import inspect

from hydra.core.config_loader import ConfigLoader

from trainer.blocks import CHOICES

_EXAMPLES = """\
Usage: python -m trainer [-m] [OVERRIDE ...]

Trains the PyTorch model that a Hydra config names. Blocks add techniques such as mixed precision or
sharding. Those that you choose run correctly together, or are refused with the reason.

  python -m trainer                                    train a small GPT on built-in text
  python -m trainer +strategy=recompute data.path=book.txt
  python -m trainer '+strategy=[lamb,ema]' strategy.ema.decay=0.99 trainer.devices=2
  python -m trainer -m optimizer.lr=1e-3,3e-3          a sweep over two learning rates
  python -m trainer resume=outputs/RUN trainer.max_steps=5000
  python -m trainer task=mine model=mine data=mine     your own ./conf and code
  python -m trainer +experiment=shakespeare data.path=input.txt
  python -m trainer command=eval run=outputs/RUN       also predict, export and report
  python -m trainer command=plan +strategy=auto        estimate memory and communication
  python -m trainer command=schema                     completion and checks for YAML files in an editor
  python -m trainer +strategy=dgc --cfg job            print every key with its value
"""


def help_text(loader: ConfigLoader) -> str:
    """Returns examples, the config groups that ``loader`` finds, and a line on each block."""
    groups = {name: loader.get_group_options(name) for name in loader.list_groups("") if name != "hydra"}
    presets = [name for name in groups.pop("strategy") if name not in CHOICES]
    lines = [_EXAMPLES, "Config groups, chosen with GROUP=NAME:"]
    lines += [f"  {name:<15} {', '.join(options)}" for name, options in sorted(groups.items()) if options]
    lines += ["", "Blocks, added with +strategy=NAME or '+strategy=[NAME,NAME]':"]
    for name, block in CHOICES.items():
        summary = (inspect.getdoc(block) or "").splitlines()[0]
        lines.append(f"  {name:<15} {summary}")
    lines += [
        "",
        f"Presets of several blocks, added the same way: {', '.join(presets)}",
        "Hydra's own flags: --hydra-help",
    ]
    return "\n".join(lines)
