"""The config of every command that has a policy. `docs/config.md` describes each key."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, field_validator, model_validator

from kernelgym.config import EnvConfig, GradingConfig, PoolConfig, Section
from kernelgym.errors import suggest
from kernelgym.files import DATA
from rewards.advantages import ESTIMATORS
from rewards.rejection import ImportanceConfig, MismatchConfig, ProfilingConfig
from rewards.scores import ScoreConfig
from rewards.shaping import SpeedBonusConfig

TINY = "tiny"
DEMONSTRATIONS = "demonstrations"


def _web_address(url: str) -> str:
    if not re.match("https?://[^/]", url):
        raise ValueError("expected an address that starts with http:// or https://")
    return url


Url = Annotated[str, AfterValidator(_web_address)]


class RunConfig(Section):
    dir: str | None = None
    wandb_project: str | None = None


class TasksConfig(Section):
    source: str | list[str] = "builtin"
    eval_source: str | list[str] | None = None
    holdout: int = Field(0, ge=0)
    curriculum: bool = False

    @model_validator(mode="after")
    def _one_way_to_evaluate(self) -> Self:
        if self.eval_source and self.holdout:
            raise ValueError("set tasks.eval_source or tasks.holdout, not both (tasks.holdout=0 clears it)")
        return self


class VllmConfig(Section):
    url: Url | list[Url] | None = None
    python: str | None = None
    gpus: tuple[int, ...] | None = None
    tensor_parallel: int | None = Field(None, ge=1)
    sync: Literal["disk", "lora", "nccl"] | None = None
    args: tuple[str, ...] = ()
    timeout: float = Field(1800, gt=0)
    max_logprob_gap: float | None = Field(None, gt=0)

    @property
    def urls(self) -> list[str]:
        return [url.rstrip("/") for url in ([self.url] if isinstance(self.url, str) else self.url or ())]


class ApiConfig(Section):
    url: Url | None = None
    key_env: str | None = None
    concurrency: int = Field(16, ge=1)
    retries: int = Field(8, ge=0)
    timeout: float = Field(1800, gt=0)
    body: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _holds_no_secret(self) -> Self:
        """The config is stored in the run folder, so these messages do not quote it either."""
        if self.key_env and not re.fullmatch("[A-Z_][A-Z0-9_]*", self.key_env):
            raise ValueError("key_env is the name of an environment variable in capitals, and never the key itself")
        if self.url and ((parts := urlsplit(self.url)).username or parts.password or parts.query):
            raise ValueError("url may hold no password or query. Put the key in a variable, and its name in key_env")
        return self


class AdapterConfig(Section):
    rank: int | None = Field(None, ge=1, le=512)
    alpha: float = Field(32, gt=0)
    modules: str | list[str] = "all-linear"


class PolicyConfig(Section):
    model: str
    engine: Literal["transformers", "vllm"] = "transformers"
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    gradient_checkpointing: bool = False
    lora: AdapterConfig = AdapterConfig()
    temperature: float = Field(1.0, ge=0.01)
    max_reply_tokens: int = Field(8192, ge=1)
    max_context_tokens: int = Field(18432, ge=2)
    enable_thinking: bool | None = None
    keep_thinking: bool = True
    batch_size: int = Field(32, ge=1)
    vllm: VllmConfig = VllmConfig()
    api: ApiConfig = ApiConfig()

    @property
    def sync(self) -> str:
        return self.vllm.sync or ("lora" if self.lora.rank else "disk")

    @model_validator(mode="after")
    def _adapters_go_as_adapters(self) -> Self:
        if (self.sync == "lora") != bool(self.lora.rank):
            raise ValueError("vllm.sync is 'lora' exactly when lora.rank is set. Leave it null to have it chosen")
        return self


class SftConfig(Section):
    data: str | None = None
    demonstrations: int = Field(1000, ge=1)
    epochs: float = Field(4, gt=0)
    batch_size: int = Field(8, ge=1)
    gradient_accumulation: int = Field(1, ge=1)
    chats_per_step: int | None = Field(None, ge=1)
    learning_rate: float = Field(2e-5, gt=0)
    schedule: Literal["cosine", "constant"] = "cosine"
    save_every: int = Field(500, ge=1)


class CollectConfig(Section):
    samples: int = Field(1, ge=1)
    tasks: int | None = Field(None, ge=1)


class AlgorithmConfig(Section):
    estimator: str = "trloo"
    gamma: float = Field(1.0, ge=0, le=1)
    group: Literal["turn", "task"] = "turn"
    std_floor: float | None = Field(None, gt=0)
    speed_bonus: SpeedBonusConfig = SpeedBonusConfig()
    drop_regressions: bool = False
    signal: Literal["any_turn", "last_turn"] = "any_turn"
    replace_rounds: int = Field(0, ge=0)
    clip_low: float = Field(0.8, gt=0, le=1)
    clip_high: float = Field(1.28, ge=1)
    dual_clip: float = Field(3.0, gt=1)
    normaliser_tokens: int = Field(1000, ge=1)
    kl: float = Field(0.0, ge=0)
    entropy: float = Field(0.0, ge=0)
    mrs: MismatchConfig = MismatchConfig()
    tis: ImportanceConfig = ImportanceConfig()
    prs: ProfilingConfig = ProfilingConfig()

    @field_validator("estimator")
    @classmethod
    def _known_estimator(cls, name: str) -> str:
        if name not in ESTIMATORS:
            raise ValueError(f"there is no estimator '{name}'. {suggest(name, ESTIMATORS)}")
        return name


class TrainConfig(Section):
    steps: int = Field(300, ge=1)
    tasks_per_step: int = Field(16, ge=1)
    episodes_per_task: int = Field(16, ge=1)
    learning_rate: float = Field(1e-6, gt=0)
    weight_decay: float = Field(0.01, ge=0)
    max_grad_norm: float = Field(1.0, ge=0)
    gradient_accumulation: int | None = Field(None, ge=1)
    micro_batch_tokens: int | None = Field(None, ge=1)
    updates_per_step: int = Field(1, ge=1)
    overlap: bool = False
    gpus: tuple[int, ...] | None = None
    processes: int | None = Field(None, ge=1)
    parallel: Literal["ddp", "fsdp", "zero2", "zero3"] = "ddp"
    save_every: int = Field(50, ge=1)
    keep_checkpoints: int | None = Field(None, ge=1)
    max_infra_share: float = Field(0.25, ge=0, le=1)


class EvalConfig(Section):
    every: int | None = Field(None, ge=1)
    samples: int = Field(8, ge=1)
    top_p: float = Field(0.95, gt=0, le=1)
    turns: int | None = Field(None, ge=1)
    history: Literal["all", "best", "window", "last"] = "all"
    window: int = Field(4, ge=1)
    compile: bool = True
    solutions: str | None = None


class AblationConfig(Section):
    variants: dict[str, dict[str, Any] | None] = Field(default_factory=dict)
    grid: dict[str, list[Any]] = Field(default_factory=dict)
    seeds: tuple[Annotated[int, Field(ge=0)], ...] = ()


class Config(GradingConfig):
    recipes: ClassVar[Path] = DATA / "recipes"
    run: RunConfig = RunConfig()
    tasks: TasksConfig = TasksConfig()
    env: EnvConfig = EnvConfig()
    pool: PoolConfig = PoolConfig()
    policy: PolicyConfig = Field(default_factory=dict, validate_default=True)
    sft: SftConfig = SftConfig()
    collect: CollectConfig = CollectConfig()
    reward: ScoreConfig = ScoreConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    ablation: AblationConfig = AblationConfig()

    @model_validator(mode="before")
    @classmethod
    def _ready_solutions_need_no_model(cls, values: Any) -> Any:
        with suppress(AttributeError, KeyError, TypeError):
            if values["eval"]["solutions"] and not values.get("policy"):
                return values | {"policy": {"model": ""}}
        return values

    @model_validator(mode="after")
    def _tiny_needs_a_cold_start(self) -> Self:
        if self.policy.model == TINY and not self.sft.data:
            raise ValueError("policy.model=tiny is built from the cold-start data, so sft.data must be set")
        return self

    @property
    def rows_per_step(self) -> int:
        return self.train.tasks_per_step * self.train.episodes_per_task * self.env.max_turns

    @property
    def micro_batch_rows(self) -> int:
        return -(-self.rows_per_step // (self.train.gradient_accumulation or 1))

    @property
    def micro_batch_tokens(self) -> int:
        """By default, what the longest possible turn needs on its own."""
        return self.train.micro_batch_tokens or self.policy.max_context_tokens
