"""The memory, traffic and bubble of a pipeline, for ``command=plan``. Each is that of the worst stage."""

from collections.abc import Mapping
from itertools import pairwise
from weakref import WeakKeyDictionary

import torch
from torch import nn

from trainer.blocks.pipeline import Pipeline, cuts
from trainer.blocks.pipeline.survey import Survey
from trainer.chain import Refused
from trainer.chain.costs import Costs, ring_all_reduce_bytes
from trainer.chain.distributed.stages import PIPELINE
from trainer.chain.site import SampleStep

# auto forecasts many chains on one model, and a survey of a large one takes seconds.
_SURVEYS: WeakKeyDictionary[nn.Module, dict[object, Survey | None]] = WeakKeyDictionary()


def forecast(settings: Pipeline, costs: Costs) -> str:
    """Changes ``costs`` to those of a stage, and returns a few words on the split."""
    module = costs.module
    assert module is not None
    layers = cuts.find_layers(settings, module)
    rows, count = cuts.micro_batch_rows(settings, module, costs.batch)
    first_rows = -(-rows // count)
    survey = _survey(settings, costs, layers, first_rows)
    split = cuts.cuts_from(settings, module, layers, survey)
    stage_of = {name: split.stage_of(at, settings.stages) for at, name in enumerate(split.layers)}
    private = cuts.private_weights(module, {name: layers[name] for name in split.layers})
    owners = {weight: stage_of[layer] for weight, layer in private.items()}
    shared_gradients = _keep_largest_stage(costs, module, owners, settings.stages)

    # Another block's collectives in the layers are now made by one stage each.
    layer_share = max(map(list(stage_of.values()).count, range(settings.stages))) / len(stage_of)
    for axis, size in list(costs.sent_by_axis.items()):
        costs.send_along(axis, (size - costs.sent_outside_layers.get(axis, 0.0)) * (layer_share - 1))
    costs.sent_for_shared_gradients = ring_all_reduce_bytes(shared_gradients, settings.stages)
    costs.send_along(PIPELINE, costs.sent_for_shared_gradients)
    if survey is not None:
        per_micro_batch = _most_sent(survey, split, settings.stages)
        costs.send_along(PIPELINE, per_micro_batch * rows / first_rows * costs.batches_per_step)
    written = [0, *[1] * len(split.layers), 0] if survey is None else survey.written
    costs.activation_share *= _activation_share(settings, split, written, count)
    costs.passes_per_batch, costs.bubble = count, settings.bubble(count)
    runs = settings.parts // settings.stages
    costs.pass_starts_per_batch = count * runs + min(_warm_up(settings, 0, count), count * runs - 1)
    costs.skipped_layers = (runs - 1) / 2
    costs.unused = _unused_at_one_end(costs, module, owners)
    text = (
        f"{settings.schedule} over {settings.stages} stages with {count} micro-batches, bubble "
        f"{costs.bubble:.0%}, layers {' | '.join(str(len(run)) for run in split.runs)}"
    )
    return text if survey is not None else f"{text}, balanced by weights and without the activations' traffic"


def _survey(settings: Pipeline, costs: Costs, layers: Mapping[str, nn.Module], rows: int) -> Survey | None:
    assert costs.module is not None and costs.forward is not None
    known, key = _SURVEYS.setdefault(costs.module, {}), (tuple(layers), rows, id(costs.batch))
    if key not in known:
        sample = SampleStep(costs.batch, torch.no_grad()(costs.forward))
        try:
            known[key] = cuts.measure(settings, costs.module, layers, sample, torch.device("cpu"))
        except Refused:
            raise
        except Exception:
            # The layers may need real values, as a mixture of experts does.
            known[key] = None
    return known[key]


def _keep_largest_stage(costs: Costs, module: nn.Module, owners: Mapping[str, int], stages: int) -> float:
    """Leaves in ``costs`` what the largest stage holds. Returns the bytes of the gradients that all hold."""
    params = dict(module.named_parameters())
    numels = {name: param.numel() * costs.held.get(name, 1.0) for name, param in params.items()}
    sizes = {name: numels[name] * param.element_size() for name, param in params.items()}
    trained = {name for name, param in params.items() if param.requires_grad}

    def held_by(stage: int) -> list[str]:
        return [name for name in params if owners.get(name, stage) == stage]

    def resident(stage: int) -> float:
        return sum(sizes[n] * (2 + costs.states_per_weight if n in trained else 1) for n in held_by(stage))

    kept = held_by(max(range(stages), key=resident))
    costs.held.update(dict.fromkeys(params.keys() - kept, 0.0))
    share = sum(sizes[n] for n in kept if n in trained) / max(1.0, sum(sizes[n] for n in trained))
    costs.weights -= sum(sizes.values()) - sum(sizes[name] for name in kept)
    costs.trainable = [(round(numels[n]), params[n].element_size()) for n in kept if n in trained]
    costs.gradients *= share
    costs.optimizer_state *= share
    costs.block_state *= share
    costs.buffers *= share
    costs.sent_between_replicas *= share
    return sum(sizes[name] for name in trained if name not in owners)


def _unused_at_one_end(costs: Costs, module: nn.Module, owners: Mapping[str, int]) -> set[str]:
    """Returns the smaller of two sets: the weights defined only before the layers, or only after them."""
    names = {param: name for name, param in module.named_parameters()}
    order = [names[param] for _, param in module.named_parameters(remove_duplicate=False)]
    first = next((at for at, name in enumerate(order) if name in owners), 0)
    before, after = set(order[:first]), set(order[first:]) - owners.keys()
    sizes = {name: param.numel() * costs.held.get(name, 1.0) for param, name in names.items()}
    return min(before - after, after - before, key=lambda unused: sum(sizes[name] for name in unused))


def _warm_up(settings: Pipeline, stage: int, count: int) -> int:
    """Returns how many forward passes a stage is ahead of its backward passes, given enough micro-batches."""
    later_stages, runs = settings.stages - 1 - stage, settings.parts // settings.stages
    return {
        "gpipe": count - 1,
        "1f1b": later_stages,
        "interleaved": (runs - 1) * settings.stages + 2 * later_stages,
    }[settings.schedule]


def _most_sent(survey: Survey, split: cuts.Cuts, stages: int) -> float:
    """The activations and gradients of one micro-batch that the busiest stage sends."""
    sent = [0] * stages
    for part, cut in enumerate(split.bounds[1:-1]):
        for stage in (part % stages, (part + 1) % stages):
            sent[stage] += survey.carried_bytes[split.layers[cut]]
    return max(sent)


def _activation_share(settings: Pipeline, split: cuts.Cuts, written: list[int], count: int) -> float:
    """The most activations that a stage keeps, as a share of those of the whole model on the whole batch."""
    stages, runs = settings.stages, [sum(written[1 + a : 1 + b]) for a, b in pairwise(split.bounds)]
    runs[0] += written[0]
    runs[-1] += written[-1]
    shares = []
    for stage in range(stages):
        own = runs[stage::stages]
        # Each forward pass goes through one of the stage's runs.
        in_flight = (_warm_up(settings, stage, count) + 1) / len(own)
        shares.append(min(in_flight, count) / count * sum(own) / max(1, sum(written)))
    return max(shares)
