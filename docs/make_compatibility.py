"""Writes compatibility.md from the blocks' declarations: ``python -m docs.make_compatibility``."""

from collections.abc import Iterable
from itertools import combinations
from pathlib import Path

from trainer.blocks import BLOCKS
from trainer.chain import Block, Context, resolve
from trainer.chain.resolve import OptimizerFacts

PAGE = Path(__file__).with_name("compatibility.md")
RULES = ("adamw", "adam", "sgd")

TEMPLATE = """\
# Which blocks run together

Generated from the blocks' declarations by `python -m docs.make_compatibility`. Do not edit it by hand.

A set of blocks runs if each pair in it does, over an optimizer that they all accept. Anything else is
refused before the first step. The order in which blocks are listed never matters.

This page is for default settings. Each block's page says what other settings change, above all:

- `sharding` runs with `dgc`, `fp16_allreduce` and `localsgd` once its `degree` makes
  [several replicas](sharding.md#with-other-blocks), and with `diloco` once that has
  [islands](slow-links.md#diloco).
- `recompute` with a `budget` or `offload` [excludes more blocks](own-block.md#traits).

## Each block

`sgd` includes momentum.

{needs}

## Why a pair is refused

{refusals}
"""


def table(rows: Iterable[Iterable[str]]) -> str:
    lines = [list(row) for row in rows]
    lines.insert(1, ["---"] * len(lines[0]))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def runs(block: Block, rule: str) -> bool:
    return not resolve([block], Context((OptimizerFacts(rule),))).problems


def optimizers(block: Block) -> str:
    return "any" if runs(block, "another") else ", ".join(rule for rule in RULES if runs(block, rule))


def row(block: Block, blocks: Iterable[Block]) -> list[str]:
    needs = block.requirements()
    refused = [other for other in blocks if other is not block and resolve([block, other]).problems]
    return [
        f"`{block.name}`",
        ", ".join(f"`{other.name}`" for other in refused),
        optimizers(block),
        ", ".join(f"`{option}`" for option in needs.without_options),
        "no" if needs.automatic else "yes",
        "no" if needs.one_evaluation or needs.rules else "yes",
        str(needs.min_ranks),
    ]


def render() -> str:
    blocks = resolve(cls() for cls in BLOCKS.values()).blocks
    refusals = [f"- {problem}" for pair in combinations(blocks, 2) for problem in resolve(pair).problems]
    heads = [
        "Block",
        "Refused with",
        "Optimizer",
        "Refused options",
        "Manual optimization",
        "LBFGS",
        "Fewest processes",
    ]
    return TEMPLATE.format(
        refusals="\n".join(refusals),
        needs=table([heads, *(row(block, blocks) for block in blocks)]),
    )


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
