"""Single passes of split models against their whole copies, on two real processes."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from tasks.language_model import LanguageModel
from tests.engine.kit import notices
from tests.parallel import odd_models as odd
from tests.parallel.harness import assert_matches, train
from tests.parallel.models import LENGTH, VOCABULARY, WIDTH, OwnTask, build, gpt, rows
from tests.parallel.passes import compare_pass, loss_of, started
from tests.processes import on_ranks
from tests.tasks import language_models
from trainer import Refused
from trainer.blocks import TensorParallel
from trainer.blocks.tensor_parallel.collectives import TensorGroup
from trainer.blocks.tensor_parallel.logits import SplitLogits
from trainer.blocks.tensor_parallel.plan import make_plan
from trainer.chain.distributed import dtensor

AUTO, SEQUENCE = TensorParallel(), TensorParallel(sequence=True)
# One all-reduce on two ranks sends the hidden states of three rows once.
HIDDEN_BYTES = 3 * LENGTH * WIDTH * 4
PATTERNS = {"w[qkv]": "colwise", "wo": "rowwise"}


def refusal(function, *args):
    with pytest.raises(Refused) as error:
        function(*args)
    return str(error.value)


class ReadsEmbedding(LanguageModel):
    def forward(self, inputs):
        return self.model.features(inputs) @ self.model.tokens.weight.T


class Penalized(OwnTask):
    def loss(self, batch):
        penalty = sum(weight.square().sum() + weight.norm() for weight in self.parameters())
        return super().loss(batch) + penalty / 100


class Failing(OwnTask):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        raise ValueError(f"The task's own error, at a loss of {loss}")


def error_of_a_failing_step():
    with pytest.raises(Exception) as error:
        train(partial(Failing, layers=1), [AUTO])
    return repr(error.value)


def with_cut_tie():
    task = build("gpt")
    with started(AUTO, task) as runtime:
        task.model.head.weight = nn.Parameter(task.model.tokens.weight.detach().clone())
        runtime.attach([])


def with_other_batches():
    with started(AUTO, build("gpt")) as runtime:
        runtime.dry_run(None, rows(3, seed=dist.get_rank()).tensors)


def with_columns_in_the_wrong_order():
    """Each rank takes its slice of the fused output, as a plain column split would give it."""
    with mock.patch.object(TensorGroup, "exchange", lambda self, part, *_: part):
        return compare_pass(AUTO, build("gpt"))


def masks_of_dropout(block):
    """Returns the loss, and the masks inside the MLP and on the residual stream of the real pass."""
    task, masks = build("own", dropout=0.5), []

    # A hook would keep the layer whole.
    class Noting(nn.Dropout):
        def forward(self, x):
            masks.append((output := super().forward(x)) == 0)
            return output

    task.layers[0].dropout = Noting(0.5)
    with started(block, task):
        return loss_of(task, rows(3).tensors).detach(), masks[-1], masks[-2]


LOSSES = {
    "mean": functional.cross_entropy,
    "smoothed": partial(functional.cross_entropy, label_smoothing=0.2, ignore_index=3),
    "capped": lambda logits, targets: functional.cross_entropy((logits / 2).tanh() * 2, targets),
    "selected": lambda logits, targets: functional.cross_entropy(logits[targets > 9], targets[targets > 9]),
    "weighted": partial(functional.cross_entropy, weight=torch.linspace(1, 2, VOCABULARY)),
    "written to": lambda logits, targets: functional.cross_entropy(logits.mul_(2), targets),
    "z-loss": lambda logits, targets: functional.cross_entropy(logits, targets) + logits.logsumexp(-1).mean(),
}


def with_loss(name):
    """Returns whether the logits were gathered."""
    task, seen = build("gpt", layers=2), []

    def training_step(self, batch, batch_idx):
        seen.append(self(batch[0]))
        return LOSSES[name](seen[-1].flatten(0, 1), batch[1].flatten())

    with mock.patch.object(LanguageModel, "training_step", training_step):
        compare_pass(AUTO, task)
    assert isinstance(seen[-1], SplitLogits)
    return seen[-1].gathered is not None


class Hooked(OwnTask):
    """Collects activations from inside a pair for its loss. Only rank 0 watches the other layer."""

    def __init__(self):
        super().__init__()
        self.features, self.widths = [], []
        self.layers[0].wq.register_forward_hook(self.keep)
        if dist.get_rank() == 0:
            self.layers[1].down.register_forward_pre_hook(self.watch)

    def keep(self, module, args, output):
        self.features.append(output)

    def watch(self, module, args):
        self.widths.append(args[0].size(-1))

    def loss(self, batch):
        return super().loss(batch) + sum(each.square().mean() for each in self.features)


def with_hooks():
    task = build(Hooked)
    return compare_pass(SEQUENCE, task) | {"widths": task.widths}


class Skipping(OwnTask):
    def training_step(self, batch, batch_idx):
        return None if batch_idx == 1 else self.loss(batch)


def in_fp64():
    torch.set_default_dtype(torch.float64)
    try:
        return compare_pass(AUTO, build("own"))
    finally:
        torch.set_default_dtype(torch.float32)


def quick_cases():
    models = {"gpt": gpt, "own": OwnTask, "penalty on weights": Penalized, **odd.STAY_SPLIT, **odd.GATHERED}
    found = {name: compare_pass(AUTO, build(model)) for name, model in models.items()}
    found["sequence"] = compare_pass(SEQUENCE, build("gpt"))
    found["mixes tokens"] = compare_pass(SEQUENCE, build(odd.own(odd.MixesTokens)))
    found["patterns"] = compare_pass(TensorParallel(plan=PATTERNS), build("own"))
    found["wrong order"] = with_columns_in_the_wrong_order()
    found["gathers logits"] = {name for name in LOSSES if with_loss(name)}
    found["dropout"] = [masks_of_dropout(block) for block in (AUTO, SEQUENCE)]
    fused = TensorParallel(plan={"mix": "colwise", "back": "rowwise"})
    found["refusals"] = [
        refusal(compare_pass, fused, build(odd.own(odd.NormedAcrossHeads))),
        refusal(with_cut_tie),
        refusal(with_other_batches),
        refusal(compare_pass, AUTO, ReadsEmbedding(build("gpt").model)),
    ]
    found["hooks"], found["fp64"] = with_hooks(), in_fp64()
    found["skipping"] = train(Skipping, [AUTO], steps=3)
    found["error"] = error_of_a_failing_step()
    return found


@pytest.fixture(scope="module")
def found():
    return on_ranks(2, quick_cases)


def test_attention_and_mlp_pairs_are_found_and_stay_split(found):
    for name in ("gpt", "own", "sequence", "penalty on weights", "fp64", *odd.STAY_SPLIT):
        assert found[0][name]["said"] == [], name
        assert found[0][name]["held"] < 0.6, name
    # Two layers with one pair each, which all-reduces once in each direction.
    assert found[0]["interleaved"]["sent"] == 4 * HIDDEN_BYTES


def test_a_layer_that_a_split_would_change_is_gathered_and_named(found):
    for name in (*odd.GATHERED, "wrong order"):
        assert any("all-gathered" in line and ".*" in line for line in found[0][name]["said"]), name
    assert "has no effect" in found[0]["mixes tokens"]["said"][0]


def test_a_hook_inside_a_layer_sees_the_whole_activations_of_real_calls_only(found):
    assert found[0]["hooks"]["widths"] == [48]
    assert "has a hook" in found[0]["hooks"]["said"][0]


def test_a_step_may_skip_its_batch_as_in_one_process(found):
    assert_matches(found[0]["skipping"], train(Skipping, steps=3))


def test_patterns_split_only_what_they_name(found):
    assert found[0]["patterns"]["sent"] == 4 * HIDDEN_BYTES
    assert found[0]["own"]["held"] < found[0]["patterns"]["held"] < 1


def test_cross_entropy_leaves_the_vocabulary_split_and_other_losses_gather_it(found):
    assert found[0]["gathers logits"] == {"weighted", "written to", "z-loss"}


def test_dropout_differs_between_shards_and_agrees_on_whole_activations(found):
    (first, first_in_sequence), (second, second_in_sequence) = (each["dropout"] for each in found)
    assert first[0] == second[0] and first_in_sequence[0] == second_in_sequence[0]
    assert not first[1].equal(second[1]) and first[2].equal(second[2])
    assert [each[2].size(1) for each in (first_in_sequence, second_in_sequence)] == [4, 3]


def test_faults_are_refused_on_every_rank(found):
    wrong_pair, cut_tie, other_batches, direct_use = found[0]["refusals"]
    assert found[1]["refusals"] == found[0]["refusals"]
    assert "layers.0.mix colwise" in wrong_pair and "another result" in wrong_pair
    assert "model.head.weight and model.tokens.weight were one weight" in cut_tie
    assert "different ones" in other_batches
    assert "replicate" in direct_use


def test_an_error_in_the_step_reaches_the_caller(found):
    assert all("The task's own error" in of_rank["error"] for of_rank in found)


@pytest.mark.parametrize(
    ("plan", "reason"),
    [
        ({"qvk": "colwise"}, "qkv"),
        ({"norm": "colwise"}, "not a linear layer"),
        ({"head": "rowwise"}, "the tie would be cut"),
        ({"head": "colwise_gather_output", "tokens": "replicate"}, "the tie would be cut"),
        ({"qkv": "colwise", "attention.*": "rowwise"}, "both colwise and rowwise"),
        ({"blocks": "gather_weights"}, "has no forward"),
        ({"qkv": "columns"}, "unknown style columns"),
        ("all", "it should be auto"),
    ],
)
def test_a_plan_that_does_not_fit_is_refused(plan, reason):
    with pytest.raises(Refused, match=reason):
        make_plan(build("gpt"), TensorParallel(plan=plan))


def attention_is_returned_on_request():
    task = build(odd.MORE_THAT_STAY_SPLIT["eager attention"])
    tokens = rows(3).tensors[0]
    expected = task.model(tokens, output_attentions=True).attentions
    with notices(), started(AUTO, task):
        task.model(tokens)
        torch.testing.assert_close(task.model(tokens, output_attentions=True).attentions, expected)


def only_one_rank_has_work():
    """Every token goes to the first two of four experts."""
    task = build(odd.MORE_THAT_STAY_SPLIT["mixtral"])

    router = type(task.model.model.layers[0].mlp.gate)
    choose = router.forward

    def first_two(self, x):
        output = choose(self, x)
        return *output[:2], torch.arange(2).expand_as(output[2])

    with mock.patch.object(router, "forward", first_two):
        assert compare_pass(AUTO, task)["said"] == []


def families():
    found = {}
    for name, model in {**odd.MORE_THAT_STAY_SPLIT, **odd.MORE_THAT_ARE_GATHERED}.items():
        # A layer that cannot split its tokens is run as it is without sequence parallelism.
        found[name] = compare_pass(SEQUENCE, build(model), atol=5e-5)
    attention_is_returned_on_request()
    only_one_rank_has_work()
    return found


@pytest.mark.long
def test_model_families_give_their_whole_results():
    for name, result in on_ranks(2, families)[0].items():
        gathers = any("all-gathered" in line for line in result["said"])
        assert gathers == (name in odd.MORE_THAT_ARE_GATHERED), (name, result["said"])


def packed_and_chunked(family, block):
    batch = language_models.padded_batch()
    plain = language_models.build(family)
    is_mixture = family == "mixtral"
    loss = plain(**batch, **{"output_router_logits": True} if is_mixture else {}).loss
    expected = language_models.gradients(plain, loss)
    task = LanguageModel(language_models.build(family), is_mixture, chunked_head=True, packing=True)
    task.setup("fit")
    with started(block, task) as runtime, mock.patch.object(SplitLogits, "whole", side_effect=AssertionError):
        loss = runtime.around_step(lambda: loss_of(task, batch))
        found = dtensor.gathered(language_models.gradients(task.model, loss))
    language_models.assert_same(found, expected)


def packed_families():
    for family, block in [("llama", SEQUENCE), ("gpt2", AUTO), ("gemma2", AUTO), ("mixtral", SEQUENCE)]:
        packed_and_chunked(family, block)


@pytest.mark.long
def test_packing_and_the_chunked_head_equal_plain_transformers_without_gathering_logits():
    on_ranks(2, packed_families)
