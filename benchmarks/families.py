"""How much of five model families' time `kernelgym capture` covers with tasks that pass the audit.

Run: python -m benchmarks.families [FAMILY]... [KEY=VALUE]...
"""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers

from kernelgym.capture.pipeline import Capturer
from kernelgym.config import GradingConfig, PoolConfig, load_config
from kernelgym.pool.start import open_pool
from rewards.verdict import Status

WANTED = 0.8
# Published models' widths, with fewer layers. The weights are random.
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": (
        "LlamaConfig",
        {
            "hidden_size": 2048,
            "intermediate_size": 8192,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "num_hidden_layers": 4,
        },
    ),
    "qwen-moe": (
        "Qwen3MoeConfig",
        {
            "hidden_size": 1024,
            "moe_intermediate_size": 384,
            "num_attention_heads": 16,
            "num_experts": 16,
            "num_experts_per_tok": 4,
            "num_hidden_layers": 4,
            "vocab_size": 32000,
        },
    ),
    "bert": ("BertConfig", {}),
    "vit": ("ViTConfig", {}),
    "resnet": ("ResNetConfig", {}),
}


def coverage(config: Any, overrides: Sequence[str]) -> tuple[float, int, dict[str, str]]:
    """Return the share of a model's time that its usable tasks have, their number, and why the others are unusable."""
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(Path(folder))
        settings = load_config(GradingConfig, overrides=overrides)
        capture, tasks = Capturer(folder, settings, meta=False).capture(min_share=0.005)
    grader = settings.grader.model_copy(update={"dtype": None, "shapes": {}, "same_weights": True})
    with open_pool(PoolConfig(kind="local"), grader, 0) as pool:
        verdicts = [future.result() for future in [pool.submit(task, "", screen=True) for task in tasks]]
    pairs = list(zip(capture.parts, verdicts, strict=True))
    usable = [part for part, verdict in pairs if verdict.status is Status.NO_CODE]
    others = {f"{part.name} ({part.share:.1%})": verdict.feedback for part, verdict in pairs if part not in usable}
    return sum(part.share for part in usable), len(usable), others


def main(arguments: Sequence[str]) -> bool:
    overrides, shares = [item for item in arguments if "=" in item], []
    for family in [item for item in arguments if item not in overrides] or FAMILIES:
        kind, fields = FAMILIES[family]
        share, count, others = coverage(getattr(transformers, kind)(**fields), overrides)
        print(
            f"{family}: {count} usable tasks cover {share:.1%}",
            *(f"  {k}: {v}" for k, v in others.items()),
            sep="\n",
            flush=True,
        )
        shares.append(share)
    return min(shares) >= WANTED


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
