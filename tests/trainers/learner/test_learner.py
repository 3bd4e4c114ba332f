import copy
import gc
import random
import threading
from contextlib import closing
from dataclasses import replace
from functools import partial

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoModelForCausalLM

from kernelgym.config import load_config
from kernelgym.errors import InfraError
from trainers import hf
from trainers.cluster.machines import open_machines
from trainers.config import AlgorithmConfig, Config
from trainers.launch.hardware import plan_gpus
from trainers.learner import weights
from trainers.learner.batches import balance_micro_batches, padded_length
from trainers.learner.learner import Learner
from trainers.learner.loss import token_losses
from trainers.learner.parallel import master_weights
from trainers.learner.ranks import OwnProcess, open_ranks
from trainers.learner.rl_rank import RlRank
from trainers.sft.tiny import build_tiny_policy
from trainers.types import Row

pytestmark = pytest.mark.xdist_group("learner")  # the tests share two rank processes

TEMPERATURE, LEARNING_RATE, DECAY, CLIP = 0.7, 1e-3, 0.1, 0.05
SETTINGS = [f"policy.temperature={TEMPERATURE}", f"train.learning_rate={LEARNING_RATE}", f"train.weight_decay={DECAY}"]
SETTINGS += [f"train.max_grad_norm={CLIP}", "train.tasks_per_step=2", "train.episodes_per_task=3", "env.max_turns=2"]
SETTINGS += ["algorithm.normaliser_tokens=10"]


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    for part in build_tiny_policy([], seed=0):
        part.save_pretrained(folder)
    return str(folder)


def configure(start, *overrides):
    return load_config(Config, overrides=[f"policy.model={start}", *SETTINGS, *overrides])


def learner(start, *overrides, ranks=None, resume=None, pads=False):
    made = Learner(ranks or OwnProcess(), configure(start, *overrides), str(resume or start), str(start), pads)
    assert not resume or made.restore(resume)
    return made


def distributions(model, row):
    logits = model(torch.tensor([row.prompt_ids + row.reply_ids])).logits[0, len(row.prompt_ids) - 1 : -1]
    return (logits / TEMPERATURE).log_softmax(-1)


def plain_logprobs(model, row):
    return distributions(model, row)[range(len(row.reply_ids)), row.reply_ids]


@pytest.fixture(scope="module")
def rows(start):
    model, draws, rows = hf.load_model(start), random.Random(0), []
    for _ in range(9):  # three of the batch's twelve turns are masked
        row = Row(*([draws.randrange(200) for _ in range(draws.randint(1, 9))] for _ in range(2)))
        now = plain_logprobs(model, row).tolist()
        old, reference = ([logprob + draws.choice([-1.5, -0.3, 0, 0.4]) for logprob in now] for _ in range(2))
        importance = [draws.uniform(0.5, 2) for _ in now]
        rows.append(Row(row.prompt_ids, row.reply_ids, old, draws.uniform(-2, 2), importance, reference))
    return rows


@pytest.mark.parametrize(
    ("batching", "kl", "entropy"),
    [
        ("train.gradient_accumulation=5", 0, 0),
        ("train.micro_batch_tokens=1", 0, 0),
        ("train.micro_batch_tokens=40", 0.3, 0),
        ("policy.gradient_checkpointing=true", 0, 0.2),
    ],
)
def test_one_step_equals_a_hand_computed_one(start, rows, batching, kl, entropy):
    by_hand, loss, clipped_tokens = hf.load_model(start), 0, []
    for row in rows:
        tokens = zip(
            distributions(by_hand, row),
            row.reply_ids,
            row.old_logprobs,
            row.reference_logprobs,
            row.weights,
            strict=True,
        )
        for logprobs, token, old, reference, weight in tokens:
            ratio, drift = (logprobs[token] - old).exp(), reference - logprobs[token]
            clipped = ratio.clamp(max=1.28) if row.advantage > 0 else ratio.clamp(0.8, 3)
            terms = kl * (drift.exp() - drift - 1) + entropy * (logprobs.exp() * logprobs).sum()
            loss += (terms - weight * row.advantage * clipped) / (12 * 10)
            clipped_tokens.append(bool(clipped != ratio))
    loss.backward()
    norm = torch.cat([parameter.grad.flatten() for parameter in by_hand.parameters()]).norm().item()
    assert norm > CLIP

    trained = learner(start, batching, f"algorithm.kl={kl}", f"algorithm.entropy={entropy}")
    logs = trained.update(rows)
    expected = loss.item(), norm, sum(clipped_tokens) / len(clipped_tokens)
    assert (logs["loss"], logs["grad_norm"], logs["clipped"]) == pytest.approx(expected, rel=1e-4)
    for (name, before), after in zip(by_hand.named_parameters(), trained.model.parameters(), strict=True):
        gradient = before.grad * CLIP / norm
        decayed = before if "norm" in name else before * (1 - LEARNING_RATE * DECAY)
        # AdamW's first step, after bias correction.
        expected = decayed - LEARNING_RATE * gradient / (gradient.abs() + 1e-8)
        torch.testing.assert_close(after.cpu(), expected, rtol=0, atol=LEARNING_RATE / 50)


def test_a_repeated_row_is_read_once_and_counts_each_time(start, rows):
    together, apart, read = learner(start), learner(start, "train.micro_batch_tokens=1"), []
    together.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: read.append(len(ids[0])))
    repeated = [*rows[:3], rows[0], replace(rows[1], advantage=3.0)]
    assert together.update(repeated) == pytest.approx(apart.update(repeated), rel=1e-4)
    assert read == [3]


def test_the_reference_stays_the_policy_before_rl(start, rows):
    trained = learner(start, "algorithm.kl=0.1", "train.updates_per_step=2")
    before = trained.score(rows)
    trained.update(rows)
    assert trained.score(rows, reference=True) == before != trained.score(rows)


def test_a_fully_masked_batch_moves_no_weight(start, rows):
    trained = learner(start)
    trained.update(rows)  # so that AdamW has momentum
    before = copy.deepcopy(trained.model.state_dict())
    assert trained.update([]) == {"loss": 0, "grad_norm": 0, "tokens": 0}
    torch.testing.assert_close(trained.model.state_dict(), before, rtol=0, atol=0)


def test_lengths_are_padded_to_a_few_with_little_waste():
    padded = {tokens: padded_length(tokens, 18432) for tokens in range(1, 18433)}
    assert len(set(padded.values())) == 25
    assert all(tokens <= length <= min(max(1.25 * tokens, tokens + 127), 18432) for tokens, length in padded.items())


def test_padding_changes_the_shapes_and_not_the_update(start, rows):
    plain, padded, widths = learner(start), learner(start, pads=True), set()
    padded.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: widths.add(args[0].shape[1]))
    assert padded.update(rows) == pytest.approx(plain.update(rows), rel=1e-4)
    assert widths == {128}


def test_a_huge_ratio_has_a_finite_gradient():
    logprobs = torch.zeros(2, requires_grad=True)
    losses, _ = token_losses(logprobs, torch.full((2,), -200.0), torch.tensor([1.0, -1.0]), AlgorithmConfig())
    assert losses.tolist() == pytest.approx([-1.28, 3])
    assert torch.autograd.grad(losses.sum(), logprobs)[0].tolist() == [0, 0]


def test_a_loss_that_is_not_finite_leaves_the_weights_alone(start, rows):
    trained = learner(start)
    before = copy.deepcopy(trained.model.state_dict())
    with pytest.raises(InfraError, match="not finite"):
        trained.update([replace(rows[0], advantage=float("nan"))])
    torch.testing.assert_close(trained.model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_keeps_small_updates(start, rows, precision):
    """In fp16 these advantages overflow the first loss scale, and the batch must not be lost to that."""
    large = [replace(row, advantage=1000 * row.advantage) for row in rows[:3]]
    expected = learner(start).update(large)["grad_norm"]
    trained = learner(start, f"policy.precision={precision}", "train.learning_rate=1e-6")
    before = trained.model.lm_head.weight.detach().clone()
    assert trained.update(large)["grad_norm"] == pytest.approx(expected, rel=0.1)
    assert (trained.model.lm_head.weight != before).float().mean() > 0.9


@given(st.lists(st.integers(1, 100), max_size=60), st.integers(1, 5), st.integers(1, 300), st.integers(1, 8))
def test_micro_batches_hold_every_row_within_the_limits_and_are_balanced(lengths, ranks, max_tokens, max_rows):
    shares = balance_micro_batches(lengths, ranks, max_tokens, max_rows)
    assert sorted(index for share in shares for batch in share for index in batch) == list(range(len(lengths)))
    assert len({len(share) for share in shares}) == 1 <= len(shares[0])
    padded = [[len(batch) * max((lengths[i] for i in batch), default=0) for batch in share] for share in shares]
    for batch, tokens in zip(sum(shares, []), sum(padded, []), strict=True):  # noqa: RUF017
        assert len(batch) <= 1 or (tokens <= max_tokens and len(batch) <= max_rows)
    assert max(map(sum, padded)) - min(map(sum, padded)) <= max(map(max, padded))


def test_micro_batches_are_filled():
    assert balance_micro_batches([10] * 8 + [40], 1, 40, 100) == [[[8], [0, 1, 2, 3], [4, 5, 6, 7]]]


@pytest.fixture(scope="module")
def two_ranks(start, tmp_path_factory):
    if torch.cuda.device_count() == 1:
        pytest.skip("needs two GPUs, or none")
    config = configure(start, "train.processes=2", f"run.dir={tmp_path_factory.mktemp('ranks')}")
    with closing(open_machines(config, plan_gpus(config))) as machines, closing(open_ranks(config, machines)) as ranks:
        yield ranks


class Counting(RlRank):
    def held(self):
        masters = master_weights(self.optimiser.optimizer)
        return sum((weight.to_local() if isinstance(weight, DTensor) else weight).numel() for weight in masters)


SHARDED = "fsdp", "zero2", "zero3"


def marked(*settings):
    return [pytest.param(one, marks=pytest.mark.deepspeed if "zero" in one else pytest.mark.slow) for one in settings]


def stored(checkpoint):
    (file,) = checkpoint.glob("*.safetensors")
    return load_file(file)


@pytest.mark.parametrize("device", ["any", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("settings", marked("ddp", *SHARDED, "fsdp policy.lora.rank=4", "zero3 policy.lora.rank=4"))
def test_two_processes_equal_one_through_a_checkpoint(start, rows, two_ranks, settings, device, tmp_path):
    if "zero" in settings:
        pytest.importorskip("deepspeed")  # `-m gpu` selects these too
    parallel, *common = *settings.split(), "train.micro_batch_tokens=30", "policy.gradient_checkpointing=true"
    one = learner(start, *common)
    two = learner(start, *common, f"train.parallel={parallel}", ranks=two_ranks)
    for ours, theirs in zip(one.score(rows), two.score(rows), strict=True):
        assert [*theirs.logprobs, theirs.entropy] == pytest.approx([*ours.logprobs, ours.entropy], abs=1e-4)
    assert two.update(rows) == pytest.approx(one.update(rows), rel=1e-4)

    two.save(tmp_path / "first")
    two = learner(start, *common, f"train.parallel={parallel}", ranks=two_ranks, resume=tmp_path / "first")
    assert two.update(rows[:1]) == pytest.approx(one.update(rows[:1]), rel=1e-3)  # so one rank has no row
    for name, trained in ("one", one), ("two", two):
        trained.save(tmp_path / name)
        trained.export(tmp_path / f"{name}-export")
    for kind in "", "-export":
        torch.testing.assert_close(
            stored(tmp_path / f"two{kind}"), stored(tmp_path / f"one{kind}"), rtol=0, atol=LEARNING_RATE / 10
        )
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "two")
    assert plain_logprobs(loaded, rows[0]).tolist() == pytest.approx(two.score(rows[:1])[0].logprobs, abs=1e-3)
    if "lora" not in settings:
        assert "lm_head.weight" in stored(tmp_path / "two-export").keys() - stored(tmp_path / "two").keys()
        assert len(two.digests()) == 2


@pytest.mark.parametrize("parallel", marked(*SHARDED))
def test_ranks_hold_shards_and_gather_float32_masters(start, rows, two_ranks, parallel, tmp_path):
    settings = "policy.precision=bf16", "train.learning_rate=1e-6", f"train.parallel={parallel}"
    two = learner(start, *settings, ranks=two_ranks)
    two.save(tmp_path / "before")
    two.update(rows)
    two.score(rows)
    two.save(tmp_path / "after")
    before, after = (stored(tmp_path / name)["model.embed_tokens.weight"] for name in ("before", "after"))
    assert 0 < (after - before).abs().max() < 2e-6
    assert (after != before).float().mean() > 0.9
    whole = hf.load_model(start).num_parameters()
    two_ranks.start(Counting, configure(start, *settings), start, start)
    assert two_ranks.call("held", [()] * 2) == pytest.approx([whole / 2] * 2, rel=0.01)


@pytest.mark.parametrize("parallel", marked("ddp", *SHARDED))
def test_all_ranks_see_a_loss_that_is_not_finite_on_one(start, rows, two_ranks, parallel):
    two = learner(start, "policy.precision=bf16", f"train.parallel={parallel}", ranks=two_ranks)
    with pytest.raises(InfraError, match="not finite"):
        two.update([rows[0], replace(rows[1], advantage=float("nan"))])


@pytest.mark.slow
@pytest.mark.parametrize("device", ["any", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_sharded_checkpoint_resumes_on_another_number_of_ranks(start, rows, two_ranks, device, tmp_path):
    common = "algorithm.kl=0.1", "train.offload_optimiser=true"
    sharded = partial(learner, start, *common, "train.parallel=fsdp", ranks=two_ranks)
    alone, last = learner(start, *common), None
    for number, make in enumerate([sharded, partial(learner, start, *common), sharded]):
        moved = make(resume=last)
        moved.release_memory()
        for ours, theirs in zip(moved.score(rows, reference=True), alone.score(rows, reference=True), strict=True):
            assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)
        assert moved.update(rows[number:]) == pytest.approx(alone.update(rows[number:]), rel=1e-3)
        moved.release_memory()
        moved.save(last := tmp_path / str(number))
    alone.save(tmp_path / "alone")
    torch.testing.assert_close(stored(last), stored(tmp_path / "alone"), rtol=0, atol=LEARNING_RATE / 10)
    assert len(list(last.glob("optimizer/torch/*.distcp"))) == 2


@pytest.mark.gpu
def test_an_offloaded_optimiser_frees_its_share_of_the_gpu(start, rows):
    trained = learner(start, "train.offload_optimiser=true")
    trained.update(rows)
    before = torch.cuda.memory_allocated()
    trained.release_memory()
    assert before - torch.cuda.memory_allocated() >= 8 * trained.model.num_parameters()


class Measured(RlRank):
    """Notes how far its memory rose while it loaded and saved a model, without the pages that map files."""

    def __init__(self, config, start, origin, folder):
        weights.FILE_BYTES, self.sizes, done = 2**24, [], threading.Event()

        def measure():
            while not done.wait(0.002):
                self.sizes.append((memory := psutil.Process().memory_info()).rss - memory.shared)

        gc.collect()
        threading.Thread(target=measure).start()
        try:
            super().__init__(config, start, origin)
            self.export(folder)
        finally:
            done.set()

    def rise(self):
        return max(self.sizes) - self.sizes[0]


@pytest.mark.slow
def test_under_fsdp_no_rank_holds_the_whole_model_to_load_or_save_it(two_ranks, tmp_path):
    sizes = {"vocab_size": 512, "hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 4}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", num_hidden_layers=40, **sizes))
    model.bfloat16().save_pretrained(large := str(tmp_path / "large"))
    two_ranks.start(
        Measured, configure(large, "train.parallel=fsdp", "policy.precision=bf16"), large, large, tmp_path / "out"
    )
    assert max(two_ranks.call("rise", [()] * 2)) < 0.8 * 4 * model.num_parameters()
    assert len(list(tmp_path.glob("out/*.safetensors"))) > 4
    torch.testing.assert_close(hf.load_model(str(tmp_path / "out"), torch.bfloat16).state_dict(), model.state_dict())


@pytest.mark.slow
def test_fsdp_with_an_output_head_of_its_own(start, rows, two_ranks, tmp_path):
    """Large models have one, and accelerate wraps it otherwise."""
    learner(start).export(tmp_path)
    one, two = learner(tmp_path), learner(tmp_path, "train.parallel=fsdp", ranks=two_ranks)
    for _ in range(2):
        assert two.update(rows) == pytest.approx(one.update(rows), rel=1e-3)


@pytest.mark.slow
def test_a_rank_that_fails_stops_the_run_with_the_cause(start, two_ranks):
    """It comes last, since it ends the ranks."""
    two = learner(start, ranks=two_ranks)
    with pytest.raises(InfraError, match=r"(?s)Trainer rank 0 at .*(IndexError|assert)"):
        two.score([Row([10**6], [1])])


@pytest.mark.parametrize("batching", ["train.micro_batch_tokens=1", "train.micro_batch_tokens=400"])
def test_packed_turns_give_the_same_update_on_fewer_tokens(start, batching):
    model, draws, rows = hf.load_model(start), random.Random(0), []
    for _ in range(3):
        ids = []
        for _ in range(3):
            prompt, reply = ([draws.randrange(200) for _ in range(draws.randint(5, 9))] for _ in range(2))
            old = [
                value + draws.choice([-0.3, 0]) for value in plain_logprobs(model, Row(ids + prompt, reply)).tolist()
            ]
            rows.append(Row(ids + prompt, reply, old, draws.uniform(-2, 2), [draws.uniform(0.5, 2) for _ in old]))
            ids = ids + prompt + reply

    def update(ordered):
        one, tokens = learner(start, batching, "train.max_grad_norm=0"), []
        scored = [value for row in one.score(ordered) for value in row.logprobs]
        assert scored == pytest.approx([v for row in ordered for v in plain_logprobs(model, row).tolist()], abs=1e-4)
        one.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: tokens.append(ids[0].numel()))
        metrics = one.update(ordered)
        state = one._ranks.worker.optimiser.state
        return (
            metrics,
            torch.cat([state[weight]["exp_avg"].flatten() for weight in one.model.parameters()]),
            sum(tokens),
        )

    # In reverse, no row extends the one before it. The second list lacks a turn, as after a mask.
    for kept, share in (rows, 0.6), (rows[:4] + rows[5:], 0.65):
        (metrics, gradient, tokens), (plain_metrics, plain_gradient, plain_tokens) = update(kept), update(kept[::-1])
        assert metrics == pytest.approx(plain_metrics, rel=1e-4)
        assert (gradient - plain_gradient).norm() < 1e-4 * plain_gradient.norm()
        assert tokens <= share * plain_tokens
