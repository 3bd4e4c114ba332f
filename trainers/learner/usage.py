"""How much memory a rank has used."""

import resource

import torch

GB = 2**30


def peak_memory_gb() -> float:
    """On a GPU, the most that tensors took since the last call. On a CPU, the most that this process ever held."""
    if not torch.cuda.is_initialized():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / GB
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak / GB
