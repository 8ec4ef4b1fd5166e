import multiprocessing
import os

import torch.distributed as dist
from torch.multiprocessing import start_processes


def run_ranks(run_rank, count, *arguments):
    """They are forked from one fresh process, so that torch is imported once for all."""
    multiprocessing.set_forkserver_preload(["masking_fast.sharded", "torch._dynamo", "pytest"])
    start_processes(run_rank, arguments, count, start_method="forkserver")


def end_rank():
    """A mesh or a DDP module keeps Gloo's threads alive, and they abort a Python that is shutting down."""
    dist.barrier()
    os._exit(0)
