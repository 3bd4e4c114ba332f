#!/usr/bin/env bash
# One node with eight GPUs. From an environment that has KernelGym with its vllm extra:
#   sbatch train.sbatch drkernel-8b run.dir=/shared/runs/drkernel-8b
# The job comes back by itself after its time limit, a preemption or a dead node, and goes on from its last checkpoint.
#SBATCH --job-name=kernelgym
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# An update that is under way must end before the run can save, so leave time for both. Keep this well below --time.
#SBATCH --signal=B:USR1@3600
set -u

kernelgym train "$@" --resume &
trainer=$!
out_of_time=false
trap 'out_of_time=true; kill -TERM "$trainer"' USR1
trap 'kill -TERM "$trainer"' TERM

# A signal ends `wait` early, so wait again until the trainer has saved and gone.
until wait "$trainer"; status=$?; ! kill -0 "$trainer" 2>/dev/null; do :; done
if $out_of_time && [ "$status" -ne 0 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
