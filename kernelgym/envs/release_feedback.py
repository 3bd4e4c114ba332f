"""Feedback in the JSON format of Dr. Kernel's release, which a model learns from that release's cold-start data."""

import json
from dataclasses import asdict

from kernelgym.service.release_records import Result
from rewards.verdict import Verdict

SIGNIFICANT_DIGITS = 4


def verdict_json(verdict: Verdict) -> str:
    """Format a verdict as the release's server result plus the summary that the release's trainer adds.

    The job's id and the reward are left out.
    """
    if not verdict.status.scored:
        return json.dumps({"status": "failed", "error_message": verdict.feedback}, ensure_ascii=False, indent=2)
    result = Result.of("", verdict, over_compiled=False).model_dump(mode="json", exclude={"task_id"})
    metadata = result["metadata"]
    result |= {
        "success": verdict.correct,
        "num_custom_kernel": metadata.pop("num_custom_kernels"),
        "num_total_kernels": metadata.pop("num_total_kernels"),
        **{key: metadata.pop(key) for key in list(metadata) if key.endswith("_in_profiling_us")},
    }
    if verdict.correct:
        metadata |= {"summary": verdict.feedback, "profiling": list(map(asdict, verdict.profile))}
    if verdict.hardware:
        metadata["hardware"] = str(verdict.hardware)
    rounded = json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.{SIGNIFICANT_DIGITS}g}"))
    return json.dumps(rounded, ensure_ascii=False, indent=2)
