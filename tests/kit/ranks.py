import os

import torch.distributed as dist


def end_rank():
    """A mesh or a DDP module keeps Gloo's threads alive, and they abort a Python that is shutting down."""
    dist.barrier()
    os._exit(0)
