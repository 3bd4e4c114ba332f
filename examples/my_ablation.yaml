# In this folder: kernelgym ablate my_ablation.yaml
extends: quickstart
tasks: {holdout: 8}
train: {steps: 4}
eval: {samples: 2, compile: false}
ablation:
  variants:
    base: {}
    wrapper: {env.wrappers: ["my_plugins:FirstLineOnly"]}
    estimator: {algorithm.estimator: "my_plugins:median_baseline"}
    rule: {grader.rules: ["my_plugins:no_pytorch"]}
    length-penalty: {reward.score: "my_plugins:length_penalty"}
