"""TRL's GRPOTrainer, with KernelGym's reward: python examples/trl_grpo.py --help"""

import argparse
from contextlib import closing

from trl import GRPOConfig, GRPOTrainer

from kernelgym.adapters import task_dataset
from kernelgym.adapters.trl import KernelReward

parser = argparse.ArgumentParser()
parser.add_argument("model", help="a folder, or a name on the Hugging Face Hub")
parser.add_argument("--tasks", default="builtin")
parser.add_argument("--backend", default="triton", help="triton, cuda or cpp")
parser.add_argument("--url", help="of a `kernelgym serve`; without it, this process grades")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--tokens", type=int, default=2048, help="the most in a reply")
parser.add_argument("--group", type=int, default=8, help="replies to a task")
args = parser.parse_args()

config = GRPOConfig(
    "runs/trl",
    max_steps=args.steps,
    max_completion_length=args.tokens,
    num_generations=args.group,
    per_device_train_batch_size=args.group,
    logging_steps=1,
    bf16=False,  # so that it runs without a GPU too
    report_to="none",
)
dataset = task_dataset(args.tasks, backend=args.backend)
with closing(KernelReward(grader={"backend": args.backend}, pool={"url": args.url})) as reward:
    trainer = GRPOTrainer(args.model, reward_funcs=reward, args=config, train_dataset=dataset)
    trainer.train()
