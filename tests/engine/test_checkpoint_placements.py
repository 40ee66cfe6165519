"""Checkpoint folders on a 2-D mesh of four real processes, and those of format 1."""

import itertools
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.engine.kit import SaveAtStep, assert_same, rank, run_on
from tests.engine.test_mesh import SplitMlp, fit
from trainer import Refused
from trainer.chain import Phase, Runtime
from trainer.chain.distributed.group import Ranks
from trainer.chain.distributed.mesh import Mesh
from trainer.engine.checkpoint.io import FORMAT_VERSION, SafeCheckpointIO, peek
from trainer.engine.checkpoint.ranks import restore
from trainer.engine.checkpoint.sharded.lazy_tensor import read_like
from trainer.engine.checkpoint.sharded.parts import prepare_rank_files
from trainer.engine.checkpoint.sharded.save import write_folder

LAYOUTS = list(itertools.product([Replicate(), Shard(0), Shard(1)], repeat=2))
# Neither dimension divides evenly.
VALUES = torch.arange(35.0).view(5, 7)


def save_and_load_every_layout(folder):
    world = Ranks(rank(), 4, dist.new_group(backend="gloo"))
    mesh = Mesh(world, {"tp": 2}).device_mesh("cpu", "dp", "tp")
    saved = {str(n): distribute_tensor(VALUES + n, mesh, layout) for n, layout in enumerate(LAYOUTS)}
    part = prepare_rank_files({"state_dict": saved, "chain": {}}, folder / "a.ckpt", world)
    for name, tensor in saved.items():
        assert part["tensors"][f"state_dict.{name}"].to_local().is_set_to(tensor.to_local())
    write_folder(part, world)

    lazy = peek(folder / "a.ckpt")["state_dict"]
    for layout in LAYOUTS:
        weights = {"w": distribute_tensor(torch.zeros(5, 7), mesh, layout)}
        for source in (lazy, {name: VALUES + int(name) for name in saved}):
            for name, tensor in read_like(source, weights, lambda _: "w").items():
                assert tensor.placements == layout
                assert_same(tensor.full_tensor(), VALUES + int(name))

    # Without a weight of its shape, a tensor keeps its placements along the axes that remain.
    for axes in (slice(0, 2), slice(1, 2)):
        smaller = mesh[mesh.mesh_dim_names[axes]]
        weights = {"w": distribute_tensor(torch.zeros(2), smaller), "plain": torch.zeros(5, 7)}
        for name, tensor in read_like(lazy, weights, lambda _: None).items():
            assert tensor.placements == saved[name].placements[axes]
            assert_same(tensor.full_tensor(), VALUES + int(name))
    assert_same(read_like(lazy, weights, lambda _: "plain"), {name: VALUES + int(name) for name in saved})

    partial = DTensor.from_local(torch.full((2,), 1.0 + rank()), mesh, [Partial(), Shard(0)])
    write_folder(
        prepare_rank_files({"state_dict": {"sum": partial}, "chain": {}}, folder / "b.ckpt", world), world
    )
    loaded = SafeCheckpointIO().load_checkpoint(folder / "b.ckpt")["state_dict"]["sum"]
    assert loaded.tolist() == [1 + 3, 1 + 3, 2 + 4, 2 + 4]


def test_any_placements_are_saved_without_gathering_and_load_into_any_other(tmp_path):
    run_on(4, save_and_load_every_layout, tmp_path)


class SplitTwice(SplitMlp):
    """Tensor parallelism inside FSDP."""

    claims = (Phase.MODULE, Phase.EXCHANGE)

    def start(self, site):
        mesh, module = site.mesh.device_mesh(site.device.type, "dp", "tp"), site.module
        parallelize_module(module, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        for layer in (module.first, module.up, module.down):
            fully_shard(layer, mesh=mesh["dp"], reshard_after_forward=True)
        return Runtime()


def resume_on_other_meshes(folder):
    return {
        "whole": fit([SplitTwice()], 2, callbacks=[SaveAtStep(2, folder / "2.ckpt")]),
        "resumed": fit([SplitTwice()], 2, ckpt_path=folder / "2.ckpt"),
        "tp": fit([SplitMlp()], 2, ckpt_path=folder / "2.ckpt"),
    }


def test_a_run_on_a_two_dimensional_mesh_resumes_exactly_and_on_other_meshes(tmp_path):
    plain = fit([], 1)
    results = run_on(4, resume_on_other_meshes, tmp_path)[0]
    results["one process"] = fit([], 1, ckpt_path=tmp_path / "2.ckpt")
    # val_loss comes from the averaged weights, so this checks the state of ema too.
    torch.testing.assert_close(results, dict.fromkeys(results, plain), rtol=0, atol=1e-5)
    assert_same(results["resumed"], results["whole"])
    average = peek(tmp_path / "2.ckpt")["chain"]["blocks"]["ema"]["averages"]["down.weight"]
    assert average.placements == [("dp", 0), ("tp", 1)]


def load_rank_state(states, saved_mesh, mesh, rank):
    """Returns what a block receives on global rank ``rank`` of ``mesh``."""
    chain = mock.Mock(runtimes={"noting": mock.Mock(spec=Runtime)})
    chain.site.weights = {}
    chain.site.mesh.shape, chain.site.world = mesh, Ranks(rank, torch.Size(mesh.values()).numel())
    restore.load_rank_state(chain, [{"noting": state} for state in states], saved_mesh)
    return [call.args[0] for call in chain.runtimes["noting"].load_rank_state_dict.call_args_list]


def test_each_ranks_own_state_is_averaged_along_the_data_axes_only():
    states = [{"residual": torch.tensor(10.0**rank)} for rank in range(4)]
    saved = {"dp_replicate": 2, "dp_shard": 1, "tp": 2}
    for mesh, expected in [
        ({"dp_replicate": 1, "dp_shard": 2, "tp": 2}, [1, 10, 100, 1000]),
        ({"dp_replicate": 1, "tp": 2}, [50.5, 505]),
        ({"dp_replicate": 3, "tp": 2}, [50.5, 505] * 3),
    ]:
        for global_rank, value in enumerate(expected):
            assert load_rank_state(states, saved, mesh, global_rank) == [{"residual": value}]
    with pytest.raises(Refused, match=r"from tp=2 to no model axis: strategy\.noting saved state"):
        load_rank_state(states, saved, {"dp_replicate": 4}, 0)
    assert load_rank_state([{}] * 4, saved, {"dp_replicate": 4}, 0) == []


@pytest.mark.parametrize("name", ["format-1", "format-1-sharded"])
def test_format_1_is_migrated(name):
    path = Path(__file__).parents[1] / "app/released" / name / "stopped/checkpoints/last.ckpt"
    written = torch.load(path / "meta.pt" if path.is_dir() else path, weights_only=True)
    migrated = peek(path)
    assert (written["format_version"], migrated["format_version"]) == (1, FORMAT_VERSION)
    assert migrated["chain"]["mesh"] == {"dp_replicate": len(migrated["chain"]["ranks"]), "dp_shard": 1}
    assert migrated["chain"]["converted_by"] == []
    if path.is_dir():
        sharded = [name for name, value in written["state_dict"].items() if value["layout"] == "rows"]
        assert sharded and all(migrated["state_dict"][name].placements == [("dp", 0)] for name in sharded)
    else:
        assert_same(migrated["optimizer_states"], written["optimizer_states"])
