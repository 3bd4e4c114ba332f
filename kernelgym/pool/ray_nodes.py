"""What a Ray cluster's nodes have: their versions and GPUs, and the resources that no placement group has reserved."""

import hashlib
import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import psutil
import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kernelgym.imports import ROOT

log = logging.getLogger(__name__)
SURVEY_SECONDS = 120
_PACKAGES = ("torch", "triton", "transformers", "trl", "accelerate", "peft", "deepspeed", "vllm")
_surveys: dict[str, Any] = {}  # Ray's reference to each node's answer, by the node's id


@dataclass(frozen=True)
class Card:
    """One physical GPU."""

    uuid: str
    name: str
    memory_gb: float


@dataclass(frozen=True)
class Node:
    """What a node said of itself, or its `failure` to run KernelGym."""

    address: str
    versions: dict[str, str] = field(default_factory=dict)
    cards: tuple[Card, ...] = ()  # those that it offers to Ray
    failure: str = ""


def alive_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def survey(seconds: float = SURVEY_SECONDS) -> list[Node]:
    """Describe the living nodes that answer within `seconds`. Each is asked only once."""
    nodes, found = alive_nodes(), []
    for node in nodes:
        if node["NodeID"] not in _surveys:
            there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            task = ray.remote(num_cpus=0, max_calls=1)(_describe).options(scheduling_strategy=there)
            _surveys[node["NodeID"]] = task.remote(node["NodeManagerAddress"], int(node["Resources"].get("GPU", 0)))
    answers = [_surveys[node["NodeID"]] for node in nodes]
    ready, _ = ray.wait(answers, num_returns=len(answers), timeout=seconds)
    for node, answer in zip(nodes, answers, strict=True):
        with suppress(RayError):  # the node has just left
            try:
                found += [ray.get(answer)] if answer in ready else []
            except RayTaskError as error:
                found.append(Node(node["NodeManagerAddress"], failure=str(error).strip().splitlines()[-1]))
    return found


def _describe(address: str, gpus: int) -> Node:
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # Ray may hide the GPUs from a task that asked for none
    if visible := psutil.Process(os.getppid()).environ().get("CUDA_VISIBLE_DEVICES"):
        os.environ["CUDA_VISIBLE_DEVICES"] = visible
    return Node(address, versions(), visible_cards()[:gpus] if gpus else ())


def visible_cards() -> tuple[Card, ...]:
    import torch

    described = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return tuple(Card(str(one.uuid), one.name, one.total_memory / 2**30) for one in described)


@cache
def versions() -> dict[str, str]:
    """Return a hash of KernelGym's source, and each installed library's version without its build, such as `+cpu`."""
    files = sorted(file for name in ("kernelgym", "rewards", "trainers") for file in (ROOT / name).rglob("*.py"))
    source = b"".join(file.read_bytes() for file in files if "_bundled" not in file.parts)
    found = {"KernelGym's source": hashlib.sha256(source).hexdigest()[:8]}
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            found[name] = version(name).partition("+")[0]
    return found


def faults_of(nodes: list[Node]) -> Iterator[str]:
    """Name each node whose versions differ from this process's, and each GPU that two nodes offer.

    A library that is missing on one side is not compared, since a node that only grades needs no vLLM.
    """
    ours, owners = versions(), dict[str, Node]()
    for node in nodes:
        if node.failure:
            yield f"The node {node.address} cannot run this KernelGym: {node.failure}"
        if names := [name for name, theirs in node.versions.items() if ours.get(name, theirs) != theirs]:
            listed = "; ".join(f"{name} is {node.versions[name]} there and {ours[name]} here" for name in names)
            yield f"The node {node.address} has other versions: {listed}."
        for card in node.cards:
            if (owner := owners.setdefault(card.uuid, node)) is not node:
                yield f"Nodes {owner.address} and {node.address} both offer GPU {card.uuid}, which spoils timings."


@dataclass(frozen=True)
class Unreserved:
    """What is left for grading, once placement groups have theirs."""

    gpus: int
    cores: int
    full_nodes: tuple[str, ...]  # the ids of those whose GPUs are all reserved. Their cores are not counted


def unreserved() -> Unreserved:
    """Count the resources outside placement groups. A group that still waits for a node has its share too."""
    reserved: dict[str, Counter[str]] = {}
    for group in ray.util.placement_group_table().values():
        for index, bundle in group["bundles"].items() if group["state"] != "REMOVED" else ():
            reserved.setdefault(group["bundles_to_node_id"].get(index, ""), Counter()).update(bundle)
    gpus, cores, full = -reserved.get("", Counter())["GPU"], -reserved.get("", Counter())["CPU"], []
    for node in alive_nodes():
        has, taken = Counter(node["Resources"]), reserved.get(node["NodeID"], Counter())
        if has["GPU"] and taken["GPU"] >= has["GPU"]:
            full.append(node["NodeID"])
        else:
            gpus, cores = gpus + has["GPU"] - taken["GPU"], cores + has["CPU"] - taken["CPU"]
    return Unreserved(max(int(gpus), 0), max(int(cores), 0), tuple(full))


def wait_for_nodes(is_enough: Callable[[], bool], wanted: str, seconds: float) -> bool:
    """Wait until the cluster has what is `wanted`. Returns False if it still lacks that after `seconds`."""
    deadline = time.monotonic() + seconds
    if seconds and not is_enough():
        log.warning("Waiting up to %g seconds for the Ray cluster to have %s.", seconds, wanted)
    while not is_enough():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.5)
    return True
