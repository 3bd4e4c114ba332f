"""The question that a node answers before it is given ranks or a server. It imports little, so as to be quick."""

import os
from pathlib import Path


def answer_probe(file: str) -> tuple[str, tuple[str, ...], bool]:
    """Return this node's address, this task's GPUs, and whether a file that the driver made can be written here."""
    import ray

    gpus = tuple(sorted(map(str, ray.get_gpu_ids())))
    return ray.util.get_node_ip_address(), gpus, Path(file).exists() and os.access(file, os.W_OK)
