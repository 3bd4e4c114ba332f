"""Fit the constants behind `sim`'s estimates, and see how near they come to real GPUs.

    python -m benchmarks.calibrate operators KERNELBENCH [--earlier CHECKOUT] [--write]
    python -m benchmarks.calibrate kernels COLLECTION VERDICTS [--limit N] [--dlblas COLLECTION VERDICTS CHECKOUT]
        [--store FILE] [--write]

`operators` fits on the odd-numbered tasks of Levels 1 and 2 in a KernelBench checkout, against its published H100
times with and without `torch.compile`. `--earlier` is a checkout at 21fbe5a, whose tasks are small and were timed on
more GPUs. The host's cost of a launch is fitted on its odd-numbered tasks. The report is on even-numbered tasks.

`kernels` fits on the measured kernels of `benchmarks.gpu_verdicts`, and reports by cross-validation over tasks.
COLLECTION is LLMKernel, and `--dlblas` adds the other collection, with the checkout of KernelBench that has its tasks.
`--store` keeps each kernel's trace, so that fitting again compiles nothing. Delete it when the counts change.

`--write` stores the result in data/efficiencies.yaml.
"""

import argparse
from pathlib import Path

import yaml

from benchmarks import calibrate_kernels, calibrate_operators
from benchmarks.common import positive
from kernelgym.files import DATA

HEADER = "# Written by `python -m benchmarks.calibrate`. kernelgym/devices/estimate.py says what each figure means.\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    operators, kernels = commands.add_parser("operators"), commands.add_parser("kernels")
    operators.add_argument("kernelbench", type=Path)
    operators.add_argument("--earlier", type=Path, metavar="CHECKOUT", help="KernelBench at 21fbe5a")
    operators.set_defaults(run=lambda args: calibrate_operators.calibrate(args.kernelbench, args.earlier))
    kernels.add_argument("collection", type=Path)
    kernels.add_argument("verdicts", type=Path)
    kernels.add_argument("--limit", type=positive, metavar="N", help="use only N of its kernels, spread over the list")
    kernels.add_argument("--dlblas", type=Path, nargs=3, metavar=("COLLECTION", "VERDICTS", "CHECKOUT"))
    kernels.add_argument("--store", type=Path, metavar="FILE", help="keep the traces here, and resume from them")
    kernels.set_defaults(
        run=lambda args: calibrate_kernels.calibrate(
            (args.collection, args.verdicts), args.limit, args.dlblas, args.store
        )
    )
    for command in operators, kernels:
        command.add_argument("--write", action="store_true", help="store the fit")
    args = parser.parse_args()
    result = args.run(args)
    if args.write:
        text = yaml.safe_dump(vars(result), default_flow_style=None, sort_keys=False)
        (DATA / "efficiencies.yaml").write_text(HEADER + text)


if __name__ == "__main__":
    main()
