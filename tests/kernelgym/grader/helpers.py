"""What the tests of measured timing share."""

# An expression for a solution's code, which is true only in a timed call.
TIMED = "not x.is_meta and not torch._C._len_torch_dispatch_stack()"


def trials_of(grader, task):
    return grader.worker.executor.prepare(task).trial_sets[0]
