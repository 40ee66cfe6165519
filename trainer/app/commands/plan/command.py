"""Where planning starts: ``command=plan``, a run with ``auto``, and a run that ran out of memory."""

import gc
import logging
import traceback
from contextlib import suppress
from typing import Any

import torch

from trainer.app.build.task import build_blocks
from trainer.app.commands.plan.auto import Choice, Chooser
from trainer.app.commands.plan.forecast import Forecast, Forecaster
from trainer.app.commands.plan.machine import Machine, free_memory, probe_speeds
from trainer.app.config.saved import SavedConfig
from trainer.app.config.schema import Settings
from trainer.app.console import format_table
from trainer.app.launch.gpus import count_gpus
from trainer.app.launch.outcome import Outcome, OutOfMemory
from trainer.app.launch.ranks import RankContext
from trainer.app.run.folder import RunFolder, unwritable, write_json
from trainer.blocks import Auto
from trainer.blocks._common.sizes import show_bytes
from trainer.chain import Phase, Refused
from trainer.chain.distributed.mesh import TENSOR_PARALLEL

log = logging.getLogger("trainer")


def plan(config: SavedConfig, folder: RunFolder) -> Outcome:
    """Runs ``command=plan``: prints the forecast for ``config``, and writes it to ``plan.json`` in
    ``folder``.
    """
    settings = Settings(**config.with_run_folder(folder.path))
    wanted, gpus = settings.trainer, count_gpus()
    devices = max(gpus, 1) if wanted.devices in ("auto", -1) else wanted.devices
    per_node = len(devices) if isinstance(devices, list) else devices
    on_gpu = wanted.accelerator in ("cuda", "gpu") or (wanted.accelerator == "auto" and gpus > 0)
    forecaster = Forecaster(settings, per_node * wanted.num_nodes, on_gpu)
    choice = Choice(forecaster.blocks)
    auto = next((block for block in build_blocks(settings) if isinstance(block, Auto)), None)
    if auto is not None:
        device = torch.device("cuda" if on_gpu else "cpu")
        if auto.memory is None and on_gpu and not gpus:
            raise Refused("strategy.auto.memory: this machine has no GPU to measure. Give one GPU's memory.")
        memory = free_memory(device, per_node) if auto.memory is None else None
        choice = Chooser(forecaster, Machine(device, memory, per_node=per_node), auto).choose()
        _announce(choice)
    forecast = forecaster.forecast(choice.blocks, choice.batch)
    figures = _figures(forecast)
    if auto is not None:
        figures["auto"] = choice.values
    log.info(_table(forecast, per_node))
    if TENSOR_PARALLEL in forecast.axes_between_nodes(per_node):
        log.warning(
            "A tensor-parallel group spans several nodes, so every layer will wait for the network. Choose a "
            f"degree that divides trainer.devices={per_node}."
        )
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        write_json(folder.path / "plan.json", figures)
    except OSError as error:
        raise unwritable(folder, error) from error
    log.info(f"The plan is in {folder}/plan.json")
    return Outcome("finished")


def _figures(forecast: Forecast) -> dict[str, Any]:
    """Returns the contents of ``plan.json``."""
    costs, training_pass = forecast.costs, forecast.training_pass
    return {
        "chain": list(forecast.actions),
        "actions": forecast.actions,
        "world_size": forecast.world_size,
        "data_parallel_size": costs.world_size,
        "mesh": forecast.mesh,
        "weight_bytes": round(costs.weights),
        "gradient_bytes": round(costs.gradients),
        "optimizer_state_bytes": round(costs.optimizer_state),
        "block_state_bytes": round(costs.block_state + costs.buffers),
        "peak_activation_bytes": training_pass.peak_bytes,
        "plain_peak_activation_bytes": training_pass.plain_peak_bytes,
        "total_bytes": forecast.total_bytes,
        "extra_flops": training_pass.extra_flops,
        "bytes_sent_per_step": round(costs.sent_per_step),
        "bytes_sent_by_axis": forecast.sent_by_axis,
        "bubble": costs.bubble,
        "checkpoint_bytes": forecast.checkpoint_bytes,
    }


def _table(forecast: Forecast, per_node: int) -> str:
    costs, training_pass = forecast.costs, forecast.training_pass
    plain = f"peak, with new gradients; {show_bytes(training_pass.plain_peak_bytes)} without recompute"
    rows = [
        ["  weights", show_bytes(costs.weights), ""],
        ["  gradients", show_bytes(costs.gradients), "counted in the activations' peak"],
        ["  optimizer state", show_bytes(costs.optimizer_state), ""],
        ["  block state", show_bytes(costs.block_state + costs.buffers), "with communication buffers"],
        ["  activations", show_bytes(training_pass.peak_bytes), plain],
        ["  total", show_bytes(forecast.total_bytes), ""],
        ["  extra compute", f"{training_pass.extra_flops:.1%}", "of a plain pass's FLOPs"],
        ["  sent", show_bytes(costs.sent_per_step), "a step"],
    ]
    between_nodes = forecast.axes_between_nodes(per_node)
    for axis, sent in forecast.sent_by_axis.items():
        where = "between nodes" if axis in between_nodes else "inside a node"
        rows.append([f"    along {axis}", show_bytes(sent), f"{forecast.mesh[axis]} ranks, {where}"])
    if costs.bubble:
        rows.append(["  bubble", f"{costs.bubble:.1%}", "of a batch's time, in which a stage waits"])
    chain = (
        format_table([[f"  {name}", action] for name, action in forecast.actions.items()]) or "  no blocks"
    )
    checkpoint = f"A checkpoint takes {show_bytes(forecast.checkpoint_bytes)}"
    if costs.saved_rank_state:
        checkpoint += f", of which each rank's block state is {show_bytes(costs.saved_rank_state)}"
    ranks = f"{forecast.world_size} ranks"
    if costs.world_size < forecast.world_size:
        ranks += f" (data-parallel size {costs.world_size})"
    return f"Chain:\n{chain}\nOn each of {ranks}:\n{format_table(rows)}\n{checkpoint}."


def _announce(choice: Choice) -> None:
    lines = ["auto chose:", *choice.reasons]
    if choice.values:
        lines.append(f"The same by hand: {choice.overrides()}")
    log.info("\n  ".join(lines))


def _device(context: RankContext) -> torch.device:
    if context.topology.accelerator == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def resolve_auto(config: SavedConfig, settings: Settings, context: RankContext) -> SavedConfig:
    """Returns ``config`` with ``auto`` replaced by the blocks that rank 0 chooses. All ranks must call it."""
    auto = Auto(**settings.strategy[Auto.name])
    ranks = context.ranks
    device = _device(context)
    low_precision = "amp" in auto.allow or any(
        Phase.PRECISION in block.phases() for block in build_blocks(settings)
    )
    speeds = probe_speeds(device, ranks, low_precision) if ranks.size > 1 and auto.allow else (None, None)
    forecaster = Forecaster(settings, ranks.size, device.type == "cuda") if ranks.rank == 0 else None
    memory = int(ranks.all_reduce_numbers([free_memory(device, context.topology.per_node)], "min")[0])
    result: dict[str, Any] | Refused = {}
    if forecaster is not None:
        try:
            link_speed, compute_speed = speeds
            machine = Machine(device, memory, link_speed, compute_speed, context.topology.per_node)
            choice = Chooser(forecaster, machine, auto).choose()
            _announce(choice)
            result = choice.values
        except Refused as refusal:
            result = refusal
    result = ranks.broadcast_object(result)
    if isinstance(result, Refused):
        raise result
    return config.with_auto_resolved(result)


def explain_out_of_memory(error: BaseException, settings: Settings, context: RankContext) -> OutOfMemory:
    """Returns an error that names settings that would fit. It first frees the failed run's tensors."""
    traceback.clear_frames(error.__traceback__)
    error.__traceback__ = None
    gc.collect()
    advice = "Add +strategy=auto, and lower strategy.auto.memory if that is not enough."
    with suppress(Exception):
        device = _device(context)
        forecaster = Forecaster(settings, context.ranks.size, device.type == "cuda")
        per_node = context.topology.per_node
        machine = Machine(device, free_memory(device, per_node), per_node=per_node)
        choice = Chooser(forecaster, machine, Auto()).choose()
        if choice.values:
            advice = f"These settings would fit: {choice.overrides()} Or let +strategy=auto choose them."
    cause = str(error).partition("\n")[0] or "MemoryError"
    return OutOfMemory(f"Out of memory: {cause}\n{advice}")
