"""The mutation benchmark's search, on backward kernels."""

from benchmarks.mutants import mutants_of
from benchmarks.mutation import ragged_cases
from benchmarks.proof import Search, interpreting
from kernelgym.backends.triton.interpreter import Interpreter

CASE = next(case for case in ragged_cases() if case.name == "rms_norm")


def test_only_backward_functions_are_mutated():
    forward, _ = CASE.solution.split("def backward_kernel")
    mutants = mutants_of(CASE.solution, "0", "backward")
    assert mutants and all(mutant.source.startswith(forward) for mutant in mutants)


def test_a_wrong_gradient_is_proven_and_a_rewrite_is_not():
    with interpreting(Interpreter()):
        search = Search(CASE.task, CASE.solution, draws=4, floor=1e-4, seed=0, backward=True)
        assert search.prove_wrong(CASE.solution.replace("dy * normed", "normed * dy")) is None
        for right, wrong in ("dy * normed", "dy * x"), ("normed * along", "normed * along * 0.9"):
            assert search.prove_wrong(CASE.solution.replace(right, wrong)).by == "value"
