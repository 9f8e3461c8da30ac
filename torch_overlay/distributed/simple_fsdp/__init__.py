"""Data parallelism whose collectives are ordinary operators, so that graphs can hold them."""

from torch.distributed.simple_fsdp._data_parallel import data_parallel
from torch.distributed.simple_fsdp._reshard import reshard_after_forward


__all__ = ["data_parallel", "reshard_after_forward"]

data_parallel.__module__ = __name__
reshard_after_forward.__module__ = __name__
