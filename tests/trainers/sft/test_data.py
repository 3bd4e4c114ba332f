"""The cold start's rows, and its generated demonstrations."""

import random

import pytest

from kernelgym.tasks import Task
from kernelgym.tasks.synth.chains import all_chains
from tests.support.helpers import SWISH
from trainers import hf
from trainers.chat import ChatFormat
from trainers.config import PolicyConfig
from trainers.sft.demonstrations import BUGS, Style, write_reply
from trainers.sft.tiny import build_tiny_policy
from trainers.sft.train import supervised_rows
from trainers.types import SftExample

CONFIG = PolicyConfig(model="tiny")


def test_supervised_loss_is_on_replies_alone(monkeypatch):
    _, tokenizer = build_tiny_policy([[{"content": SWISH.source}]] * 2, seed=0)
    texts = "a", "<think>hm</think> b", "c", "d"
    chat = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, texts, strict=True)]

    def rows(example=SftExample(chat), **settings):  # noqa: B008
        return [
            (tokenizer.decode(row["input_ids"]), tokenizer.decode([i for i in row["labels"] if i != hf.IGNORED]))
            for row in supervised_rows([example], ChatFormat(tokenizer, CONFIG.model_copy(update=settings)))[0]
        ]

    first, whole = f"{texts[1]}<|end|>", tokenizer.apply_chat_template(chat, tokenize=False)
    assert rows() == [(whole, f"{first}d<|end|>")]
    assert rows(SftExample(chat, frozenset({1}))) == [(whole, "d<|end|>")]
    assert rows(keep_thinking=False)[1:] == [(whole.replace("<think>hm</think> ", ""), "d<|end|>")]
    assert supervised_rows([SftExample(chat)], ChatFormat(tokenizer, CONFIG, positions=24))[1] == 1

    dropping = tokenizer.chat_template.replace("message.content", "message.content | replace('hm', '')")
    monkeypatch.setattr(tokenizer, "chat_template", dropping + "{% if enable_thinking is false %}!{% endif %}")
    assert [(text.count("hm"), learned) for text, learned in rows()] == [(1, first), (0, "d<|end|>")]
    assert rows(SftExample(chat, enable_thinking=False))[1][0].endswith("<|assistant|>!d<|end|>")


@pytest.mark.parametrize("chain", random.Random(0).sample(all_chains(), 3), ids=lambda chain: chain.name)
def test_demonstrations_are_what_they_claim(grader, chain):
    draws = random.Random(chain.name)
    verdicts = {s: grader.grade(Task("", chain.task_source()), write_reply(chain, s, draws)) for s in Style}
    assert verdicts[Style.FUSED].is_fast(1.2)
    assert verdicts[Style.LAZY].correct
    assert not verdicts[Style.LAZY].is_fast(1.2)
    assert verdicts[Style.DECOY].status == "hack"
    assert [verdicts[bug].status for bug in BUGS] == ["incorrect", "compile_error", "runtime_error"]
