#!/usr/bin/env bash
# Four nodes with eight GPUs each. From an environment that has KernelGym with its vllm extra, on a shared file system:
#   sbatch multi-node.sbatch cluster/drkernel-14b-32gpus run.dir=/shared/runs/drkernel-14b
# The job comes back by itself after its time limit, a preemption or a dead node, and goes on from its last checkpoint.
#SBATCH --job-name=kernelgym
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# An update that is under way must end before the run can save, so leave time for both.
#SBATCH --signal=B:USR1@3600
set -u

# Ray runs whatever it is sent, so it needs a token. The nodes read it from the home folder that they share.
ray get-auth-token --generate >/dev/null || exit

# This script runs on the first node, which becomes the head.
mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
nodes=()
for host in "${hosts[@]}"; do
    read -r ip _ < <(getent ahostsv4 "$host")
    if [ "$host" = "${hosts[0]}" ]; then address="$ip:6379" place=--head; else place="--address=$address"; fi
    srun --nodes=1 --ntasks=1 --nodelist="$host" --cpus-per-task="$SLURM_CPUS_ON_NODE" \
        kernelgym node "$place" --node-ip-address="$ip" &
    nodes+=($!)
    until ray health-check --address "$address" 2>/dev/null; do
        kill -0 "${nodes[0]}" || exit
        sleep 2
    done
done
trap 'kill "${nodes[@]}"' EXIT

kernelgym train "$@" "pool.address=$address" --resume &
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
