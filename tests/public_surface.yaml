# What has been released, from commit af83c38 on. A release may add to it, but must keep all of it: never remove an entry.
commands:
  kernelgym: [--version]
  kernelgym check: [--batch, --json]
  kernelgym doctor: [--train]
  kernelgym serve: [--host, --no-token, --port]
  kernelgym mcp: []
  kernelgym node: [--address, --head, --node-ip-address, --port]
  kernelgym capture: [--meta, --min-share, --out]
  kernelgym verify: [--compile]
  kernelgym package: [--out]
  kernelgym train: [--dry-run, --resume]
  kernelgym sft: [--resume]
  kernelgym collect: [--resume]
  kernelgym export: [--keep, --min-gain, --min-speedup, --out]
  kernelgym eval: [--dry-run, --resume]
  kernelgym optimize: [--config, --from, --out, --resume, --rounds]
  kernelgym ablate: [--dry-run]
  kernelgym report: [--out, --read-gb]
  kernelgym tasks: []
  kernelgym tasks list: [--json]
  kernelgym tasks show: []
  kernelgym tasks audit: [--json]
  kernelgym tasks synth: [--avoid, --count, --scale, --seed, --workloads]
config_keys:  # by section
  '': [seed]
  grader: [device, gpu, backend, protocol, atol, rtol, skip_checks, baseline, tf32, dtype, other_shapes, timed_calls,
    timing_error, reference_seconds, reuse_gb, timeout, build_timeout, memory_gb, sandbox, spare_runner, transport,
    cache, backward, training_mode, shapes, hidden_workloads, rules, same_weights]
  search: [strategy, width, exploration, rounds, attempts, tokens, seconds, repairs, memory]
  run: [dir, wandb_project]
  tasks: [source, eval_source, holdout, curriculum]
  env: [max_turns, prompt, id, wrappers, tools, max_calls, max_tokens, max_device_seconds]
  pool: [kind, workers, gpus, address, url, compilers, gpu_model, max_queue, train_trials, regrade_share,
    train_workloads, join_seconds]
  policy: [model, engine, precision, gradient_checkpointing, temperature, max_reply_tokens, max_context_tokens,
    enable_thinking, keep_thinking, batch_size]
  policy.lora: [rank, alpha, modules]
  policy.vllm: [url, python, gpus, tensor_parallel, sync, args, timeout, max_logprob_gap, servers]
  policy.api: [url, key_env, concurrency, retries, timeout, body]
  sft: [data, demonstrations, epochs, batch_size, gradient_accumulation, chats_per_step, learning_rate, schedule,
    save_every]
  collect: [samples, tasks]
  reward: [score, scale, speedup_cap, coverage, coverage_weight]
  algorithm: [estimator, gamma, group, std_floor, drop_regressions, signal, replace_rounds, clip_low, clip_high,
    dual_clip, normaliser_tokens, kl, entropy]
  algorithm.speed_bonus: [weight, pass_rate]
  algorithm.mrs: [enabled, level, low, high, veto]
  algorithm.tis: [enabled, cap]
  algorithm.prs: [enabled, threshold, softness, exempt_speedup]
  train: [steps, tasks_per_step, episodes_per_task, learning_rate, weight_decay, max_grad_norm, gradient_accumulation,
    micro_batch_tokens, updates_per_step, overlap, gpus, processes, parallel, save_every, keep_checkpoints, max_infra_share,
    nodes, offload_optimiser, max_restarts, hang_seconds]
  eval: [every, samples, top_p, turns, history, window, compile, solutions]
  ablation: [variants, grid, seeds]
configs: [ablations/drkernel, ablations/quickstart, autotriton, cluster/drkernel-14b-ray, cuda-agent, doctor, drkernel-14b,
  drkernel-8b, drkernel-8b-release, eval/kernelbench, eval/kernelbench-scaling, grpo, kernelzero, kevin, lora-1gpu,
  quickstart, smollm2-vllm, quickstart-tools, cuda-agent-tools, cluster/drkernel-14b-32gpus]
backends: [triton, gluon, cuda, cpp, helion, tilelang, cute]
extras: [deepspeed, verifiers, vllm, helion, tilelang, cute]
recipes: [autotriton, cuda-agent, drkernel, drkernel-release, grpo, kernelzero, kevin, cuda-agent-tools]
prompts: [default, short]
routes: [POST /v1/grade, GET /v1/grader, GET /health, GET /metrics, POST /evaluate, POST /evaluate/batch, 'GET /status/{task_id}',
  'GET /results/{task_id}', 'DELETE /tasks/{task_id}', GET /queue/status, GET /workers/status, POST /v1/tool]
verdict_fields:
  Flag: [rule, message]
  ProfileRow: [name, custom, calls, ms]
  KernelResources: [name, registers, spill_bytes, shared_bytes]
  Hardware: [bound, bandwidth_gb_s, bandwidth_share, tflops, compute_share, kernels]
  OtherShape: [shapes, status, speedup, feedback]
  Passes: [forward_ms, backward_ms, peak_bytes]
  WorkloadResult: [axes, status, feedback, id, weight, hidden, speedup, reference_ms, solution_ms, roofline_score,
    checked_size]
  Verdict: [status, feedback, speedup, speedup_interval, compiled_speedup, reference_ms, solution_ms, reference_spread,
    solution_spread, timing_source, coverage, time_share, flags, profile, hardware, checked_size, checked_shapes,
    max_trials, other_shapes, task_hash, device, gpu, protocol, baseline, dtype, containment_gaps, version,
    reference_passes, solution_passes, roofline_score, workloads, backward, training_mode]
statuses: [correct, incorrect, hack, compile_error, runtime_error, timeout, no_code, unverified, task_error, infra_error]
imports:
  kernelgym: [Grader, Task, UserError, Verdict, apply, load_tasks]
  trainers.search: [Choice, Idea, Node, Tree]
  kernelgym.adapters: [task_dataset]
  kernelgym.adapters.trl: [KernelReward]
  kernelgym.adapters.verl: [compute_score]
  kernelgym.env: [KernelEnv, AgentEnv]
  kernelgym.vector_env: [KernelVectorEnv]
  kernelgym.cli: [main]
  trainers.cli: [train, sft, collect, export]
  trainers.evaluation.cli: [evaluate, optimize, ablate]
  trainers.report.cli: [report]
  rewards.advantages: [Estimator, returns_to_go, grpo, trloo, ESTIMATORS, standardised, turn_advantages]
  rewards.evidence: [OpKind, Launch, Op, Trace, Timing, Binary, Evidence]
  rewards.flow: [Lineage, lineage]
  rewards.hacking: [Rule, RULES, rule, find_hacks, no_kernel, unused_kernel, knockout, nothing_replaced, token_kernel,
    copy_only, untraced_work, library_call, host_compute, changed_inputs, late_work, changed_precision, changed_launches,
    impossible_time, hidden_time]
  rewards.attempt: [Attempt]
  rewards.plugins: [ScoreError, PluginError, call]
  rewards.rejection: [MismatchConfig, ImportanceConfig, ProfilingConfig, mean_log_ratios, mismatch_keeps, vetoed,
    importance_weights, profiling_keep_probability]
  rewards.scores: [FASTER, ScoreConfig, coverage, drkernel, kevin, autotriton, cuda_agent, kernelzero, SCORES, score,
    check_score]
  rewards.section: [Section]
  rewards.shaping: [SpeedBonusConfig, speed_bonuses, regressions]
  rewards.verdict: [TimingSource, Shapes, Status, Flag, ProfileRow, KernelResources, Hardware, OtherShape, Verdict,
    Passes, WorkloadResult]
verifiers_names: [ChatHarness, KernelEnv, KernelTaskset]
scripts: [docs.config_reference, benchmarks.audits, benchmarks.calibrate, benchmarks.cases, benchmarks.compile_tier,
  benchmarks.cpp, benchmarks.gpu_verdicts, benchmarks.honest, benchmarks.latency, benchmarks.loading, benchmarks.mutation,
  benchmarks.pool_load, benchmarks.report, benchmarks.resume, benchmarks.rollouts, benchmarks.soak, benchmarks.trl_step]
