"""The supervised cold start: it tokenises the chats, trains on them, and saves `checkpoints/step-0`."""

import logging
import math
import shutil
from collections.abc import Sequence
from contextlib import closing
from functools import lru_cache
from pathlib import Path

import pyarrow

from kernelgym.errors import UserError
from kernelgym.grader.markup import THINKING_TAGS
from kernelgym.seeds import derive_seed
from trainers import hf
from trainers.chat import ChatFormat, open_thinking
from trainers.cluster.machines import Machines
from trainers.config import TINY, AdapterConfig, Config, changed
from trainers.learner.ranks import Listener, Ranks, open_ranks
from trainers.learner.sft_rank import SftJob, SftRank
from trainers.run.checkpoints import COLD_START, Checkpoints, Progress, last_complete_step
from trainers.run.disk import atomic
from trainers.run.folder import SFT_METRICS
from trainers.run.monitor import LogStep, Monitor
from trainers.run.signals import StopRequest, deferred_stop
from trainers.sft.tiny import build_tiny_policy
from trainers.types import SftExample

log = logging.getLogger(__name__)
RELIABLE_END = 0.5
Rows = list[dict[str, list[int]]]
_SCHEMA = pyarrow.schema({"input_ids": pyarrow.list_(pyarrow.int32()), "labels": pyarrow.list_(pyarrow.int32())})
_CHATS_AT_ONCE = 256
REMEMBERED_TEXTS, SHORT_CHARS = 16384, 4096  # demonstrations repeat one another


def supervised_rows(examples: Sequence[SftExample], chat: ChatFormat) -> tuple[Rows, int]:
    """Return rows with loss on replies alone, and the number of replies left out for overflowing the context.

    Each reply follows exactly the prompt that a rollout would show. Replies share a row only if that prompt starts with
    the row's earlier ids, which fails under a template that drops earlier thinking.
    """
    rows, overflowing, remembered = [], 0, lru_cache(REMEMBERED_TEXTS)(chat.encode)

    def encode(text: str) -> list[int]:
        return remembered(text) if len(text) <= SHORT_CHARS else chat.encode(text)

    for example in examples:
        row = None
        for index, message in enumerate(example.messages):
            if not index or message["role"] != "assistant" or index in example.context_only:
                continue
            before, options = example.messages[:index], (example.enable_thinking, example.tools)
            prompt = encode(shown := chat.prompt(before, *options))
            if not (example.tools and message.get("tool_calls")):
                reply = [*encode(_continuation(message["content"], open_thinking(shown))), chat.end_of_turn]
            elif not (reply := chat.call_ids(before, message, *options) or []):
                raise UserError(
                    f"{example.where}: the chat template's prompt does not lead to how it shows a tool call."
                )
            if len(prompt) + len(reply) > chat.context:
                overflowing += 1
                continue
            if row is None or prompt[: len(row["input_ids"])] != row["input_ids"]:
                rows.append(row := {"input_ids": list[int](), "labels": list[int]()})
            row["labels"] += [hf.IGNORED] * (len(prompt) - len(row["labels"])) + reply
            row["input_ids"] = prompt + reply
    return rows, overflowing


def _continuation(reply: str, opened: str) -> str:
    """Return what the model must write for `reply`, given the `<think>` tag that the template has `opened`, if any."""
    if not opened:
        return reply
    start, end = opened.strip(), THINKING_TAGS[opened.strip()]
    if reply.lstrip().startswith(start):
        return reply.lstrip().removeprefix(start).lstrip()
    return reply if end in reply else f"\n{end}\n\n{reply}"  # or the answer would count as thinking


def starting_model(examples: Sequence[SftExample], config: Config) -> str:
    """Return the model that the cold start trains. If that is `tiny`, build it first."""
    if config.policy.model != TINY:
        return config.policy.model
    if not (path := config.folder.absolute() / COLD_START / TINY).exists():
        with atomic(path) as partial:
            for part in build_tiny_policy([example.messages for example in examples], derive_seed(config.seed, "tiny")):
                part.save_pretrained(partial)
    return str(path)


def cold_start(examples: Sequence[SftExample], config: Config, machines: Machines, monitor: Monitor) -> None:
    """Train on the examples and save `step-0`. After a signal, save the place to resume from and exit."""
    work, model = config.folder.absolute() / COLD_START, starting_model(examples, config)
    if config.policy.model == TINY:  # it has nothing yet for an adapter to adapt
        config = changed(config, "policy", lora=AdapterConfig())
    chat, sft, gpus = hf.load_chat(model, config.policy), config.sft, machines.gpus
    rows = _write_rows(examples, chat, work / "rows.arrow", monitor)
    at_once = sft.batch_size * gpus.processes
    accumulation = sft.gradient_accumulation
    if sft.chats_per_step:
        accumulation = max(round(sft.chats_per_step * rows / len(examples) / at_once), 1)
    steps = math.ceil(sft.epochs * math.ceil(rows / (at_once * accumulation)))
    muon = sft.optimiser == "muon" and config.train.parallel == "ddp"
    if sft.optimiser == "muon" and not muon:
        log.warning("train.parallel=%s shards the model, so the cold start uses AdamW.", config.train.parallel)
    job = SftJob(model, work / "rows.arrow", steps, accumulation, work, chat.context, muon, pads=bool(gpus.train))
    monitor.folder.rewind_metrics(last_complete_step(work), SFT_METRICS)
    with closing(open_ranks(config, machines)) as ranks:
        ranks.start(SftRank, config, job)
        with deferred_stop() as stop, monitor.cold_start_log() as record:
            if (last := _train(ranks, steps, record, monitor, stop)) is not None:
                with Checkpoints(config.folder).new(Progress()) as checkpoint:
                    ranks.call("save", [(checkpoint,)] * ranks.count)
                    chat.save(checkpoint)
                record(steps, last | {"sft/end_probability": _report_end_probability(ranks, monitor)})
                ranks.call("release", [()] * ranks.count)
                shutil.rmtree(work)
            if stop.signal:
                monitor.say(f"Stopped. With --resume, the run in {config.folder} goes on from here.")
            stop.check()


def _train(ranks: Ranks, steps: int, record: LogStep, monitor: Monitor, stop: StopRequest) -> dict[str, float] | None:
    """Train, and record every step but the last. Returns the last step's metrics, or None if it was stopped early."""
    last: dict[str, float] = {}
    with monitor.progress("Cold start", steps) as advance:

        def report(step: int, metrics: dict[str, float]) -> None:
            if step < steps:
                record(step, metrics)
            last.update(metrics)
            advance(step, f"loss {metrics['sft/loss']:.3f}")

        return last if ranks.call("train", [()] * ranks.count, Listener(report, stop))[0] else None


def _report_end_probability(ranks: Ranks, monitor: Monitor) -> float:
    ending = float(ranks.call("end_probability", [()] * ranks.count)[0])
    monitor.say(f"Where a reply ends, the model gives its end token a probability of {ending:.2f}.")
    if ending < RELIABLE_END:
        log.warning("Replies may run on until they are cut off. Raise sft.learning_rate or sft.epochs.")
    return ending


def _write_rows(examples: Sequence[SftExample], chat: ChatFormat, path: Path, monitor: Monitor) -> int:
    """Write the rows to a file that the ranks memory-map, since a real set is large. Returns their number."""
    count = overflowing = 0
    with atomic(path) as partial, pyarrow.ipc.new_stream(partial, _SCHEMA) as stream:
        for start in range(0, len(examples), _CHATS_AT_ONCE):
            rows, left_out = supervised_rows(examples[start : start + _CHATS_AT_ONCE], chat)
            stream.write_table(pyarrow.Table.from_pylist(rows, _SCHEMA))
            count, overflowing = count + len(rows), overflowing + left_out
    if not count:
        raise UserError(f"No cold-start reply fits in policy.max_context_tokens ({chat.context}).")
    if overflowing:
        monitor.say(f"Left out {overflowing} cold-start replies that overflow the context.")
    return count
