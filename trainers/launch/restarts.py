"""Starting a run again from its last checkpoint, after a rank or its node is lost."""

import gc
import logging
from collections.abc import Callable
from dataclasses import replace

from kernelgym.errors import InfraError
from trainers.cluster.machines import Machines
from trainers.hf import release_gpu_memory
from trainers.launch.plan import Plan
from trainers.learner.ranks import RanksLostError
from trainers.rl.weight_sync import NoDirectTransferError
from trainers.run.checkpoints import Checkpoints
from trainers.run.concurrency import Result

log = logging.getLogger(__name__)


def with_restarts(stages: Callable[[Plan], Result], plan: Plan, machines: Machines) -> Result:
    """Run `stages`, and after a loss resume them as `--resume` would. The pool and the reserved machines stay."""
    restarts, most = 0, plan.config.train.max_restarts
    while True:
        try:
            return stages(plan)
        except NoDirectTransferError as error:
            log.warning("%s\nThe weights go by disk instead, which policy.vllm.sync=disk does at once.", error)
            machines.gpus = replace(machines.gpus, sync="disk")
        except RanksLostError as error:
            if restarts == most:
                raise InfraError(f"{error}\nNo restart is left (train.max_restarts). Go on with --resume.") from None
            restarts += 1
            log.warning("%s\nStarting again from the last checkpoint: restart %d of %d.", error, restarts, most)
        gc.collect()  # the error's traceback kept a rank in this process alive
        release_gpu_memory()
        cold = plan.needs_cold_start and not Checkpoints(plan.folder).steps()
        plan = replace(plan, resumed=True, needs_cold_start=cold)
