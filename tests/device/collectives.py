"""A process group for the stand-in device that holds its callers to NCCL's rules."""

import pickle
from functools import partialmethod

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future
from torch.distributed import distributed_c10d
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.device.stand_in import NAME

BACKEND = "nccl_rules"
# Both spellings where torch's versions differ. Any other collective fails, as a missing backend.
COLLECTIVES = (
    *("allreduce", "broadcast", "reduce", "gather", "scatter", "barrier", "send", "recv"),
    *("allgather", "_allgather_base", "all_gather_single"),
    *("alltoall", "alltoall_base", "all_to_all_single"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"),
)


class DeviceGroup(dist.ProcessGroup):
    """Takes only contiguous tensors on the device, of the types that NCCL has. gloo moves their values."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self):
        return BACKEND

    @property
    def _device_types(self):
        # Where torch puts a pickled object's bytes, to send them over this group.
        return [torch.device(NAME)]

    def run(self, name, *args, **kwargs):
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        for tensor in tensors:
            assert not tensor.is_cpu, f"{name}: NCCL takes no tensor that is on the host"
            assert tensor.is_contiguous(), f"{name}: NCCL takes contiguous tensors only"
            assert tensor.dtype != torch.int16, f"{name}: NCCL has no int16"
        copies = {id(tensor): tensor.detach().to("cpu", non_blocking=True) for tensor in tensors}
        on_host = tree_map_only(torch.Tensor, lambda tensor: copies[id(tensor)], args)
        getattr(self.gloo, "alltoall_base" if name == "all_to_all_single" else name)(
            *on_host, *kwargs.values()
        ).wait()
        for tensor in tensors:
            tensor.data.copy_(copies[id(tensor)], non_blocking=True)
        done = torch.futures.Future()
        done.set_result(args[0] if tensors else [])
        return _create_work_from_future(done)


for _name in COLLECTIVES:
    setattr(DeviceGroup, _name, partialmethod(DeviceGroup.run, _name))


class HostOnlyPickler(pickle.Pickler):
    def persistent_id(self, value):
        if isinstance(value, torch.Tensor):
            assert value.is_cpu, "a device tensor was pickled, so every receiver would open the sender's GPU"


def install():
    """Adds the backend to this process. A gloo group refuses the device's tensors by itself."""
    dist.Backend.register_backend(BACKEND, DeviceGroup, devices=[NAME])
    distributed_c10d._pickler = HostOnlyPickler
