# The Dr. Kernel paper's ablations of its 8B model. Each is a whole run on eight H100s, and none has been run here.
extends: drkernel-8b
ablation:
  seeds: [0]
  variants:
    full: {}
    no-prs: {algorithm.prs.enabled: false}
    no-pr-prs: &mrs-alone {reward.coverage_weight: 0, algorithm.prs.enabled: false}
    # The rest each take one thing from TRLOO with no rejection sampling and no profiling-based reward.
    trloo: &trloo {<<: *mrs-alone, algorithm.mrs.enabled: false}
    no-hacking-check: {<<: *trloo, grader.skip_checks: [all]}
    grpo: {<<: *trloo, algorithm.estimator: grpo}
    single-turn: {<<: *trloo, env.max_turns: 1}
    no-returns: {<<: *trloo, algorithm.gamma: 0}
