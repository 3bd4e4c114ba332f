"""Each task runs in a process of its own, under limits, and can change nothing outside it."""

import os
import socket

import psutil
import pytest
import torch
from pydantic import ValidationError

from kernelgym import UserError
from kernelgym.config import GradingConfig, validate
from kernelgym.devices.sim import Sim
from kernelgym.grader.isolation.wire import Borrow
from kernelgym.grader.messages import ProbeFailure
from kernelgym.pool.pool import Pool
from kernelgym.runner.fork_client import ForkServer
from tests.support.helpers import HONEST, SWISH, WRONG, eventually, solution, task


def recording(file, preamble=""):
    """A task that adds its process's id to `file` whenever it is loaded."""
    return task(preamble=f"import os\nprint(os.getpid(), file=open({str(file)!r}, 'a'), flush=True)\n{preamble}")


def processes(file):
    return [int(pid) for pid in dict.fromkeys(file.read_text().split())]


@pytest.mark.parametrize(
    "change",
    [
        "torch.sigmoid = torch.relu",
        "torch.Tensor.__mul__ = torch.Tensor.__add__",
        "torch.nn.modules.module.register_module_forward_hook(lambda module, inputs, out: out + 1)",
        "import builtins, os; builtins.abs = None; os.environ['CHANGED'] = '1'; os.chdir('/')",
        "torch.set_default_dtype(torch.float64); torch.use_deterministic_algorithms(True)",
    ],
)
def test_a_task_changes_neither_another_task_nor_the_caller(isolated, change):
    def state():
        return torch.sigmoid, torch.get_default_dtype(), os.getcwd(), "CHANGED" in os.environ  # noqa: PTH109

    grader, before = isolated(cache=False), state()
    first = grader.grade(SWISH, HONEST)
    grader.grade(task(preamble=change), HONEST)
    assert (first.status, grader.grade(SWISH, HONEST), state()) == ("correct", first, before)
    assert grader.grade(task(inputs="torch.randn(21, 50)"), HONEST).correct


def test_a_tasks_defaults_hold_for_its_solutions(isolated):
    defaults = "torch.set_default_dtype(torch.float16); torch.set_default_device('cuda')"
    verdict = isolated().grade(
        task(preamble=defaults),
        solution("x = x.to(tl.float32); y = x * tl.sigmoid(x)", before="out = torch.empty(x.shape)"),
    )
    assert verdict.correct, verdict.feedback


@pytest.mark.parametrize(
    ("broken", "words"),
    [
        (task("os._exit(0)", preamble="import os"), "exited with code 0 in forward"),
        (task(preamble="import os; os.abort()"), "crashed (Aborted) in loading it"),
        (task(inputs="os.kill(os.getpid(), 9)", preamble="import os"), "crashed (Killed) in get_inputs"),
        (task("raise KeyboardInterrupt"), "KeyboardInterrupt"),
        (task("raise ValueError('\\ud800')"), "ValueError"),
        (task("while True: pass"), "forward took more than 3 seconds (grader.task_timeout)"),
        (task(preamble="import time; hoard = [b'x' * 2**26 for _ in range(24)]; time.sleep(60)"), "more than 1 GB"),
    ],
    ids=["exit", "abort", "kill", "interrupt", "surrogate", "hang", "memory"],
)
def test_a_task_that_ends_its_process_or_passes_a_limit_is_unusable(isolated, broken, words):
    grader = isolated(task_timeout=3 if "seconds" in words else None, task_memory_gb=1)
    verdict = grader.grade(broken, HONEST)
    assert (verdict.status, words in verdict.feedback) == ("task_error", True), verdict.feedback
    assert Pool([grader.worker]).submit(broken, WRONG).result() == verdict
    audit = Pool([grader.worker]).audit(broken).result()
    assert (audit.usable, audit.failed) == (False, False)
    assert words in audit.problems[0]
    assert grader.grade(SWISH, "").status == "no_code"


def test_a_task_that_ends_its_process_does_so_only_once(isolated, tmp_path):
    grader, fatal = isolated(), recording(tmp_path / "pids", "os._exit(3)")
    assert [grader.grade(fatal, code).status for code in (HONEST, WRONG)] == ["task_error"] * 2
    assert len(processes(tmp_path / "pids")) == 1


def test_a_broken_device_does_not_make_a_task_unusable(isolated, monkeypatch):
    grader, fatal = isolated(), task(preamble="import os; os.abort()")
    with monkeypatch.context() as patch:
        patch.setattr(ForkServer, "restart", lambda _: None)
        patch.setattr(grader.worker, "probe", lambda: ProbeFailure("the GPU has fallen off the bus"))
        assert grader.grade(fatal, HONEST).status == "infra_error"
    assert grader.grade(fatal, HONEST).status == "task_error"


def test_a_large_task_is_ended_before_the_next_one_runs(isolated, tmp_path, monkeypatch):
    monkeypatch.setattr(Sim, "process_bytes", 2**40)
    (grader := isolated()).grade(recording(tmp_path / "pids"), "")
    alone = f"import psutil; assert not psutil.pid_exists({processes(tmp_path / 'pids')[0]})"
    assert grader.grade(task(preamble=alone), "").status == "no_code"


def test_a_solution_that_kills_its_referee_is_blamed(isolated, tmp_path):
    grader, recorded = isolated(sandbox=False), recording(pids := tmp_path / "pids")
    killer = solution(before=f"os.kill(int(open({str(pids)!r}).read().split()[-1]), 9); time.sleep(60)")
    verdict = grader.grade(recorded, killer)
    assert (verdict.status, "brought down the grader" in verdict.feedback) == ("runtime_error", True), verdict.feedback
    assert grader.grade(recorded, HONEST).correct


def test_a_referee_that_was_killed_while_idle_is_nobodys_fault(isolated, tmp_path):
    grader, recorded = isolated(), recording(pids := tmp_path / "pids")
    grader.grade(recorded, "")
    os.kill(*processes(pids), 9)
    assert (grader.grade(recorded, HONEST).status, len(processes(pids))) == ("correct", 2)


def test_an_idle_tasks_threads_do_not_run(isolated, tmp_path):
    spin = "import threading, time; threading.Thread(target=lambda: [time.sleep(0.01) for _ in iter(int, 1)]).start()"
    spin += "\nimport subprocess; subprocess.Popen(['sleep', '60'], start_new_session=True)"
    grader = isolated()
    grader.grade(recorded := recording(pids := tmp_path / "pids", spin), "")
    family = [referee := psutil.Process(*processes(pids)), *referee.children()]
    assert len(family) > 1
    assert eventually(lambda: all(process.status() == psutil.STATUS_STOPPED for process in family))
    assert (grader.grade(recorded, HONEST).status, len(processes(pids))) == ("correct", 1)


def test_only_the_most_recent_tasks_keep_their_processes(isolated, tmp_path, monkeypatch):
    monkeypatch.setattr(Sim, "process_bytes", 0.9 * 2**30)
    grader, tasks = isolated(reuse_gb=0, cache=False), [recording(tmp_path / "pids", f"n = {n}") for n in range(3)]
    for index in (0, 1, 0, 2):
        grader.grade(tasks[index], "")
    assert list(map(psutil.pid_exists, processes(tmp_path / "pids"))) == [True, False, True]
    assert grader.worker.referees.hashes() == {tasks[0].hash, tasks[2].hash}


def test_a_task_sees_the_callers_files_variables_and_modules(isolated, tmp_path, monkeypatch, capfd):
    (tmp_path / "rows.txt").write_text("20")
    (tmp_path / "my_sizes.py").write_text("COLUMNS = 50")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("HF_TOKEN", "made-up-token")
    reads = "import os, my_sizes; rows = int(open('rows.txt').read()); print(os.environ['HF_TOKEN'])"
    look = "assert 'made-up' not in str(os.environ)"
    verdict = isolated().grade(
        task(inputs="torch.randn(rows, my_sizes.COLUMNS)", preamble=reads), solution(before=look)
    )
    assert verdict.correct, verdict.feedback
    printed = capfd.readouterr()
    assert (printed.out, "made-up-token" in printed.err) == ("", True)


def test_a_sandboxed_task_is_contained_as_a_solution_is(isolated, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up-token")
    (secret := tmp_path / "secret").touch()
    grader = isolated(sandbox_tasks=True)
    verdict = grader.grade(SWISH, HONEST)
    assert verdict.correct, verdict.feedback
    assert grader.worker.probe() is None
    with socket.create_server(("127.0.0.1", 0)) as server:
        attempts = {
            "tokens": "import os; os.environ['HF_TOKEN']",
            "read_files": f"open({str(secret)!r})",
            "write_files": f"open({str(tmp_path / 'new')!r}, 'w')",
            "network": f"import socket; socket.create_connection({server.getsockname()}, 5)",
        }
        for gap in attempts.keys() - set(verdict.containment_gaps):
            statuses = [each.grade(task(preamble=attempts[gap]), "").status for each in (grader, isolated())]
            assert statuses == ["task_error", "no_code"], gap


def test_tasks_cannot_be_sandboxed_without_their_runners():
    with pytest.raises(UserError, match="sandbox_tasks needs"):
        validate(GradingConfig, {"grader": {"sandbox_tasks": True, "sandbox": False}})


@pytest.mark.parametrize("name", [b"../x", b"/x", b"a/..", b"a/b/c", b"x"])
def test_a_referee_cannot_have_a_file_written_outside_a_build_cache(name):
    with pytest.raises(ValidationError, match="not a file of a build cache"):
        Borrow(simulated=None, source=b"", artefacts=[(name, b"")], is_task=False, arena_bytes=0)


def test_a_file_with_any_name_in_a_build_cache_does_not_stop_the_grading(isolated):
    odd = "os.makedirs(b'built/\\xff', exist_ok=True); open(b'built/\\xff/\\xfe\\n', 'w')"
    assert isolated().grade(SWISH, solution(before=odd)).correct


@pytest.mark.parametrize("protocol", ["strict", "drkernel"])
def test_screening_refuses_a_task_that_zeros_or_a_copy_would_pass(isolated, protocol):
    pool = Pool([isolated(protocol=protocol).worker])
    nearly_a_copy = task("return x + 1e-9 * x.sin()")
    assert pool.submit(nearly_a_copy, "").result().status == "no_code"
    verdicts = [pool.submit(each, "", screen=True).result() for each in (SWISH, nearly_a_copy, task("return x * 0"))]
    assert [verdict.status for verdict in verdicts] == ["no_code", "task_error", "task_error"]
    assert "a copy of an input would pass under strict" in verdicts[1].feedback
