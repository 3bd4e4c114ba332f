"""The stages of `kernelgym capture`: record the model, choose its parts, write each as a task, and compare."""

import logging
from collections import Counter
from contextlib import nullcontext, suppress
from dataclasses import asdict
from itertools import chain, count
from pathlib import Path
from types import CodeType

import torch

from kernelgym.capture.arguments import forwarding
from kernelgym.capture.classes import fingerprint, is_pytorchs
from kernelgym.capture.clocks import EstimatingClock, MeasuringClock
from kernelgym.capture.comparing import compare, runs_between
from kernelgym.capture.copying import CannotStandAlone, source_of
from kernelgym.capture.folder import Capture, Definition, Part, as_json, digest_of
from kernelgym.capture.meta import without_values
from kernelgym.capture.models import Example, ModelSource, Sizes
from kernelgym.capture.recording import Call, Recorder
from kernelgym.capture.selection import Group, Run, Selector
from kernelgym.capture.task_source import Draft, write_task
from kernelgym.capture.tensors import Seen
from kernelgym.config import GradingConfig
from kernelgym.devices.base import precision
from kernelgym.devices.gpus import gpu_spec
from kernelgym.devices.meta import META
from kernelgym.devices.select import local_gpus, resolve_device
from kernelgym.errors import UserError
from kernelgym.tasks.paths import MANIFEST
from kernelgym.tasks.task import Task
from kernelgym.tasks.workloads import describe_axes

log = logging.getLogger(__name__)
SETTINGS = {"backend", "gpu", "tf32", "dtype", "backward", "training_mode", "shapes"}


class Capturer:
    """Captures one model under one config."""

    def __init__(self, name: str, config: GradingConfig, meta: bool) -> None:
        self._config = grader = resolve_device(config.grader, local_gpus())
        place = torch.device("cuda" if grader.device == "cuda" else "cpu")
        self._source = ModelSource(name, grader, place, config.seed, meta)
        self._measures = grader.device != "sim" and self._source.place != META
        self._gpu, self._ran = gpu_spec(grader.gpu), set[CodeType]()
        if self._source.place == META:
            log.warning("The model runs on meta tensors: times are estimates, and the ranges of values are assumed.")

    def capture(self, min_share: float) -> tuple[Capture, list[Task]]:
        with precision(self._config.tf32):
            runs = self._record_all()
            selector = Selector(runs, self._ran)
            chosen = self._drafts(selector, min_share * len(runs))
        skipped = {name: reason for name, (reason, share) in selector.skipped.items() if share >= min_share}
        if not chosen:
            reasons = "".join(f" {name}: {reason}." for name, reason in skipped.items())
            raise UserError(f"No part of {self._source.name} can be a task.{reasons}")
        tasks = [
            Task(name, draft.source) for name, (_, draft) in zip(_names([g for g, _ in chosen]), chosen, strict=True)
        ]
        modules = Counter(map(fingerprint, runs[0].root.module.modules()))
        capture = Capture(
            model=self._source.name,
            grader=self._config.model_dump(mode="json", include=SETTINGS),
            sizes=self._source.sizes,
            timing_source="measured" if self._measures else "estimated",
            device=self._device_name(),
            parts=[_part(task, *pair, modules, len(runs)) for task, pair in zip(tasks, chosen, strict=True)],
            skipped=skipped,
        )
        return capture, tasks

    def _record_all(self) -> list[Run]:
        """An estimate needs values only at the smallest size, if meta tensors take the same course there."""
        smallest, *others = self._source.sizes
        first = self._record(smallest)
        if others and not (self._measures or first.on_meta):
            with suppress(Exception):  # the runs with values then show any real error
                runs = [self._run(self._source.example(sizes).on_meta(), sizes, True) for sizes in self._source.sizes]
                if _layouts(runs[0]) == _layouts(first):
                    return [first, *runs[1:]]
            log.warning("Meta tensors cannot stand in for this model's, so every size runs on the CPU.")
        return [first, *map(self._record, others)]

    def _record(self, sizes: Sizes) -> Run:
        example = self._source.example(sizes)
        try:
            if self._measures:  # the first run holds one-off work
                self._run(example, sizes, meta=False)
            return self._run(example, sizes, meta=self._source.place == META)
        except Exception as error:  # noqa: BLE001 - the model's code
            hint = " --meta needs no memory." if isinstance(error, torch.OutOfMemoryError) else ""
            at = f" at {describe_axes(sizes)}" if sizes else ""
            raise UserError(f"{self._source.name} fails{at}: {type(error).__name__}: {error}{hint}") from None

    def _run(self, example: Example, sizes: Sizes, meta: bool) -> Run:
        on_gpu = self._source.place.type == "cuda"
        recorder = Recorder(MeasuringClock(on_gpu) if self._measures else EstimatingClock(self._gpu, self._config.tf32))
        with without_values() if meta else nullcontext():
            root = recorder.record(example, self._config.backward)
        self._ran |= recorder.ran
        return Run(sizes, root, root.ms, meta)

    def _drafts(self, selector: Selector, least: float) -> list[tuple[Group, Draft]]:
        """Write each chosen group's task. Where one turns out not to stand alone, choose again inside it."""
        drafts: dict[tuple[Call, ...], Draft] = {}  # by a group's calls, since it may gain some when another is refused
        while True:
            groups = {tuple(use.call for use in g.uses): g for g in selector.select() if g.share(1) >= least}
            for calls in (calls for calls in groups if calls not in drafts):
                try:
                    drafts[calls] = self._draft(groups[calls])
                except CannotStandAlone as error:
                    selector.refuse(groups[calls], str(error))
            if groups.keys() <= drafts.keys():
                return [(group, drafts[calls]) for calls, group in groups.items()]

    def _draft(self, group: Group) -> Draft:
        draft = write_task(group, self._ran, self._config, between=True)
        compare(draft, group, META if group.first.run.on_meta else self._source.place)
        return draft if runs_between(draft) else write_task(group, self._ran, self._config, between=False)

    def _device_name(self) -> str:
        if not self._measures:
            return self._gpu.name
        return torch.cuda.get_device_name() if self._source.place.type == "cuda" else "cpu"


def write_folder(capture: Capture, tasks: list[Task], out: Path) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
        for task in tasks:
            (out / f"{task.name}.py").write_text(task.source, encoding="utf-8")
        (out / MANIFEST).write_text(as_json(capture), encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot write {error.filename}: {error.strerror}.") from None


def _layouts(run: Run) -> list[object]:
    """The shapes and strides of the tensors that each module was given."""
    calls = (call for call in run.root.walk() if not call.code)
    tensors = (seen for call in calls for seen in call.arguments.values() if isinstance(seen, Seen))
    return [[pair for pair in zip(seen.shape, seen.strides or (), strict=False) if pair[0] > 1] for seen in tensors]


def _part(task: Task, group: Group, draft: Draft, modules: Counter[str], runs: int) -> Part:
    call, function = group.first.call, None
    uses = [Definition(module=at, name=name, digest=digest_of(text)) for (at, name), text in draft.origins.items()]
    if call.code:
        digest = digest_of(source_of(group.function))
        uses.append(function := Definition(module=group.function.__module__, name=call.name, digest=digest))
    definition, forwarded = forwarding(group.function, is_method=not call.code)
    owners = {fingerprint(module) for module in {use.call.module for use in group.uses}}
    return Part(
        name=task.name,
        task_hash=task.hash,
        share=round(group.share(runs), 4),
        calls=sum(use.run is group.first.run for use in group.uses),
        owners={owner: modules[owner] for owner in sorted(owners) if modules[owner]},
        function=function,
        uses=uses,
        definition=definition,
        call=forwarded,
        signature=asdict(draft.signature),
    )


def _names(groups: list[Group]) -> list[str]:
    """Name each task after its class or function, and after its place in the model too if that says too little."""
    calls, names = [group.first.call for group in groups], dict[str, str]()
    for call in calls:
        place = next((part for part in reversed(call.path.split(".")) if part.isidentifier()), "")
        vague = sum(other.name == call.name for other in calls) > 1 or (
            not call.code and is_pytorchs(type(call.module))
        )
        name = (f"{call.name}_{place}" if place and vague else call.name).lstrip("_") or "task"
        name = next(one for one in chain([name], (f"{name}_{n}" for n in count(2))) if one.lower() not in names)
        names[name.lower()] = name
    return list(names.values())
