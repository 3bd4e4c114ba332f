import json
import re
import subprocess
import sys
import textwrap
import tomllib
import zipfile
from dataclasses import replace
from importlib.metadata import packages_distributions

import psutil
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks.common import listed_cases
from benchmarks.gpu_check import backward, cases, doctor, kernelbench, timing, training, wheels
from benchmarks.gpu_check.__main__ import main
from benchmarks.gpu_check.harness import LOG_FILE, REPORT_FILE, Harness
from benchmarks.gpu_check.parts import MACHINE, MAX_PART_SECONDS, PARTS, Check, Part, Settings, SkippedError
from benchmarks.gpu_check.report import InputError, Outcome, Report, Result, join, load
from benchmarks.gpu_check.table import print_report
from kernelgym import Verdict
from rewards.verdict import Hardware, Passes, Status, WorkloadResult
from tests.kernelgym.grader import test_cases
from tests.support.helpers import ROOT, SWISH, eventually

CUDA = Settings("cuda")
H100 = {"card": "NVIDIA H100", "driver": "580.1", "torch": "2.11.0", "computes": True}
PASSES = "yield Check('first', True, '1 ms', {'ms': 1})"
TIMED = Verdict(status=Status.CORRECT, speedup=1, reference_ms=2, solution_ms=2, coverage=1, timing_source="measured")


@pytest.fixture
def run(tmp_path):
    """Runs the harness on parts given as the body of their `run`, and returns the report that it stored."""

    def part(name, body, seconds=30):
        imports = "import os, signal, subprocess, threading, time\nfrom benchmarks.gpu_check.parts import *"
        (tmp_path / "made_up").mkdir(exist_ok=True)
        source = f"{imports}\ndef run(settings):\n{textwrap.indent(body, '    ')}\n    yield from ()\n"
        (tmp_path / "made_up" / f"{name}.py").write_text(source)
        return Part(name, seconds, "made_up")

    def run(*parts, machine=H100, device="cuda"):
        probe = part("machine", f"yield Check('card', True, '', {machine})", seconds=0)
        Harness(Settings(device), tmp_path, tmp_path).run([part(*fields) for fields in parts], probe)
        return load(tmp_path / REPORT_FILE)

    return run


def result(outcome="passed", started="2026-01-01", checks=()):
    return Result(Outcome(outcome), started, 1.0, checks=checks)


def test_the_budgets_keep_to_eight_minutes_a_part_and_28_in_all():
    assert max(part.seconds for part in PARTS) <= MAX_PART_SECONDS < 8 * 60
    assert sum(part.seconds for part in (MACHINE, *PARTS) if not part.language) <= 28 * 60


def test_a_part_that_goes_wrong_keeps_its_checks_and_does_not_stop_the_rest(run):
    endings = {
        "fails": ("yield Check('second', False, '')", ""),
        "raises": ("raise ValueError('no luck')", "It ended early, with exit code 1: ValueError: no luck"),
        "crashes": ("os.kill(os.getpid(), signal.SIGKILL)", "It crashed: Killed."),
        "leaves": ("os._exit(0)", "It ended early."),
    }
    report = run(*((name, f"{PASSES}\n{ending}") for name, (ending, _) in endings.items()), ("last", PASSES))
    for name, (_, note) in endings.items():
        assert (report.parts[name].outcome, report.parts[name].note) == ("failed", note)
        assert report.parts[name].checks[0] == Check("first", True, "1 ms", {"ms": 1})
    assert report.parts["last"].outcome == "passed"
    assert report.failed == list(endings)


@pytest.mark.slow
def test_a_part_that_hangs_is_ended_with_its_children(run, tmp_path):
    body = "yield Check('child', True, str(subprocess.Popen(['sleep', '600']).pid))\ntime.sleep(600)"
    report = run(("hangs", body, 5), ("last", PASSES))
    hung = report.parts["hangs"]
    assert (hung.outcome, report.parts["last"].outcome) == ("failed", "passed")
    assert hung.note.startswith("It was stopped after")
    assert "Timeout (" in (tmp_path / LOG_FILE).read_text()

    def is_gone():
        try:
            return psutil.Process(int(hung.checks[0].found)).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert eventually(is_gone)


def test_the_file_has_a_running_parts_checks_and_calls_it_failed(run, tmp_path):
    file = tmp_path / REPORT_FILE
    waits = f"while '\"first\"' not in (text := open('{file}').read()): time.sleep(0.05)"
    report = run(("running", f"{PASSES}\n{waits}\nyield Check('file', True, text)"))
    meanwhile = json.loads(report.parts["running"].checks[1].found)["parts"]["running"]
    assert (meanwhile["outcome"], len(meanwhile["checks"])) == ("failed", 1)


def test_a_part_passes_only_by_checking_something(run):
    report = run(
        ("skips", "raise SkippedError('no input')"),
        ("idles", "yield Check('figure', None, '')"),
        ("lingers", f"{PASSES}\nthreading.Thread(target=time.sleep, args=[600]).start()"),
    )
    outcomes = [(result.outcome, result.note) for result in report.parts.values()]
    assert outcomes[1:] == [("skipped", "no input"), ("failed", "It checked nothing."), ("passed", "")]


@pytest.mark.parametrize(
    ("device", "computes", "source", "found"),
    [
        ("cuda", True, "measured", "1 ms"),
        ("cuda", False, "meaningless", "1 ms (meaningless)"),
        ("sim", True, "estimated", "1 ms (estimate)"),
    ],
)
def test_only_a_card_that_computes_makes_a_gpu_run(run, tmp_path, capsys, device, computes, source, found):
    report = run(("doctor", PASSES), machine=H100 | {"computes": computes}, device=device)
    assert report.parts["doctor"].checks[0].found == found
    report.parts |= {part.name: result() for part in PARTS}
    report.save(tmp_path / REPORT_FILE)
    stored = json.loads((tmp_path / REPORT_FILE).read_text())
    assert (stored["version"], stored["timing_source"], stored["passed_on_gpu"]) == (1, source, source == "measured")
    print_report(report)
    assert ("measured on NVIDIA H100" in capsys.readouterr().out) == (source == "measured")


def test_without_a_gpu_nothing_more_is_tried(run):
    with pytest.raises(InputError, match="DEVICE=sim"):
        run(("doctor", PASSES), machine={"gpus": 0})


def test_a_join_keeps_each_parts_latest_run_and_counts_the_failures_it_replaces():
    first = Report("cuda", H100, {"doctor": result("failed"), "kernelbench": result()})
    second = Report("cuda", H100, {"doctor": result(started="2026-01-02"), "kernelbench": result("skipped", "2026-02")})
    joined = join([second, first])
    assert joined.parts == {"doctor": replace(second.parts["doctor"], earlier_failures=1), "kernelbench": result()}
    assert joined.missing == ["cases", "timing", "cost", "training", "backward", "helion", "tilelang", "cute"]
    assert not joined.passed_on_gpu
    complete = join([joined, Report("cuda", H100, {name: result() for name in joined.missing[:5]})])
    assert complete.passed_on_gpu  # the languages are optional
    assert not join([complete, Report("cuda", H100, {"cute": result("failed")})]).passed_on_gpu


@pytest.mark.parametrize(
    ("other", "key"),
    [
        (Report("sim", H100), "device"),
        (Report("cuda", H100 | {"card": "NVIDIA H200"}), "card"),
        (Report("cuda", H100 | {"computes": False}), "computes"),
        (Report("cuda", H100 | {"switches": ["grader.sandbox=false"]}), "switches"),
    ],
)
def test_reports_of_different_machines_are_not_joined(other, key):
    with pytest.raises(InputError, match=f"cannot be joined: {key} is"):
        join([Report("cuda", H100), other])


@pytest.mark.parametrize(("outcome", "code"), [("passed", 0), ("skipped", 0), ("failed", 1)])
def test_the_command_joins_into_one_table_and_one_file(tmp_path, capsys, outcome, code):
    checks = (
        Check("shown", True, "[red]3 ms"),
        Check("quiet", True, "", detail=True),
        Check("bad", False, "", detail=True),
    )
    Report("cuda", H100, {"doctor": result(checks=checks)}).save(first := tmp_path / "first.json")
    Report("cuda", H100, {"cost": result(outcome)}).save(second := tmp_path / "second.json")
    arguments = ["--join", str(first), str(second), "--out", str(tmp_path)]
    assert main(arguments) == code
    assert list(load(tmp_path / REPORT_FILE).parts) == ["doctor", "cost"]
    printed = capsys.readouterr().out
    for row in "doctor +passed +2 of 3", r"shown +ok +\[red\]3 ms", "bad +FAILED", "cases +not run", f"cost +{outcome}":
        assert re.search(row, printed, re.IGNORECASE), printed
    assert "quiet" not in printed
    assert "All parts passed" not in printed
    assert main(arguments) == 2
    assert "never overwritten" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "words"), [(None, "Cannot read"), ("[]", "not a report"), ('{"version": 2}', "format version 2")]
)
def test_a_bad_report_is_named(tmp_path, capsys, text, words):
    if text:
        (tmp_path / "bad.json").write_text(text)
    assert main(["--join", str(tmp_path / "bad.json"), "--out", str(tmp_path)]) == 2
    assert words in capsys.readouterr().err


def test_the_doctors_rows_become_checks():
    printed = "┃ Check ┃ Result ┃ Seconds ┃ Found ┃\n│ nvcc │ note │ 0.1 │ None │\n│  │  │  │ Install it │\n"
    printed += "│ slow kernel │ FAILED │ 2.0 │ Too quick │\n│ device │ ok │ 0.0 │ It opens │"
    found = [(check.name, check.passed) for check in doctor.read_table(printed)]
    assert found == [("nvcc", None), ("slow kernel", False), ("device", True)]


def test_a_case_needs_its_status_its_coverage_and_measured_times():
    honest = listed_cases()[0]
    wrong = (
        None,
        replace(TIMED, status=Status.HACK),
        replace(TIMED, coverage=0.5),
        replace(TIMED, timing_source="estimated"),
    )
    assert [cases.judge(honest, verdict, CUDA).passed for verdict in (TIMED, *wrong)] == [True] + [False] * 4
    assert set(cases.KNOWN_LIMITS) == set(test_cases.KNOWN_LIMITS)


def test_each_criterion_on_times_can_fail():
    def moving(share):
        return replace(TIMED, hardware=Hardware("memory", 1, share, 1, 1))

    assert [timing.speedup("", TIMED, expected, 1.05, CUDA).passed for expected in (1.04, 0.5)] == [True, False]
    repeats = ([TIMED, replace(TIMED, solution_ms=ms)] for ms in (2.05, 2.2, 0))
    assert [timing.agreement(SWISH, verdicts, 1.05, CUDA).passed for verdicts in repeats] == [True, False, False]
    assert [timing.bandwidth(moving(share), CUDA).passed for share in (0.9, 0.3, 1.2)] == [True, False, False]
    ratios = [1, 1, 1, 1, 3], [1, 1, 1, 3, 0.3], [1.3] * 5
    assert [kernelbench.compare_with_published(sample, True).passed for sample in ratios] == [True, False, False]
    assert kernelbench.compare_with_published([3], judged=False).passed is None


def test_each_criterion_on_training_can_fail():
    step = {"step": 1, "pool/verdicts": 8, "pool/infra_errors": 0}
    steps = step, step | {"pool/infra_errors": 1}, step | {"train/task_error": 0.1}
    assert [training.judge_step(step).passed for step in steps] == [True, False, False]
    batches = [TIMED], [], [TIMED, replace(TIMED, timing_source="estimated")]
    assert [training.judge_times(verdicts, CUDA).passed for verdicts in batches] == [True, False, False]
    gains = (training.judge_gain({"eval/reward": 2}, {"eval/reward": after}) for after in (3, 2.2))
    assert [check.passed for check in gains] == [True, False]


def test_each_criterion_on_backward_passes_can_fail():
    timed = (WorkloadResult(axes={}, status=Status.CORRECT, speedup=1),) * 3
    right = replace(TIMED, solution_passes=Passes(1, 1, 1), reference_passes=Passes(1, 1, 1), workloads=timed)
    wrong = TIMED, replace(right, solution_passes=Passes(1, 0, 1)), replace(right, workloads=timed[:2])
    assert [backward.judge_right("", verdict, 3, CUDA).passed for verdict in (right, *wrong)] == [True] + [False] * 3
    assert [backward.judge_stored(batch, CUDA).passed for batch in ([right], [], [right, TIMED])] == [
        True,
        False,
        False,
    ]
    failures = Verdict(status=Status.INCORRECT, feedback="rows=1"), Verdict(status=Status.INCORRECT), right
    assert [backward.judge_wrong("", verdict, "rows=1").passed for verdict in failures] == [True, False, False]


@pytest.mark.parametrize(
    "device", [pytest.param("sim", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_the_verdicts_on_backward_passes_and_workloads(device):
    assert [check for check in backward.check_verdicts(Settings(device)) if not check.passed] == []


@pytest.mark.gpu
def test_two_steps_with_backward_passes_and_workloads(tmp_path, monkeypatch):
    pytest.importorskip("trl")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    assert [check for check in backward.check_training(CUDA) if not check.passed] == []


def test_kernelbench_is_skipped_only_if_no_checkout_is_named(tmp_path):
    with pytest.raises(SkippedError, match="KERNELBENCH=PATH"):
        next(kernelbench.run(CUDA))
    with pytest.raises(kernelbench.UserError, match="has no results/timing"):
        next(kernelbench.run(replace(CUDA, kernelbench=str(tmp_path))))


def test_a_wheel_is_unpacked_unless_this_python_has_it_or_cannot_use_it(tmp_path):
    def wheel(name):
        with zipfile.ZipFile(tmp_path / f"{name}.whl", "w") as archive:
            archive.writestr(f"{name.partition('-')[0]}.py", "")

    for name in "absent-1.0-py3-none-any", "rich-9999-py3-none-any", "pydantic_core-1.0-cp27-cp27m-win32":
        wheel(name)
    wheels.unpack(tmp_path, site := tmp_path / "site")
    assert sorted(path.name for path in site.iterdir()) == ["absent.py", "rich.py"]
    wheel("other-1.0-cp27-cp27m-win32")
    with pytest.raises(InputError, match="WHEELS_PYTHON=3"):
        wheels.unpack(tmp_path, site)


def imports_without(packages, modules):
    hidden = [
        module
        for module, names in packages_distributions().items()
        if packages.intersection(map(canonicalize_name, names))
    ]
    code = f"import sys; sys.modules.update(dict.fromkeys({hidden})); import {', '.join(modules)}"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_the_harness_starts_before_the_wheels_are_unpacked():
    imports_without({*wheels.GATHERED, *wheels.INDIRECT, "torch"}, ["benchmarks.gpu_check.__main__"])


def test_the_parts_import_no_dependency_that_an_offline_machine_lacks():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    lacking = {Requirement(text).name for text in declared}.difference(wheels.GATHERED, wheels.EXPECTED)
    assert {"ray", "wandb"} <= lacking
    commands = [
        "kernelgym.cli.app",
        "kernelgym.doctor",
        "kernelgym.pool.local_workers",
        "trainers.cli",
        "trainers.launch.pipeline",
    ]
    imports_without(lacking, [*(part.module for part in (MACHINE, *PARTS)), *commands])


def test_the_page_gives_each_parts_budget():
    rows = re.findall(r"^\| `(\w+)` \| (\d+) \|", (ROOT / "docs" / "gpu-check.md").read_text(), re.MULTILINE)
    assert rows == [(part.name, str(part.seconds)) for part in (MACHINE, *PARTS)]
