import random
from collections import deque

import pytest
import torch

from trainer.blocks.recompute.contents import Contents


def held(containers):
    return [
        [(key, id(value)) for key, value in c.items()] if isinstance(c, dict) else [*map(id, c)]
        for c in containers
    ]


@pytest.mark.parametrize("seed", range(40))
def test_any_edit_is_undone_and_a_substitute_reaches_every_place(seed):
    draw, (old, new, *rest) = random.Random(seed), torch.zeros(6).unbind()

    def some():
        return draw.choices([old, *rest], k=draw.randrange(4))

    dicts = [dict(enumerate(some())) for _ in range(5)]
    others = [kind(some()) for kind in (list, deque, list)]
    containers = dicts + others
    before, contents = held(containers), Contents(dicts, others)
    substituted = held(
        [{key: new if value is old else value for key, value in c.items()} for c in dicts]
        + [[new if value is old else value for value in c] for c in others]
    )
    for container in draw.sample(containers, 3):
        # Odd seeds keep every length, so that only the containers that differ are visited.
        if container and seed % 2:
            container[draw.randrange(len(container))] = draw.choice(rest)
        elif not seed % 2:
            container.clear()
    contents.put_back({id(old): new})
    assert held(containers) == substituted
    contents.put_back({})
    assert held(containers) == before
