"""``--help``."""

import inspect

from hydra.core.config_loader import ConfigLoader

from trainer.blocks import CHOICES

_EXAMPLES = """\
Usage: python -m trainer [-m] [OVERRIDE ...]

  python -m trainer                                    a small GPT on real text
  python -m trainer +strategy=recompute data.path=book.txt
  python -m trainer '+strategy=[lamb,ema]' strategy.ema.decay=0.99 trainer.devices=2
  python -m trainer -m optimizer.lr=1e-3,3e-3          a sweep
  python -m trainer resume=outputs/RUN trainer.max_steps=5000
  python -m trainer task=mine model=mine data=mine     your own ./conf and code
  python -m trainer +experiment=shakespeare data.path=input.txt
  python -m trainer command=eval run=outputs/RUN       also predict, export and report
  python -m trainer command=plan +strategy=auto        memory and traffic, without training
  python -m trainer +strategy=dgc --cfg job            every key, with its value
"""


def help_text(loader: ConfigLoader) -> str:
    groups = {name: loader.get_group_options(name) for name in loader.list_groups("") if name != "hydra"}
    presets = [name for name in groups.pop("strategy") if name not in CHOICES]
    lines = [_EXAMPLES, "Groups, chosen with GROUP=NAME:"]
    lines += [f"  {name:<15} {', '.join(options)}" for name, options in sorted(groups.items()) if options]
    lines += ["", "Blocks, added with +strategy=NAME or '+strategy=[NAME,NAME]':"]
    lines += [
        f"  {name:<15} {(inspect.getdoc(block) or '').splitlines()[0]}" for name, block in CHOICES.items()
    ]
    lines += ["", f"Presets, added the same way: {', '.join(presets)}", "Hydra's own flags: --hydra-help"]
    return "\n".join(lines)
