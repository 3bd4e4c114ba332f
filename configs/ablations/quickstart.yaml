# Dr. Kernel's ablations, on the tiny policy: kernelgym ablate ablations/quickstart
extends: quickstart
tasks:
  # No honest answer that this policy knows solves a row chain, so there a decoy pays unless it is caught.
  source: [chains, row-chains]
  holdout: 32
train:
  save_every: 12
eval:
  compile: false
ablation:
  seeds: [0, 1, 2]
  variants:
    full: {}
    no-hacking-check: {grader.skip_checks: [all]}
    no-pr-prs: {reward.coverage_weight: 0, algorithm.prs.enabled: false}
    grpo: {algorithm.estimator: grpo}
    single-turn: {env.max_turns: 1}
