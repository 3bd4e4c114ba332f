"""Write train.parquet and test.parquet for verl: python examples/verl_data.py"""

from kernelgym.adapters import task_dataset

for split in "train", "test":
    task_dataset(f"builtin:split={split}:holdout=0.1").to_parquet(f"{split}.parquet")
