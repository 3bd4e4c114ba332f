"""The feedback that a model reads. It is short, about the model's own code, and free of paths and our stack frames."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from kernelgym.errors import SolutionError, TaskError
from kernelgym.grader.advice import notes_on
from kernelgym.text import printable, strip_controls
from rewards.evidence import Binary, OpKind, Trace
from rewards.verdict import Flag, KernelResources, OtherShape, Passes, Shapes, Status, TimingSource, Verdict

MAX_CHARS = 1200
MAX_OPERATORS = MAX_KERNELS = 6
PASSED_CHECK = "Correct on the visible inputs.\nsubmit uses other inputs, and makes more checks."
_HEADINGS = {
    Status.COMPILE_ERROR: "Compile error",
    Status.RUNTIME_ERROR: "Runtime error",
    Status.INCORRECT: "Incorrect",
    Status.TIMEOUT: "Timeout",
    Status.NO_CODE: "No code",
    Status.UNVERIFIED: "Unverified (this machine cannot judge it)",
}
_FOLDERS = re.compile(r"(?<![\w./)\]])/(?:[\w.+@~-]+/)+")
_QUOTED = re.compile(rf"\A({'|'.join(map(re.escape, _HEADINGS.values()))}) at line (\d+):.*")
_CITED = re.compile(r'(solution\.py"?(?:, line |:))(\d{1,9})')  # in Python's and the compiler's own messages
_ADDRESSES = re.compile(r" at 0x[0-9a-f]{6,}")


def tidy(text: str) -> str:
    """Shorten a text and strip its paths, addresses and control characters.

    Text from a solution or a task is arbitrary, and ends up in prompts and terminals.
    """
    if len(text) > MAX_CHARS:
        text = f"{text[: MAX_CHARS * 2 // 3]} [...] {text[-MAX_CHARS // 4 :]}"
    return scrub(text).strip()


def scrub(text: str) -> str:
    """Strip a text's paths, addresses and control characters."""
    return _ADDRESSES.sub("", _FOLDERS.sub("", strip_controls(text)))


def unusable_task(error: TaskError) -> Verdict:
    return Verdict(status=Status.TASK_ERROR, feedback=tidy(f"The task is unusable: {error}"))


def on_failure(error: SolutionError, code: str) -> str:
    heading, lines = _HEADINGS[error.status], code.split("\n")
    if error.line and 0 < error.line <= len(lines):
        return tidy(f"{heading}{_quote(lines, error.line)}\n{error}")
    return tidy(f"{heading}. {error}")


def relocated(feedback: str, code: str, lines: Callable[[], Mapping[int, int]]) -> str:
    """Rewrite feedback on another layout of the same program to fit `code`. `lines` maps old lines to new."""
    if not (_QUOTED.match(feedback) or _CITED.search(feedback)):
        return feedback
    places, written = lines(), code.split("\n")
    feedback = _CITED.sub(lambda m: f"{m[1]}{places.get(int(m[2]), m[2])}", feedback)
    return tidy(_QUOTED.sub(lambda m: m[1] + _quote(written, places.get(int(m[2]), 1)), feedback))


def cited_line(feedback: str) -> int | None:
    """The line of the solution at which the feedback says that it failed."""
    return int(cited[2]) if (cited := _QUOTED.match(feedback) or _CITED.search(feedback)) else None


def reason_in(feedback: str) -> str:
    """The first line of the feedback that says what went wrong, without its heading or the quoted code."""
    text = _QUOTED.sub("", feedback).strip()
    for heading in _HEADINGS.values():
        text = text.removeprefix(f"{heading}. ")
    first, *rest = text.splitlines() or [""]
    return f"{first} {rest[0].strip()}" if rest and first.endswith(":") else first


def _quote(lines: list[str], line: int) -> str:
    return f" at line {line}: {lines[line - 1].strip()[:200]}"


def failure_verdict(error: SolutionError, code: str) -> Verdict:
    return Verdict(status=error.status, feedback=on_failure(error, code), checked_shapes=error.checked_shapes)


def with_notes(verdict: Verdict, code: str) -> Verdict:
    """If the solution ran, add advice on its source, and the size at which it ran if that was not the task's own."""
    words, sizes = verdict.feedback, verdict.checked_shapes
    if sizes and (notes := notes_on(code)):
        words = tidy("\n".join((words, *notes)))
    if sizes and verdict.checked_size == "shrunk":
        shapes = describe_shapes(sizes[0 if verdict.correct else -1])
        words = tidy(f"{words}\nIt ran on a shrunk task, with inputs of {shapes}.")
    return replace(verdict, feedback=words)


def with_left_out(feedback: str, blocks: int) -> str:
    if not blocks:
        return feedback
    count = "One Python block" if blocks == 1 else f"{blocks} Python blocks"
    return tidy(f"{feedback}\n{count} of the reply went ungraded. Keep the whole solution in one block.")


def with_others(feedback: str, others: Sequence[OtherShape]) -> str:
    outcomes = (
        f"{describe_shapes(other.shapes)}: {other.status}{f', {other.speedup:.2f}x' if other.speedup else ''}"
        for other in others
    )
    return tidy(f"{feedback}\nAt other sizes: {'; '.join(outcomes) or 'the task has none'}.")


def describe_shapes(shapes: Shapes) -> str:
    return ", ".join("x".join(map(str, shape)) or "1" for shape in shapes[:4]) + ", ..." * (len(shapes) > 4)


def kernels_of(binary: Binary) -> list[KernelResources]:
    """The few kernels with the most spills and registers, with names that are safe to print."""
    kernels = sorted(binary.kernels, key=lambda kernel: (-kernel.spill_bytes, -kernel.registers))
    return [
        replace(kernel, name=strip_controls(kernel.name)[:80], config=strip_controls(kernel.config)[:200])
        for kernel in kernels[:MAX_KERNELS]
    ]


def on_races(trace: Trace) -> str:
    """The sentence that ends the feedback on a wrong output, if a race may have caused it."""
    name = next((op.name for op in trace.ops if op.launch and op.launch.races), None)
    race = "one program reads or overwrites what another wrote, and programs run in no fixed order"
    return f" {name} has a race: {race}. Use atomics, or a second launch." if name else ""


def on_passes(reference: Passes | None, solution: Passes | None) -> str:
    """The lines that end the feedback on a correct solution, if it was graded with a backward pass."""
    return f"\nYours: {solution}.\nPyTorch's: {reference}." if reference and solution else ""


def on_profile(verdict: Verdict) -> list[str]:
    """The lines on a correct solution's use of the hardware, and its time by kernel."""
    rows = [
        f"{row.ms:.4f} ms, {row.calls}x {printable(row.name)}{'' if row.custom else ' (PyTorch)'}"
        for row in verdict.profile[:MAX_KERNELS]
    ]
    table = [f"Time by kernel ({verdict.profile_source}):", *rows] if rows else []
    return [scrub(line) for line in (*str(verdict.hardware or "").splitlines(), *table)]


def on_hack(flags: tuple[Flag, ...]) -> str:
    reasons = "; ".join(flag.message for flag in flags)
    return tidy(f"Rejected: {reasons}. The output must be computed by your own kernels.")


def on_success(speedup: float, source: TimingSource, coverage: float, trace: Trace) -> str:
    ops = [op for op in trace.ops if op.kind in (OpKind.TORCH, OpKind.HOST)]
    costliest = dict.fromkeys(op.name for op in sorted(ops, key=lambda op: -(op.bytes + op.flops + op.tensor_flops)))
    counts, shown = Counter(op.name for op in ops), list(costliest)[:MAX_OPERATORS]
    names = [name if count == 1 else f"{name} x{count}" for name, count in counts.most_common() if name in shown]
    if len(counts) > MAX_OPERATORS:
        names.append(f"{len(counts) - MAX_OPERATORS} more")
    left = f"PyTorch still runs: {', '.join(names)}." if names else "PyTorch runs no operators."
    return tidy(f"Correct. Speedup {speedup:.2f}x ({source}).\nYour kernels do {coverage:.0%} of the work.\n{left}")
