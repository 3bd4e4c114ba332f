"""Connecting to the Ray that ranks and vLLM servers run on, and checking its nodes before work begins."""

from collections.abc import Sequence

import ray

from kernelgym.errors import UserError
from kernelgym.pool.ray_nodes import Card, Node, alive_nodes, faults_of, survey, wait_for_nodes
from kernelgym.pool.ray_start import join_ray
from kernelgym.pool.start import check_address
from trainers.config import Config, changed
from trainers.run.signals import exit_on_sigterm


def join(config: Config) -> None:
    """Connect to the config's cluster, unless this process has a Ray already."""
    if not ray.is_initialized():
        pool = changed(config, "pool", address=config.cluster or config.pool.address).pool
        check_address(pool, pool.join_seconds if config.cluster else 0)
        join_ray(pool.address or "auto")
        exit_on_sigterm()  # in place of Ray's handler


def join_cluster(config: Config) -> tuple[bool, Card | None]:
    """Wait for enough nodes to plan by. Returns whether the run is on GPUs, and the smallest card if one is known."""
    join(config)
    count, for_gpus = config.train.nodes or 1, config.grader.device == "cuda" and not config.pool.url
    kinds = {"GPU"} if for_gpus else {"GPU", "CPU"}

    def joined() -> int:
        return sum(not kinds.isdisjoint(node["Resources"]) for node in alive_nodes())

    wanted = f"{count} node{'s' * (count > 1)}{' with GPUs' * for_gpus} (train.nodes)"
    if not wait_for_nodes(lambda: joined() >= count, wanted, config.pool.join_seconds):
        seen = ", ".join(node["NodeManagerAddress"] for node in alive_nodes())
        raise UserError(
            f"The Ray cluster needs {wanted}, and has {joined()} after pool.join_seconds. Its nodes are {seen}. Add "
            f"one with: kernelgym node --address {ray.get_runtime_context().gcs_address}"
        )
    refuse_faults(nodes := survey())
    cards = (card for node in nodes for card in node.cards)
    return "GPU" in ray.cluster_resources(), min(cards, key=lambda card: card.memory_gb, default=None)


def refuse_faults(nodes: list[Node]) -> None:
    if faults := list(faults_of(nodes)):
        raise UserError("\n".join(["Mend these nodes, or stop them:", *faults]))


def refuse_offered(ours: Sequence[Card], nodes: list[Node]) -> None:
    """Raise if a GPU that the config's lists give to the trainer or the sampler could also be given to a grader."""
    for node in nodes:
        if shared := {card.uuid for card in ours} & {card.uuid for card in node.cards}:
            raise UserError(
                f"GPU {min(shared)} trains or serves, and the node {node.address} also offers it to the graders, whose "
                "timings would not hold. Start that node with --num-gpus=0, or set train.nodes to let Ray choose."
            )
