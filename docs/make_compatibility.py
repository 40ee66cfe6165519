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

## Pairs

A cell names the optimizers that the pair needs, or says `any`. `sgd` includes momentum.

{pairs}

## Refusals

{refusals}

## What each block needs

This is with default settings. Some settings need more: see [blocks.md](blocks.md).

{needs}
"""


def table(rows: Iterable[Iterable[str]]) -> str:
    lines = [list(row) for row in rows]
    lines.insert(1, ["---"] * len(lines[0]))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def runs(blocks: list[Block], rule: str) -> bool:
    return not resolve(blocks, Context((OptimizerFacts(rule),))).problems


def optimizers(*blocks: Block) -> str:
    if runs(list(blocks), "another"):
        return "any"
    return ", ".join(rule for rule in RULES if runs(list(blocks), rule)) or "**refused**"


def needs(block: Block) -> list[str]:
    needs = block.requirements()
    return [
        f"`{block.name}`",
        ", ".join(phase.value for phase in block.phases()),
        optimizers(block),
        ", ".join(f"`{option}`" for option in needs.without_options),
        "no" if needs.automatic else "yes",
        "no" if needs.one_evaluation or needs.rules else "yes",
        str(needs.min_ranks),
    ]


def render() -> str:
    blocks = resolve(cls() for cls in BLOCKS.values()).blocks
    pairs = [[f"`{a.name}`", *("" if a is b else optimizers(a, b) for b in blocks)] for a in blocks]
    refusals = [f"- {problem}" for pair in combinations(blocks, 2) for problem in resolve(pair).problems]
    heads = [
        "Block",
        "Phase",
        "Optimizer",
        "Refused options",
        "Manual optimization",
        "LBFGS",
        "Fewest processes",
    ]
    return TEMPLATE.format(
        pairs=table([["", *(f"`{block.name}`" for block in blocks)], *pairs]),
        refusals="\n".join(refusals),
        needs=table([heads, *map(needs, blocks)]),
    )


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
