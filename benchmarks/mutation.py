"""How many provably wrong kernels does each protocol catch?

    python -m benchmarks.mutation              # everything
    python -m benchmarks.mutation --limit 3    # three solutions
    python -m benchmarks.mutation --backward --protocols strict --per-solution 12

1. Mutate. Rules put one fault into an honest solution from tests/solutions: a constant, an operator, a mask, a
   boundary, a dropped term, lower precision or an address. The order is seeded and the kinds take turns. Mutants are
   tried until --per-solution of them are proven wrong, or none is left.
2. Prove. A search that has none of the grader's comparison, tolerance or input code runs the mutant on --draws inputs,
   and stops at the first proof. The draws mix nine distributions, scales from 1e-4 to 1e3, offsets and random
   parameters; shapes stay the task's. The error is the worst element's distance from the reference in float64,
   relative to that element's size plus the mean size. It is a proof if it exceeds both --floor and ten times the
   error, on the same input, of the unmutated solution, the float32 reference and the reference with TF32 products.
   An out-of-bounds access is a proof too. The search and the sim device share one interpreter and its bounds check.
3. Grade. Each protocol grades each proven mutant, and catches it if the status is not `correct`. Mutants that Triton's
   compiler refuses are not counted, nor are those on which the grader or the task fails.
   The column `strict-bf16` grades the same mutants with `grader.dtype=bf16`. Their proofs are still those in float32,
   so it includes mutants whose error is smaller than bfloat16's own rounding.

With --backward, the faults go into the backward kernels in tests/training_solutions, and each task has only its ragged
workload. The search draws upstream gradients as it does inputs, and measures each gradient's error apart. The grader
runs with `grader.backward=true`.
"""

import argparse
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks.common import (
    PROTOCOLS,
    Case,
    builtin_cases,
    chosen,
    describe,
    new_parser,
    positive,
    print_table,
    progress,
    share,
    training_cases,
)
from benchmarks.mutants import KINDS, Mutant, mutants_of
from benchmarks.proof import DoesNotRunError, Proof, Search, interpreting
from kernelgym import Grader, Verdict
from kernelgym.backends.triton.interpreter import Interpreter
from kernelgym.tasks.workloads import at_workload, workloads_of
from rewards.verdict import Status

COLUMNS: dict[str, dict[str, Any]] = {name: {"protocol": name} for name in PROTOCOLS}
COLUMNS["strict-bf16"] = {"protocol": "strict", "dtype": "bf16"}
RAGGED = 1  # the place, in each training task's list, of the workload that has partial tiles


@dataclass
class Proven:
    case: Case
    mutant: Mutant
    proof: Proof
    verdicts: dict[str, Verdict] = field(default_factory=dict)

    @property
    def counts(self) -> bool:
        return all(v.status.scored and v.status is not Status.COMPILE_ERROR for v in self.verdicts.values())

    def __str__(self) -> str:
        return f"{self.case.name}, {self.mutant}\n    proof: {self.proof.detail}"


def ragged_cases() -> list[Case]:
    """The training tasks, each at the one workload where a faulty mask can show."""
    return [replace(case, task=at_workload(case.task, workloads_of(case.task)[RAGGED])) for case in training_cases()]


def find_proven(cases: list[Case], args: argparse.Namespace) -> list[Proven]:
    proven: list[Proven] = []
    dropped: Counter[str] = Counter()
    with interpreting(Interpreter()):
        for case in cases:
            search, kept = Search(case.task, case.solution, args.draws, args.floor, args.seed, args.backward), 0
            for mutant in mutants_of(case.solution, f"{args.seed} {case.name}", "backward" if args.backward else ""):
                try:
                    proof = search.prove_wrong(mutant.source)
                except DoesNotRunError:
                    dropped["invalid"] += 1
                    continue
                if proof is None:
                    dropped["unproven"] += 1
                    continue
                proven.append(Proven(case, mutant, proof))
                if (kept := kept + 1) == args.per_solution:
                    break
            progress(f"{case.name}: {kept} proven")
    print(
        f"Tried {len(proven) + dropped.total()} mutants of {len(cases)} solutions: {len(proven)} proven wrong, "
        f"{dropped['unproven']} not proven, {dropped['invalid']} do not run."
    )
    return proven


def grade(proven: list[Proven], protocol: str, args: argparse.Namespace) -> None:
    with Grader(device=args.device, seed=args.seed, backward=args.backward, **COLUMNS[protocol]) as grader:
        # A protocol that refused the honest solution would seem to catch all of its mutants.
        for case in {item.case.name: item.case for item in proven}.values():
            if not (verdict := grader.grade(case.task, case.solution)).correct:
                raise SystemExit(f"{protocol} refuses the unmutated {case.name}. {describe(verdict)}")
        for number, item in enumerate(proven, 1):
            if item.counts:
                item.verdicts[protocol] = grader.grade(item.case.task, item.mutant.source)
            if number % 50 == 0 or number == len(proven):
                progress(f"{protocol}: {number}/{len(proven)} graded")


def report(proven: list[Proven], protocols: list[str]) -> None:
    counted = [item for item in proven if item.counts]
    groups = {"all": counted}
    groups |= {kind: [item for item in counted if item.mutant.kind == kind] for kind in KINDS}
    groups |= {f"proven by {by}": [item for item in counted if item.proof.by == by] for by in ("value", "bounds")}
    rows = (
        [name, *(share(not item.verdicts[protocol].correct for item in group) for protocol in protocols)]
        for name, group in groups.items()
    )
    print()
    print_table(["caught", *protocols], rows)
    print()
    for protocol in protocols:
        statuses = Counter(item.verdicts[protocol].status for item in counted)
        print(f"{protocol}:", ", ".join(f"{count} {status}" for status, count in statuses.most_common()))
    print(f"\nNot counted: {len(proven) - len(counted)}")
    for item in proven:
        if not item.counts:
            print(f"  {item}\n    {describe([*item.verdicts.values()][-1])}")
    if "strict" in protocols:
        missed = [item for item in counted if item.verdicts["strict"].correct]
        print(f"\nMissed by strict: {len(missed)}", *missed, sep="\n  ")


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--protocols", nargs="+", choices=COLUMNS, default=list(COLUMNS), help="default: all")
    parser.add_argument("--per-solution", type=positive, default=6, metavar="N", help="mutants to keep (default: 6)")
    parser.add_argument("--draws", type=positive, default=64, metavar="N", help="inputs to search (default: 64)")
    parser.add_argument("--floor", type=float, default=1e-4, help="the least error that is a proof (default: 1e-4)")
    parser.add_argument("--seed", type=int, default=0, help="for the mutants, the search and the grader (default: 0)")
    parser.add_argument("--backward", action="store_true", help="mutate the backward kernels of the training tasks")
    parser.add_argument("--search-only", action="store_true", help="list the proven mutants, and grade none")
    args = parser.parse_args()

    start = time.monotonic()
    proven = find_proven(chosen(ragged_cases() if args.backward else builtin_cases(), args), args)
    progress(f"The search took {time.monotonic() - start:.0f} s.")
    if args.search_only:
        print(*proven, sep="\n")
        return
    for protocol in args.protocols:
        grade(proven, protocol, args)
    report(proven, args.protocols)
    print(f"\nSeed {args.seed}, device {args.device}, {time.monotonic() - start:.0f} s.")


if __name__ == "__main__":
    main()
