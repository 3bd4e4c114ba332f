#!/usr/bin/env bash
# Four nodes with eight GPUs each. From an environment that has KernelGym with its vllm extra, on a shared file system:
#   sbatch configs/cluster/multi-node.sbatch cluster/drkernel-14b-32gpus run.dir=/shared/runs/drkernel-14b
# Before its time limit the job saves, and is requeued. After a preemption or a dead machine there is no time to save, so
# it goes on from its last checkpoint. All traffic uses the network of HEAD_IP: set that if there are several.
#SBATCH --job-name=kernelgym
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# An update that is under way must end before the run can save, so leave time for both. Keep this well below --time.
#SBATCH --signal=B:USR1@3600
set -u
export RAY_TMPDIR=/tmp  # Ray's sockets need a short path on each machine's own disk

# Ray runs whatever it is sent, so it needs a token. The nodes read it from the home folder that they share.
ray get-auth-token --generate >/dev/null || exit

# Runs a node on a host, and starts it again, up to three times, if it ends.
keep_node() {
    trap 'kill $!; exit' TERM
    for _ in 1 2 3 4; do
        srun --nodes=1 --ntasks=1 --nodelist="$1" --cpus-per-task="$SLURM_CPUS_ON_NODE" \
            --gpus-per-node="$SLURM_GPUS_PER_NODE" kernelgym node "${@:2}" &
        wait $!
    done
}

# This script runs on the first host, which becomes the head. The other nodes and the driver wait for it.
read -r head_ip _ <<< "${HEAD_IP:-$(hostname -I)}"
port=$((6379 + SLURM_JOB_ID % 1000))
mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
keep_node "${hosts[0]}" --head --node-ip-address="$head_ip" --port="$port" &
nodes=($!)
for host in "${hosts[@]:1}"; do
    keep_node "$host" --address="$head_ip:$port" &
    nodes+=($!)
done
trap 'kill "${nodes[@]}"' EXIT

kernelgym train "$@" "pool.address=$head_ip:$port" --resume &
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
