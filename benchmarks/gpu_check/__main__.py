"""Run every check that needs one GPU but no Ray, vLLM or network. Exit 1 if a part fails, and 2 on bad input.

    python -m benchmarks.gpu_check --kernelbench CHECKOUT    # everything: 28 minutes, and 90 s for each extra language
    python -m benchmarks.gpu_check --parts doctor cases
    python -m benchmarks.gpu_check --join FIRST.json SECOND.json
    python -m benchmarks.gpu_check --device sim              # the short form, with no GPU

docs/gpu-check.md says what each part does, and what it takes to pass.
"""

import argparse
import signal
import sys
import tempfile
from datetime import datetime
from pathlib import Path

from benchmarks.gpu_check import wheels
from benchmarks.gpu_check.harness import LOG_FILE, REPORT_FILE, Harness
from benchmarks.gpu_check.parts import PARTS, SWITCHES, Settings
from benchmarks.gpu_check.report import InputError, Report, join, load
from benchmarks.gpu_check.table import print_report


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    names = [part.name for part in PARTS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("cuda", "sim"), default="cuda", help="default: cuda")
    parser.add_argument("--parts", nargs="+", choices=names, default=names, metavar="PART", help=", ".join(names))
    parser.add_argument("--kernelbench", type=Path, metavar="CHECKOUT", help="without one, that part is skipped")
    parser.add_argument(
        "--switches", nargs="+", choices=SWITCHES, default=[], metavar="KEY=VALUE", help=", ".join(SWITCHES)
    )
    parser.add_argument("--wheels", type=Path, default=wheels.FOLDER, metavar="FOLDER", help="used if it exists")
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="default: a new folder in runs/")
    parser.add_argument("--join", nargs="+", type=Path, metavar="FILE", help="join these reports, and run nothing")
    return parser.parse_args(arguments)


def _new_folder(out: Path | None) -> Path:
    out = out or Path("runs", f"gpu-check-{datetime.now():%Y%m%d-%H%M%S}")
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create the folder {out}: {error.strerror}.") from None
    if (out / REPORT_FILE).exists():
        raise InputError(f"{out / REPORT_FILE} exists, and is never overwritten. Choose another folder.")
    return out


def _run(args: argparse.Namespace) -> tuple[Report, Path]:
    if args.join:
        report = join([load(path) for path in args.join])
        report.save((out := _new_folder(args.out)) / REPORT_FILE)
        return report, out
    if args.kernelbench and not args.kernelbench.is_dir():
        raise InputError(f"There is no checkout of KernelBench at {args.kernelbench}.")
    settings = Settings(args.device, args.kernelbench and str(args.kernelbench.resolve()), sorted(set(args.switches)))
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
        site = Path(folder, "site-packages")  # a runner's sandbox lets it read folders of this name
        wheels.unpack(args.wheels, site)
        if lacking := wheels.missing_packages(site):
            print(f"This Python lacks {', '.join(lacking)}. docs/gpu-check.md says what to bring.", file=sys.stderr)
        harness = Harness(settings, out := _new_folder(args.out), site)
        harness.run([part for part in PARTS if part.name in args.parts])
    return harness.report, out


def main(arguments: list[str] | None = None) -> int:
    try:
        report, out = _run(_parse(arguments))
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    print_report(report)
    print(f"Wrote {out / REPORT_FILE}" + f" and {LOG_FILE} beside it" * (out / LOG_FILE).exists())
    return 1 if report.failed else 0


if __name__ == "__main__":
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:  # so that the running part is ended too
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    sys.exit(main())
