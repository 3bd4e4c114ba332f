"""Chooses the distribution of a `random` input from its name and description, by the rules of SOL-ExecBench's harness.

`harness.py` has the distributions themselves, which need torch.
"""

import re

from kernelgym.tasks.problems.records import Definition

_WIDE_FLOATS = ("float64", "float32", "float16", "bfloat16")
_MASKS = ("x_mask", "text_mask", "aspect_ratio_mask", "drop_mask", "attention_mask")
_BINARY = re.compile(r"binary|\{0, 1\}|0 or 1|1\.0 for valid|0\.0 for masked")
_DECAYS = {"A": "decay", "A_log": "log_decay", "A_cumsum": "summed_decay", "g": "log_gate"}


def distribution(definition: Definition, name: str, plain: bool) -> str:
    """Name an input's distribution. With `plain`, as in FlashInfer's harness, only probabilities are special."""
    tensor = definition.inputs[name]
    shape, about = tensor.shape or [], (tensor.description or "").lower()
    if definition.op_type == "sampling" and name == "probs":
        return "softmax"
    if plain or tensor.shape is None or tensor.dtype not in _WIDE_FLOATS:
        return "random"
    causal = name in ("attention_mask", "causal_mask") or ("attention mask" in about and "causal" in about)
    binary = name in _MASKS or (name.endswith("_mask") and _BINARY.search(about))
    mask = "binary" if binary else "random"
    is_softmax = re.fullmatch("(attn|attention|routing)_weights", name) or ("softmax" in about and "output" in about)
    rules = (
        (re.search(r"norm\d*_weight$", name), "ones"),
        (re.search(r"norm\d*_bias$", name), "zeros"),
        (causal and len(shape) > 1, f"causal_or_{mask}"),  # whether it is square depends on the workload
        (binary, "binary"),
        (re.fullmatch("cos|cos_cached|rope_cos", name), "cos"),
        (re.fullmatch("sin|sin_cached|rope_sin", name), "sin"),
        (re.search(r"(^|_)(r?std|var)\d*$|^variance\d*$|_variance$", name), "positive"),
        (name in _DECAYS, _DECAYS.get(name, "")),
        (is_softmax, "softmax"),
        (len(shape) > 1 and re.search(r"(^weight|_weights?|_projs?|_weight_matrix)\d*$", name), "weight"),
    )
    return next((drawn for applies, drawn in rules if applies), "random")
