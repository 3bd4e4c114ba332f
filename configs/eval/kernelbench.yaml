# The Dr. Kernel paper's protocol: KernelBench's Levels 1 to 3, 8 samples a task, 3 turns, against eager and torch.compile.
#   kernelgym eval eval/kernelbench policy.model=CHECKPOINT
# Its figures come from the release's checks. For ours, which catch more, add grader.protocol=strict.
extends: drkernel-8b  # for its sampling settings, and its eight GPUs
tasks:
  eval_source: hf:ScalingIntelligence/KernelBench:hf_split=level_1,level_2,level_3
policy:
  chat_template: null  # a checkpoint holds the one that it was trained with
grader:
  protocol: drkernel
eval:
  samples: 8
  turns: 3
  top_p: 0.95
