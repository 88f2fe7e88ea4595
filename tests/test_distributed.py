"""A patched model on torch.distributed, in two gloo processes, against one unpatched process."""

import multiprocessing
import os

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fastlm
from tests.patched_models import tiny
from tests.support import watch_kernels


def data_parallel(model, mesh):
    return torch.nn.parallel.DistributedDataParallel(model)


def fully_sharded(model, mesh):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def tensor_parallel(model, mesh):
    plan = {f"*.{name}_proj": ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
    plan |= {f"*.{name}_proj": RowwiseParallel() for name in ("o", "down")}
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)
    return model


def trained(model, ids):
    """The parameters after two steps, so that the second sees what the first changed."""
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    for _ in range(2):
        optimiser.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimiser.step()
    return [value.full_tensor() if isinstance(value, DTensor) else value for value in model.parameters()]


def rank_main(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    ids = torch.randint(96, (4, 10), generator=torch.Generator().manual_seed(0))
    expected = trained(tiny("mistral"), ids)
    for spread in (data_parallel, fully_sharded, tensor_parallel):
        model = tiny("mistral")
        fastlm.patch(model)
        model = spread(model, mesh)
        own = ids if spread is tensor_parallel else ids.chunk(2)[rank]
        with watch_kernels(force=True) as kernels:
            torch.testing.assert_close(trained(model, own), expected, atol=1e-5, rtol=1e-4)
        assert {"attention_backward", "norm_backward", "cross_entropy_backward"} <= kernels, spread
        fastlm.unpatch(model)
        with watch_kernels(force=True) as kernels:
            trained(model, own)
        assert not kernels, spread
    distributed.destroy_process_group()


def test_data_parallel_fully_sharded_and_tensor_parallel(tmp_path):
    # One server imports the libraries for both ranks.
    multiprocessing.set_forkserver_preload([__name__, "transformers.models.mistral.modeling_mistral"])
    torch.multiprocessing.start_processes(rank_main, (tmp_path / "store",), 2, start_method="forkserver")
