"""Starting torch.distributed among the ranks of any launcher, for the all-reduce of gradients."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed

from senet_gluon.backends.process_group import ProcessGroup
from senet_gluon.environment import get_distributed_info


@contextmanager
def join_torch_distributed(group: ProcessGroup, device: torch.device) -> Iterator[None]:
    """Under torchrun it is running already. Under MPI, rank 0 broadcasts the address of its store."""
    rank, size = group.shard.rank, group.shard.size
    if size == 1 or torch.distributed.is_initialized():
        yield
        return
    host = "127.0.0.1" if get_distributed_info().local_size == size else socket.gethostname()
    server = torch.distributed.TCPStore(host, 0, size, True, wait_for_workers=False) if rank == 0 else None
    host, port = group.run_and_broadcast(lambda: (host, server.port if server else 0))
    store = server or torch.distributed.TCPStore(host, port, size)
    torch.distributed.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", store=store, rank=rank, world_size=size
    )
    yield
    torch.distributed.destroy_process_group()
