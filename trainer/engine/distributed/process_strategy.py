"""DDPStrategy's handling of processes, extended to a run that has only one."""

import inspect
import logging
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal, cast

import torch
import torch.distributed as dist
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy
from torch import Tensor, nn
from torch.distributed.constants import default_pg_timeout
from torch.nn.parallel import DistributedDataParallel

from trainer.chain import Plan, Refused, Split, deferred
from trainer.chain.chain import Chain
from trainer.chain.distributed import dtensor, stages
from trainer.chain.distributed.group import Ranks
from trainer.chain.distributed.mesh import DATA_PARALLEL, Mesh
from trainer.chain.errors import Problems, suggest
from trainer.chain.resolve import mesh_problems
from trainer.engine.checkpoint import deferred_state
from trainer.engine.checkpoint.async_writer import AsyncWriter
from trainer.engine.checkpoint.files.remote import location
from trainer.engine.checkpoint.io import CheckpointNotWritten, SafeCheckpointIO, is_web_address
from trainer.engine.checkpoint.sharded.load import open_folder, parameters_hidden
from trainer.engine.distributed.buffers import broadcast_named
from trainer.engine.distributed.network import choose_gloo_interface
from trainer.engine.lightning import construction, internals, packages


class _OneProcess(LightningEnvironment):
    """A run of its own, whatever a launcher's variables say about the other tasks of the job."""

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return 0


class ProcessStrategy(DDPStrategy):
    """Owns the mesh, DDP and Lightning's collectives. It knows what blocks shard, and no particular block."""

    splits = Split.NOTHING
    """The most that any block shards over the ranks."""

    def __init__(
        self,
        *,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] | None = None,
        find_unused_parameters: bool | None = None,
        **kwargs: Any,
    ) -> None:
        # LightningCLI finds the base class's arguments only if this call passes kwargs on unchanged.
        super().__init__(start_method=start_method or "popen", **kwargs)
        known = inspect.signature(DistributedDataParallel).parameters
        # It then passes every argument that it has found, so None must mean the default.
        given = self._ddp_kwargs | {"find_unused_parameters": find_unused_parameters}
        self._ddp_kwargs = {k: value for k, value in given.items() if value is not None or k not in known}
        self._was_given_start_method = start_method is not None
        # One process never builds DDP, and so would never notice a misspelt argument.
        if unknown := self._ddp_kwargs.keys() - known.keys():
            name = min(unknown)
            choices = [
                *inspect.signature(type(self)).parameters,
                *inspect.signature(DDPStrategy).parameters,
                *known,
            ]
            raise Refused(f"{type(self).__name__} has no argument {name}. {suggest(name, choices)}")
        self._was_given_environment = self.cluster_environment is not None
        self.mesh = Mesh(Ranks())
        self.writer: AsyncWriter | None = None
        """While this defers, ``save_checkpoint`` leaves the writing to it."""
        self._writing_ranks: Ranks | None = None
        self.requested_precision: Any = None
        self._warned_of_async_logging = False
        self.uneven_batches = False
        """Whether the ranks' batches may differ in size at this moment."""

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes its own process groups."""
        return {**super().__getstate__(), "mesh": Mesh(Ranks()), "writer": None, "_writing_ranks": None}

    @property
    def stock(self) -> DDPStrategy:
        """This strategy with the methods of Lightning's own, in the Trainer's package."""
        return cast(DDPStrategy, super())

    @property
    def accelerator(self) -> Any:
        return self._accelerator

    @accelerator.setter
    def accelerator(self, accelerator: Any) -> None:
        # This is the first that a new Trainer does with its strategy.
        construction.join_trainer(self)
        self._accelerator = accelerator

    @property
    def world(self) -> Ranks:
        """Every rank of the run."""
        return self.mesh.world

    @property
    def ranks(self) -> Ranks:
        """This rank's data-parallel group."""
        return self.mesh[DATA_PARALLEL]

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        if not self.mesh.splits_model:
            return super().distributed_sampler_kwargs
        return {"num_replicas": self.ranks.size, "rank": self.ranks.rank}

    @property
    def checkpoint_io(self) -> Any:
        return SafeCheckpointIO() if self._checkpoint_io is None else super().checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: Any) -> None:
        self._checkpoint_io = io

    @property
    def has_io_plugin(self) -> bool:
        return self._checkpoint_io is not None

    @property
    def broadcasts_buffers(self) -> bool:
        return self.ranks.size > 1 and self._ddp_kwargs.get("broadcast_buffers", True)

    @property
    def spawns(self) -> bool:
        """Whether the ranks end with each Trainer call, and the main process only waits for them."""
        return isinstance(self._launcher, internals.ReturningLauncher)

    def _configure_launcher(self) -> None:
        self.requested_precision = construction.requested_precision()
        if not self._was_given_start_method and construction.is_interactive(self):
            self._start_method = "fork"
        if self.num_processes * self.num_nodes == 1:
            self._launcher = None
            if not self._was_given_environment and (self.world_size, self.global_rank) != (1, 0):
                # Lightning runs one device without a cluster environment, also under srun or torchrun.
                self.cluster_environment = packages.adapt(_OneProcess(), self)
        elif self._start_method == "popen":
            super()._configure_launcher()
        else:
            launcher = internals.ReturningLauncher(self, start_method=self._start_method)
            self._launcher = packages.adapt(launcher, self)

    def setup_distributed(self) -> None:
        if self.world_size == 1:
            return
        super().setup_distributed()
        if self._timeout is not None and self._timeout != default_pg_timeout:
            # The default group, which DDP and FSDP use, may be older than this strategy.
            assert dist.group.WORLD is not None
            dist.group.WORLD.set_timeout(self._timeout)
        if self.world.size == 1:
            if self.num_nodes > 1 and dist.get_backend() == "nccl":
                assert self.cluster_environment is not None
                choose_gloo_interface(self.cluster_environment.main_address)
            world = Ranks(self.global_rank, self.world_size)
            world.timeout = self._timeout or world.timeout
            # Also under gloo, which does not need it, so that CPU runs take the path that GPU runs take.
            world.host_group = world.group_for("host", "gloo")
            self.mesh = Mesh(world)

    def build_mesh(self, plan: Plan) -> None:
        """Arranges the ranks along the axes that the blocks declare, unless an earlier call has."""
        Problems(mesh_problems(plan, self.world_size)).refuse()
        if any(self.mesh.shape.get(axis) != size for axis, size in plan.axes.items()):
            self.mesh = Mesh(self.world, plan.axes)

    # With start_method spawn or fork, the ranks are new processes for each Trainer call.

    def before_spawning(self) -> None:
        """Runs in the main process."""

    def state_for_main_process(self) -> bytes:
        """Runs on rank 0 at the end of a call."""
        return b""

    def load_state_from_rank(self, state: bytes) -> None:
        """Runs in the main process, with what ``state_for_main_process`` returned."""

    @property
    def splits_weights(self) -> bool:
        return self.splits == Split.WEIGHTS and self.world_size > 1

    def replicate(self, module: nn.Module) -> None:
        """Puts the module on the device, the same on all ranks, but for weights that a block will split."""
        if self.splits != Split.NOTHING and self.has_io_plugin:
            raise Refused(
                "A CheckpointIO plugin would not be used: each rank writes its own part. Remove it."
            )
        with parameters_hidden(module) if self.splits_weights else nullcontext():
            self.model_to_device()
            if self.world_size > 1:
                tensors = [*module.named_parameters(), *module.named_buffers()]
                broadcast_named(tensors, module, self.world)

    def replicate_split_weights(self, module: nn.Module) -> None:
        """Does the rest of ``replicate``, after a block has split weights along a model axis."""
        params = [(name, param) for name, param in module.named_parameters() if not param.is_meta]
        whole = [(name, param) for name, param in params if not dtensor.is_distributed(param)]
        for _, param in whole:
            param.data = param.data.to(self.root_device)
        broadcast_named(whole, module, stages.same_stage(self.mesh))
        shards = [(name, dtensor.local(param)) for name, param in params if dtensor.is_distributed(param)]
        broadcast_named(shards, module, self.ranks)

    def apply_sync_batchnorm(self, module: nn.Module) -> None:
        if self._layer_sync is None or self.ranks.size == 1:
            return
        if self.root_device.type == "cpu":
            raise Refused(
                "trainer.sync_batchnorm needs CUDA: torch has no kernel for it on a CPU. Remove it."
            )
        self._layer_sync.apply(module)
        for layer in module.modules():
            if isinstance(layer, nn.SyncBatchNorm) and layer.process_group is None:
                layer.process_group = self.ranks.group

    def start_ddp(self, chain: Chain, stock: bool, exact_resume: bool) -> None:
        """Wraps the model in DDP over the ranks whose gradients no block synchronizes, if there are any."""
        # DDP expects one backward pass after each forward pass.
        overlaps_passes = chain.scheduler is not None
        if self._ddp_comm_hook is not None and (chain.replaces_ddp or chain.has_dtensors or overlaps_passes):
            raise Refused("ddp_comm_hook would never be called, because a block replaces DDP. Remove one.")
        if chain.ddp_ranks.size == 1 or overlaps_passes or (self.splits_weights and chain.has_dtensors):
            return
        if not stock and not self._ddp_kwargs.get("static_graph"):
            # With this DDP never reorders its buckets, so sums round alike before and after a resume.
            self._ddp_kwargs.setdefault("find_unused_parameters", True)
        if chain.ddp_ranks is not self.world:
            self._ddp_kwargs["process_group"] = chain.ddp_ranks.group
        self.configure_ddp()
        if self._ddp_comm_hook is not None and self.root_device.type != "cuda":
            assert isinstance(self.model, DistributedDataParallel)
            wrap = self._ddp_comm_wrapper or (lambda hook: hook)
            self.model.register_comm_hook(self._ddp_comm_state, wrap(self._ddp_comm_hook))
        if self._model_averaging_period is not None:
            if not stock:
                raise Refused("model_averaging_period works only without blocks and exact_resume. Remove it.")
            self._enable_model_averaging()
        if self._ddp_comm_state is not None and exact_resume:
            chain.site.say(
                "Resume will not be exact if ddp_comm_state changes during the run: it is not saved."
            )

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if self.world_size > 1 and not self.world.collectives_disabled:
            super().barrier()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return (
            super().broadcast(obj, src)
            if self.world_size > 1 and not self.world.collectives_disabled
            else obj
        )

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if self.world.collectives_disabled and not self._warned_of_async_logging and self.is_global_zero:
            self._warned_of_async_logging = True
            logging.getLogger("trainer").warning(
                "The workers train asynchronously, so what a training batch logs is one worker's own, "
                "whatever sync_dist says."
            )
        if self.world_size == 1 or self.world.collectives_disabled:
            return tensor
        if isinstance(tensor, Tensor) and reduce_op in ("mean", "avg") and not tensor.is_floating_point():
            # Lightning rounds the mean of an integer down, and so miscounts samples.
            tensor = tensor.to(torch.get_default_dtype())
        if group is None and self.ranks.size == 1:
            return tensor
        return super().reduce(tensor, group or self.ranks.group, reduce_op)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if self.world.collectives_disabled:
            return bool(decision)
        return bool(self.world.all_reduce_numbers([bool(decision)], "min" if all else "max")[0])

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if not self.ranks.needs_collective():
            return tensor
        if self.uneven_batches and group in (None, dist.group.WORLD):
            shapes = self.ranks.all_gather_object(tuple(tensor.shape))
            if len(set(shapes)) > 1:
                raise Refused(
                    "all_gather needs one shape on every rank, but evaluation counts each sample once, and "
                    f"so has {shapes}. Gather with a torchmetrics metric, or pass pad_evaluation=True to "
                    "ChainStrategy."
                )
        return super().all_gather(tensor, group or self.ranks.group, sync_grads)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        if self.has_io_plugin or is_web_address(checkpoint_path):
            return super().load_checkpoint(checkpoint_path, weights_only)
        module, path, safe = self.lightning_module, location(checkpoint_path), weights_only is not False
        assert module is not None
        if deferred.applies_to(module) and path.exists():
            return deferred_state.open_checkpoint(path, self.world, safe, module)
        if path.is_dir():
            return open_folder(path, self.world, safe, module, self.splits_weights)
        return super().load_checkpoint(checkpoint_path, weights_only)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        writer = self.writer if self.writer is not None and self.writer.defers else None
        if self.splits != Split.NOTHING:
            self._save_folder(checkpoint, filepath, writer)
        elif writer is None:
            self._save_file(checkpoint, filepath, storage_options)
        elif self.is_global_zero:
            writer.write(partial(self.checkpoint_io.save_checkpoint, path=filepath), checkpoint)

    def _save_folder(self, checkpoint: dict[str, Any], filepath: Any, writer: AsyncWriter | None) -> None:
        # They import DTensor and torch.distributed.checkpoint, which is slow.
        from trainer.engine.checkpoint.sharded.parts import prepare_rank_files
        from trainer.engine.checkpoint.sharded.save import write_folder

        part = prepare_rank_files(checkpoint, filepath, self.world)
        if writer is None:
            write_folder(part, self.world)
            return
        if self._writing_ranks is None:
            # The writers' collectives must not mix with training's.
            group = self.world.group_for("checkpoint writers", "gloo") if self.world_size > 1 else None
            self._writing_ranks = Ranks(self.world.rank, self.world.size, group)
        writer.write(partial(write_folder, ranks=self._writing_ranks), part)

    def _save_file(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any) -> None:
        failure = None
        try:
            super().save_checkpoint(checkpoint, filepath, storage_options)
        except CheckpointNotWritten as error:
            failure = error
        # The other ranks would wait for rank 0 until their timeout.
        shared = self.world.broadcast_object(failure)
        if shared is not None:
            raise failure or shared


construction.register_in_other_package(ProcessStrategy)
