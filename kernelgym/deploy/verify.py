"""`kernelgym verify`: checks a whole model with its kernels against the original, times both, and drops kernels."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch

from kernelgym.backends.registry import BACKENDS
from kernelgym.capture.folder import Capture, as_json, read_capture
from kernelgym.capture.models import ModelSource, Sizes
from kernelgym.config import GradingConfig
from kernelgym.deploy.loading import Proved, proved_kernels
from kernelgym.deploy.passes import Results, Step, Tolerance
from kernelgym.deploy.swapping import Applied
from kernelgym.deploy.timing import Speedup, measure
from kernelgym.devices.base import precision
from kernelgym.devices.meta import META
from kernelgym.devices.select import local_gpus, resolve_device
from kernelgym.errors import UserError
from kernelgym.tasks.workloads import describe_axes
from kernelgym.text import printable


class Verifier:
    """Decides which of a folder's kernels stay. `dropped` has the reason for each of the others."""

    def __init__(self, name: str, folder: Path, config: GradingConfig, compiled: bool) -> None:
        self._capture: Capture = read_capture(folder)
        self.kernels: list[Proved] = proved_kernels(folder, self._capture, with_dropped=True)
        self._config = grader = resolve_device(config.grader, local_gpus())
        self.interprets, self._compiled = grader.device == "sim", compiled
        if self.interprets and not all(BACKENDS[one.proof.backend].interpretable for one in self.kernels):
            raise UserError("These kernels need a GPU. Only Triton's can be interpreted.")
        self._source = ModelSource(
            name, grader, torch.device("cuda" if grader.device == "cuda" else "cpu"), config.seed
        )
        if self._source.place == META:
            raise UserError(f"{name} does not fit in memory here, so it cannot be verified.")
        # The interpreter is too slow for any size but the smallest.
        self.sizes = self._source.sizes[:1] if self.interprets else self._source.sizes
        self.dropped: dict[str, str] = {}
        self.ran: set[str] = set()

    @property
    def kept(self) -> list[str]:
        return [one.part.name for one in self.kernels if one.part.name in self.ran - self.dropped.keys()]

    def check(self, sizes: Sizes) -> str:
        """Drop kernels until the model's results are right at these sizes. Return a line that says so."""
        step = Step(self._source.example(sizes), self._config.backward)
        original = step.results()
        try:
            tolerance = Tolerance(original, step.precise_results())
        except (RuntimeError, TypeError) as error:  # an operator may lack the wider type
            tolerance = Tolerance.without_precise(original, printable(str(error)))
        with self._applied(step) as applied:
            results, names = original, [one.part.name for one in self.kernels if one.part.name not in self.dropped]

            def problem(chosen: Sequence[str]) -> str | None:
                nonlocal results
                applied.use_only(chosen)
                try:
                    found: Results = step.results()
                except Exception as error:  # noqa: BLE001 - a kernel's code
                    return printable(f"the model raises {type(error).__name__}: {error}")[:300]
                results = results if (mismatch := tolerance.mismatch(found)) else found
                return mismatch

            if problem(names):  # add one at a time, to find those at fault
                results, good = original, list[str]()
                for name in names:
                    if reason := problem([*good, name]):
                        self.dropped[name] = f"with it, {reason}"
                    else:
                        good.append(name)
            self.ran |= {name for name, calls in applied.calls.items() if calls}
            if self._compiled:
                step.forward = torch.compile(step.example.model)
                if reason := problem(self.kept):
                    raise UserError(f"Under torch.compile, {reason}.")
        if not any(applied.calls.values()):
            return "no kernel ran"
        gradients = sum(name.startswith("the gradient") and value is not None for name, value in original.items())
        return f"the outputs{f' and all {gradients} gradients' * bool(gradients)} match: {tolerance.describe(results)}"

    def speedup(
        self, before: Sequence[str], after: Sequence[str], each: Callable[[Sizes, Speedup], None] | None = None
    ) -> Speedup:
        """Measure the model with the kernels `after` against the model with those `before`, over all sizes."""
        measured = []
        for sizes in self.sizes:
            with self._applied(step := Step(self._source.example(sizes), self._config.backward)) as applied:
                if self._compiled:
                    torch.compiler.reset()
                    step.forward = torch.compile(step.example.model)
                measured.append(measure(step, partial(applied.use_only, before), partial(applied.use_only, after)))
            if each:
                each(sizes, measured[-1])
        return Speedup.mean(measured)

    def estimate(self, names: Sequence[str]) -> float:
        """Amdahl's law, on each task's share of the model's time and its kernel's speedup."""
        chosen = [one for one in self.kernels if one.part.name in names]
        return 1 / (1 - sum(one.part.share * (1 - 1 / one.proof.speedup) for one in chosen))

    def _applied(self, step: Step) -> Applied:
        return Applied(step.example.model, self._capture, self.kernels, self.interprets)


def verify_model(name: str, folder: Path, config: GradingConfig, compiled: bool) -> bool:
    """Verify, print the findings, and mark the dropped kernels in the folder. Returns whether any kernel is left."""
    verifier = Verifier(name, folder, config, compiled)
    with precision(config.grader.tf32):
        for sizes in verifier.sizes:
            how = ", through the interpreter" * verifier.interprets
            print(f"{_at(sizes)}{how}, {verifier.check(sizes)}.", flush=True)
        gains = _drop_unhelpful(verifier)
        for one in verifier.kernels:
            if reason := verifier.dropped.get(kernel := one.part.name):
                print(f"{kernel}: dropped, because {reason}.")
            else:
                print(
                    f"{kernel}: kept. {gains[kernel]}"
                    if kernel in gains
                    else f"{kernel}: never ran, so it is not checked."
                )
            if kernel in verifier.ran or reason:
                _mark(one, reason)
        if verifier.kept:
            print(_overall(verifier))
    return bool(verifier.kept)


def _drop_unhelpful(verifier: Verifier) -> dict[str, str]:
    """Drop each kernel without which the model is at least as fast. Return what each of the others gains."""
    gains = {}
    for name in reversed(verifier.kept):
        others = [other for other in verifier.kept if other != name]
        if verifier.interprets:
            estimate = verifier.estimate(verifier.kept) / verifier.estimate(others)
            gains[name] = f"It makes the model {estimate:.2f}x as fast (estimated)."
        elif (gain := verifier.speedup(others, verifier.kept)).ratio <= 1:
            verifier.dropped[name] = f"it does not help: with it the model runs at {gain}"
        else:
            gains[name] = f"It makes the model {gain} as fast{', which may be noise' * (gain.low <= 1)}."
    return gains


def _overall(verifier: Verifier) -> str:
    if verifier.interprets:
        estimate, gpu = verifier.estimate(verifier.kept), verifier.kernels[0].proof.gpu
        return f"The model is {estimate:.2f}x as fast, by an estimate for {gpu}. No kernel ran on a GPU."

    def show(sizes: Sizes, speedup: Speedup) -> None:
        print(f"{_at(sizes)}, {speedup.before_ms:.3f} ms became {speedup.after_ms:.3f} ms: {speedup}.", flush=True)

    speedup = verifier.speedup([], verifier.kept, show)
    return f"The model is {speedup} as fast, as measured{', which may be noise' * (speedup.low <= 1)}."


def _at(sizes: Sizes) -> str:
    return f"At {describe_axes(sizes)}" if sizes else "On the example"


def _mark(proved: Proved, reason: str | None) -> None:
    if proved.proof.dropped != reason:
        text = as_json(proved.proof.model_copy(update={"dropped": reason}))
        (partial_file := proved.file.with_name(f".{proved.part.name}.partial")).write_text(text, encoding="utf-8")
        partial_file.replace(proved.file.with_suffix(".json"))
