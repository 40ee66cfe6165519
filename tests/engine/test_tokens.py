"""The schedules, the count of a batch's tokens, and a model's FLOPs."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from tasks.models.gpt import GPT
from trainer.engine import schedules
from trainer.engine.data.tokens import sequence_lengths
from trainer.engine.flops import ModelFlops


def factors(schedule, steps, **options):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    scheduler, seen = schedule(optimizer, **options), []
    for _ in range(steps):
        seen.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return seen


def test_wsd_warms_up_stays_and_decays():
    seen = factors(schedules.WarmupStableDecay, 11, total_steps=10, warmup_steps=2, decay=0.4, final=0.2)
    assert seen == pytest.approx([0.5, 1, 1, 1, 1, 1, 1, 0.8, 0.6, 0.4, 0.2])


@pytest.mark.parametrize("schedule", [schedules.Linear, schedules.Cosine, schedules.WarmupStableDecay])
def test_warmup_steps_take_the_place_of_the_fraction(schedule):
    by_steps = factors(schedule, 20, total_steps=20, warmup=0.9, warmup_steps=4)
    assert by_steps == factors(schedule, 20, total_steps=20, warmup=0.2)
    assert factors(schedule, 1, total_steps=20, warmup=0.9, warmup_steps=0) == [1]


def test_a_constant_learning_rate_can_warm_up():
    assert factors(schedules.Constant, 6, warmup_steps=4) == [0.25, 0.5, 0.75, 1, 1, 1]


def test_padding_is_not_counted_but_a_prompt_is():
    ids = torch.ones(2, 4, dtype=torch.long)
    targets = torch.tensor([[-100, 5, 6, -100], [1, 2, 3, 4]])
    mapping = {
        "input_ids": ids,
        "attention_mask": torch.tensor([[0, 1, 1, 1], [1, 1, 1, 1]]),
        "labels": targets,
    }
    for batch in ((ids, targets), mapping, [mapping, torch.tensor([0, 1])]):
        assert sequence_lengths(batch).tolist() == [3, 4]
    assert sequence_lengths((torch.ones(2, 4), torch.tensor([0, 1]))) is None


def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 100}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, head_dim=16)
    return transformers.LlamaForCausalLM(config)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    "build", [lambda: GPT(100, 24, layers=2, width=32, heads=4), llama], ids=["gpt", "llama"]
)
def test_flops_are_those_that_torch_counts(build, frozen):
    model = build()
    flops = ModelFlops(model)
    for name, weight in model.named_parameters():
        weight.requires_grad_(not (frozen and "mlp" in name))
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        output = model(torch.randint(100, (3, 24)))
        getattr(output, "logits", output).sum().backward()
    per_token = flops.per_token(dict(model.named_parameters())) + flops.per_pair * 24
    assert 3 * 24 * per_token == pytest.approx(counter.get_total_flops(), rel=1e-3)
