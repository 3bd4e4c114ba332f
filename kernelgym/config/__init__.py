"""Typed settings for the grader and the pool, and the functions that load and validate a config."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, TypeVar, get_args

from pydantic import BaseModel, Field, ValidationError, field_validator, model_validator
from pydantic_core import ErrorDetails

from kernelgym.backends.registry import BACKENDS, BackendName, BackendSpec
from kernelgym.config.layers import merged_layers
from kernelgym.devices.gpus import gpu_spec
from kernelgym.errors import UserError, suggest
from kernelgym.tasks.workloads import MAX_WORKLOADS
from rewards.hacking import RULES
from rewards.section import Section

Schema = TypeVar("Schema", bound=BaseModel)
ToolName = Literal["write", "edit", "run", "check", "profile", "submit"]
CHECKS = (*RULES, "bounds")


class GraderConfig(Section):
    device: Literal["auto", "cuda", "sim", "cpu"] = "auto"
    """`auto` is `cpu` for the `cpp` backend, else `cuda` where there is a GPU, else `sim`."""
    gpu: str = "h100"
    """The [GPU](simulator.md#gpus) for `sim`: `h100`, `h200`, `b200`, `a100`, `l40s`, `rtx4090`, `mi300x`, `mi350x`."""
    backend: BackendName = "triton"
    """The [kernel language](grading.md#kernel-languages)."""
    protocol: Literal["strict", "kernelbench", "drkernel", "sol"] = "strict"
    """Which [inputs, tolerances and checks](grading.md#protocols) decide a verdict."""
    atol: float | None = Field(None, ge=0)
    """Replaces a fixed protocol's absolute tolerance. Under `strict` it can only widen it."""
    rtol: float | None = Field(None, ge=0)
    """The same for the relative tolerance."""
    skip_checks: tuple[str, ...] = ()
    """[Hacking checks](grading.md#hacking-checks) to switch off, or `[all]`."""
    rules: tuple[str, ...] = ()
    """[Hacking rules of your own](grading.md#rules-of-your-own), each as `module:function`."""
    library_kernels: bool = False
    """Count a Triton kernel [from an installed library](grading.md#coverage) as the solution's own."""
    baseline: Literal["eager", "compile", "both"] = "eager"
    """Speedups are over `eager` PyTorch, or over `compile` (`torch.compile`). `both` is `eager`, and adds
    `compiled_speedup` to the verdict."""
    tf32: bool = False
    """Let PyTorch's matrix products use TF32, in reference and solution alike."""
    dtype: Literal["fp16", "bf16"] | None = None
    """[Cast](grading.md#other-shapes-and-types) weights and floating-point inputs."""
    backward: bool = False
    """Grade the [backward pass](backward.md) too: the gradients of inputs and parameters."""
    training_mode: bool = False
    """Call models in [training mode](backward.md#training-mode), and compare their running statistics."""
    same_weights: bool = False
    """A solution must hold [the reference's weights](models.md#tasks), under their names, and no copy of them."""
    shapes: dict[str, tuple[int, ...]] = Field({})
    """Sizes for a task's constants, as in `grader.shapes.seq_len=[128,1000]`. Each is a [workload](workloads.md)."""
    hidden_workloads: int = Field(0, ge=0)
    """How many of a task's workloads are [left out of prompts and feedback](workloads.md#in-training)."""
    other_shapes: int = Field(0, ge=0, le=8)
    """Grade a correct solution at this many [other sizes](grading.md#other-shapes-and-types) too."""
    timed_calls: int = Field(20, ge=3)
    """The most timed calls, after three to warm up. [`cpu`](extensions.md#the-cpu-device) may add more."""
    timing_error: float = Field(0.005, ge=0, lt=1)
    """Timing stops, after at least 8 calls, when the median's relative standard error is below this."""
    reference_seconds: float = Field(600, ge=0)
    """How long a reference's time is [reused](pool.md#nothing-is-done-twice)."""
    reuse_gb: float = Field(2, ge=0)
    """Device memory for inputs and expected outputs that are kept between solutions."""
    timeout: float = Field(60, gt=0)
    """Seconds that a solution may run, over all its calls."""
    build_timeout: float = Field(600, gt=0)
    """Seconds that it may spend in the compiler."""
    memory_gb: float = Field(16, gt=0)
    """Host memory for a runner and all that it starts."""
    sandbox: bool = True
    """[Contain](threat-model.md#containment) solutions."""
    task_timeout: float | None = Field(None, gt=0)
    """Seconds for [one call of a task's own code](tasks.md#where-tasks-run). Null is `max(2 * timeout, 30)`."""
    task_memory_gb: float | None = Field(None, gt=0)
    """Host memory for the process that runs a task. Null is twice `memory_gb`."""
    sandbox_tasks: bool = False
    """Contain tasks as solutions are. They then cannot read your files or reach the network."""
    spare_runner: bool = True
    """Start the next runner while this one works."""
    transport: Literal["device", "host"] = "device"
    """On `cuda`, share tensors in GPU memory, or copy them through the `host`."""
    cache: bool = True
    """Grade the same program on the same task once, whatever its comments and layout."""

    @field_validator("gpu")
    @classmethod
    def _known_gpu(cls, name: str) -> str:
        return gpu_spec(name).name

    @field_validator("shapes", mode="before")
    @classmethod
    def _sizes_are_lists(cls, shapes: Any) -> Any:
        if not isinstance(shapes, Mapping):
            raise ValueError("expected sizes by name, as in grader.shapes.seq_len=[128,1000]")
        given = ((name, sizes) for name, sizes in shapes.items() if sizes is not None)
        lists = {name: sizes if isinstance(sizes, list | tuple) else [sizes] for name, sizes in given}
        for name, sizes in lists.items():
            if not sizes or not all(type(size) is int and size > 0 for size in sizes):
                raise ValueError(f"{name} must be a list of positive whole numbers, as in [128,1000], but is {sizes}")
        if (count := math.prod(map(len, lists.values()))) > MAX_WORKLOADS:
            raise ValueError(f"these sizes combine into {count} workloads, and the limit is {MAX_WORKLOADS}")
        return {name: tuple(dict.fromkeys(sizes)) for name, sizes in lists.items()}

    @field_validator("skip_checks")
    @classmethod
    def _known_checks(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            if name not in (*CHECKS, "all"):
                raise ValueError(f"there is no check '{name}'. {suggest(name, (*CHECKS, 'all'))}")
        return names

    @field_validator("rules")
    @classmethod
    def _rules_are_paths(cls, paths: tuple[str, ...]) -> tuple[str, ...]:
        """Nothing is imported here, since reading a stored config must not run anyone's code."""
        for path in paths:
            if not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", path):
                raise ValueError(f"expected module:function, as in my_rules:no_atomics, but got '{path}'")
        return tuple(dict.fromkeys(paths))

    @model_validator(mode="after")
    def _backend_fits(self) -> Self:
        if self.device != "auto" and self.device not in self.backend_spec.devices:
            remedy = "grader.device=cpu and grader.backend=cpp go together, and sim needs no GPU either"
            raise ValueError(f"the backend {self.backend} cannot run on the device {self.device}: {remedy}")
        return self

    @model_validator(mode="after")
    def _gpu_fits(self) -> Self:
        spec = self.backend_spec
        if gpu_spec(self.gpu).is_amd and "sim" in spec.devices and not spec.for_amd:
            remedy = f"for {spec.language}, name one of NVIDIA's in grader.gpu. Only Triton is graded for AMD's"
            raise ValueError(f"the backend {self.backend} does not work for {self.gpu}, an AMD GPU: {remedy}")
        return self

    @model_validator(mode="after")
    def _sandboxes_fit(self) -> Self:
        if self.sandbox_tasks and not self.sandbox:
            raise ValueError("grader.sandbox_tasks needs grader.sandbox=true")
        return self

    def __hash__(self) -> int:
        return hash(tuple(value for name, value in self if name != "shapes"))

    @property
    def task_seconds(self) -> float:
        return self.task_timeout or max(2 * self.timeout, 30)

    @property
    def task_gb(self) -> float:
        return self.task_memory_gb or 2 * self.memory_gb

    @property
    def backend_spec(self) -> BackendSpec:
        return BACKENDS[self.backend]

    @property
    def may_use_gpu(self) -> bool:
        return self.device != "sim" and "cuda" in self.backend_spec.devices


class PoolConfig(Section):
    kind: Literal["ray", "local"] = "ray"
    """Ray actors, or `local` threads in this process."""
    workers: int | None = Field(None, ge=1)
    """Null is one a GPU, or one a core up to 16."""
    gpus: tuple[int, ...] | None = None
    """Indices of the GPUs that grade. Null is [those left](gpus.md#the-gpu-plan)."""
    address: str | None = None
    """Join this Ray cluster (`HOST:PORT` or `auto`) and start none. If `train.nodes` is over 1, null is `auto`."""
    join_seconds: float = Field(900, ge=0)
    """How long to wait for that cluster's nodes, at the start and after one is lost."""
    url: str | None = None
    """Grade at this [service](service.md#as-a-pool), such as `http://HOST:10907`, and start no workers."""
    compilers: int | None = Field(None, ge=0)
    """CPU actors that compile. With 0, each worker compiles for itself. Null is [four a GPU](pool.md)."""
    gpu_model: str | None = None
    """A part of the name of the one model of GPU that may grade. Null is that of the first worker."""
    max_queue: int = Field(10_000, ge=1)
    """Outstanding submissions, of training and of evaluation each."""
    train_trials: int | None = Field(None, ge=2)  # the first call may hold one-off work, so it cannot be the only one
    """Check training's solutions on only [this many inputs](pool.md#fewer-trials-in-training)."""
    train_workloads: int | None = Field(None, ge=1)
    """Time training's solutions on only [this many workloads](workloads.md#in-training). All are still checked."""
    regrade_share: float = Field(0.05, ge=0, le=1)
    """The share of those passes that is graded again in full."""

    @field_validator("url")
    @classmethod
    def _holds_no_secret(cls, url: str | None) -> str | None:
        """The config is stored in the run folder, so this message does not quote it either."""
        if url and not re.fullmatch(r"https?://[^/@?#\s][^@?#\s]*", url):
            raise ValueError("expected http://HOST:PORT, with no password or query. A token goes in KERNELGYM_TOKEN")
        return url and url.rstrip("/")

    @model_validator(mode="after")
    def _address_fits(self) -> Self:
        local = ("address", "gpus", "train_trials", "train_workloads")
        if self.url and (key := next((key for key in local if getattr(self, key)), None)):
            raise ValueError(f"with pool.url the service has the workers, so set pool.{key} there, and to null here")
        if self.address and (self.kind == "local" or self.gpus):
            raise ValueError("pool.address joins a Ray cluster, so it cannot go with pool.kind=local or pool.gpus")
        return self


class EpisodeConfig(Section):
    max_turns: int = Field(3, ge=1)
    """Graded attempts in an episode."""
    prompt: str = "default"
    """`default`, `short`, `drkernel`, or a [folder of templates](environment.md#prompts)."""
    tools: tuple[ToolName, ...] = get_args(ToolName)
    """The [tools](agents.md#tools) that `KernelAgent-v0` offers."""
    max_calls: int = Field(30, ge=1)
    """Its [budget](agents.md#budgets) of tool calls in an episode, bad ones included."""
    max_tokens: int = Field(32768, ge=1)
    """Its budget of tokens that the policy writes."""
    max_device_seconds: float = Field(300, gt=0)
    """Its budget of seconds that `run`, `check` and `profile` hold a device."""

    @field_validator("tools")
    @classmethod
    def _can_give_a_solution(cls, names: tuple[ToolName, ...]) -> tuple[ToolName, ...]:
        if not {"write", "submit"} <= set(names):
            raise ValueError("write and submit must be among them. For no tools, use KernelGym-v0")
        return tuple(dict.fromkeys(names))


class EnvConfig(EpisodeConfig):
    id: str = "KernelGym-v0"
    """The environment: `KernelGym-v0`, [`KernelAgent-v0`](agents.md), or [your own](plugins.md#environments)."""
    wrappers: tuple[Any, ...] = ()
    """Gymnasium [wrappers](plugins.md#wrappers), the innermost first: `module:Class`, or that as `path` beside the
    wrapper's arguments."""

    @field_validator("wrappers")
    @classmethod
    def _each_has_a_path(cls, wrappers: tuple[Any, ...]) -> tuple[Any, ...]:
        for one in wrappers:
            if not (isinstance(path := one.get("path") if isinstance(one, dict) else one, str) and ":" in path):
                raise ValueError(f"expected module:Class, or {{path: module:Class, ARGUMENT: VALUE}}, but got {one!r}")
        return wrappers


class GradingConfig(Section):
    """What every command that grades accepts."""

    recipes: ClassVar[Path | None] = None  # the folder of layers that `recipe: NAME` chooses from
    seed: int = Field(0, ge=0)
    """All randomness derives from it, the grader's hidden inputs included."""
    grader: GraderConfig = GraderConfig()


class LocalPoolConfig(GradingConfig):
    """What grades through a pool that is local unless it is asked to be on Ray: a batch, an audit or an environment."""

    pool: PoolConfig = PoolConfig(kind="local")

    @field_validator("pool", mode="before")
    @classmethod
    def _local_unless_asked(cls, pool: Any) -> Any:
        pool = pool or {}
        return {"kind": "ray" if pool.get("address") else "local", **pool} if isinstance(pool, Mapping) else pool


class ServeConfig(GradingConfig):
    pool: PoolConfig = PoolConfig()

    @model_validator(mode="after")
    def _has_workers(self) -> Self:
        if self.pool.url:
            raise ValueError("pool.url is for a service's clients. --host and --port say where it listens")
        return self


def load_config(schema: type[Schema], source: str | Path | None = None, overrides: Sequence[str] = ()) -> Schema:
    """Layer a file (or a shipped config's name) over those that it `extends`, then apply `key=value` overrides."""
    return validate(schema, merged_layers(schema, source, overrides))


def validate(schema: type[Schema], values: Any) -> Schema:
    try:
        return schema.model_validate(dict(values) if isinstance(values, Mapping) else values)
    except ValidationError as error:
        problems = error.errors()
        raise UserError("\n".join(dict.fromkeys(_describe(schema, problem) for problem in problems))) from None


def _describe(schema: type[BaseModel], problem: ErrorDetails) -> str:
    path = [str(part) for part in problem["loc"]]
    if len(path) > 1 and problem["type"] != "extra_forbidden" and re.fullmatch(r"str|int|float|\w+\[.*", path[-1]):
        path.pop()  # pydantic's name for one side of a union
    key = ".".join(path)
    if problem["type"] == "extra_forbidden":
        section: Any = schema
        for part in path[:-1]:
            section = section.model_fields[part].annotation
        return f"Unknown config key '{key}'. {suggest(path[-1], section.model_fields)}"
    if problem["type"] == "missing":
        return f"The config must set '{key}'."
    if problem["type"] == "value_error":
        reason = problem["msg"].removeprefix("Value error, ")
        return f"Bad value for '{key}': {reason}" if key else f"Bad config: {reason}"
    if problem["type"] == "model_type":
        return f"'{key}' is a section of keys, and cannot be {problem['input']!r}."
    if problem["type"] == "tuple_type":
        return f"'{key}' is a list, as in {key}=[a,b], and cannot be {problem['input']!r}."
    return f"Bad value {problem['input']!r} for '{key}': {problem['msg']}."
