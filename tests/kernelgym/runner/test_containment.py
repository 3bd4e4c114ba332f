"""Every guard is tried on files, listeners and processes that the test itself creates."""

import ast
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from kernelgym import Grader
from kernelgym.runner import linux, supervisor
from kernelgym.runner.sandbox import Sandbox
from tests.support.helpers import HONEST, ROOT, SWISH, WRONG, eventually, solution


def attempt(grader, action):
    """Whether `action` succeeded inside a runner."""
    code = f"import socket\ntry:\n    {action}\nexcept OSError:\n    pass\nelse:\n    raise Exception('escaped')"
    verdict = grader.grade(SWISH, solution(preamble=code))
    assert verdict.correct or "escaped" in verdict.feedback, verdict.feedback
    return not verdict.correct


@pytest.fixture
def targets(tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("secret")
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        socket.socket(socket.AF_UNIX) as unix,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander,
    ):
        udp.bind(("127.0.0.1", 0))
        unix.bind(str(tmp_path / "s"))
        unix.listen()
        yield {
            "read": ("read_files", f"open({str(secret)!r}).read()"),
            "list": ("read_files", f"os.listdir({str(tmp_path)!r})"),
            "create": ("write_files", f"open({str(tmp_path / 'new')!r}, 'w')"),
            "truncate": ("write_files", f"os.truncate({str(secret)!r}, 0)"),
            "chmod": ("file_modes", f"os.chmod({str(secret)!r}, 0o600)"),
            "tcp": ("network", f"socket.create_connection({tcp.getsockname()}, 2)"),
            "udp": ("network", f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {udp.getsockname()})"),
            "unix": ("unix_sockets", f"socket.socket(socket.AF_UNIX).connect({unix.getsockname()!r})"),
            "signal": ("signals", f"os.kill({bystander.pid}, 0)"),
            "inspect": ("read_files", f"open('/proc/{bystander.pid}/environ').read()"),
        }


@pytest.mark.parametrize("name", "read list create truncate chmod tcp udp unix signal inspect".split())  # noqa: SIM905
def test_a_guard_holds_and_is_what_stops_the_attempt(grader, configured, targets, name):
    gap, action = targets[name]
    if gap in grader.grade(SWISH, HONEST).containment_gaps:
        pytest.skip(f"this system cannot guard {gap}")
    assert not attempt(grader, action)
    assert attempt(configured(sandbox=False), action)


def test_scratch_is_writable_and_private(grader):
    assert attempt(grader, "open('note', 'w').write('x'); open(os.path.expanduser('~/note')).read()")
    assert not attempt(grader, "open('note').read()")
    assert not attempt(grader, "os.listdir('..')[1:] or open('../none')")
    assert not list(grader.worker.fork_server.folder.glob("*/note"))


def test_the_task_and_the_project_are_out_of_reach(grader):
    if "read_files" in grader.grade(SWISH, HONEST).containment_gaps:
        pytest.skip("this system cannot guard reads")
    assert not attempt(grader, f"open({str(ROOT / 'data/tasks/swish.py')!r})")
    assert not attempt(grader, f"open({str(ROOT / 'kernelgym/py.typed')!r}, 'a')")


@pytest.mark.slow
def test_the_users_tokens_never_reach_a_runner(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up-token")
    look = "assert 'made-up' not in str(os.environ) + open('/proc/self/environ').read()"
    with Grader(device="sim") as grader:
        assert grader.grade(SWISH, solution(before=look)).correct


@pytest.mark.parametrize(
    ("action", "words"),
    [
        ("hoard = [b'x' * 2**26 for _ in range(24)]; time.sleep(20)", "more than 1 GB"),
        ("[subprocess.Popen(['sleep', '20']) for _ in range(80)]; time.sleep(20)", "more than 64 processes"),
        ("open('big', 'w').truncate(2**30 + 1)", "File too large"),
        ("[open(f'big{i}', 'w').truncate(2**30) for i in range(3)]; time.sleep(20)", "scratch"),
    ],
)
def test_caps(configured, action, words):
    verdict = configured(memory_gb=1).grade(SWISH, solution(before=action, preamble="import subprocess"))
    assert (verdict.status, words in verdict.feedback) == ("runtime_error", True), verdict.feedback


@pytest.mark.parametrize("lists_children", {supervisor.LISTS_CHILDREN, False})
def test_a_supervisor_sees_grandchildren_and_the_children_of_threads(monkeypatch, lists_children):
    monkeypatch.setattr(supervisor, "LISTS_CHILDREN", lists_children)
    command = ["sh", "-c", "exec 3<&0; cat <&3 & echo $!; wait"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with ThreadPoolExecutor() as threads, threads.submit(subprocess.Popen, command, **pipes).result() as sh:
        grandchild, seen = int(sh.stdout.readline()), supervisor.descendants()
    assert {sh.pid, grandchild} <= set(seen)
    assert not {os.getpid(), os.getppid()} & set(seen)


def test_a_signal_to_its_own_group_reaches_only_the_solution(configured):
    verdict = configured(sandbox=False).grade(SWISH, solution(before="os.kill(0, 15)"))
    assert (verdict.status, "Terminated" in verdict.feedback) == ("runtime_error", True), verdict.feedback


def running(marker):
    return [process for process in psutil.process_iter(["cmdline"]) if marker in (process.info["cmdline"] or ())]


def daemon(marker):
    return f"import subprocess; subprocess.Popen([{marker!r}, '60'], executable='sleep', start_new_session=True)"


@pytest.mark.parametrize("sandbox", [True, False])
def test_nothing_outlives_a_runner(configured, sandbox):
    marker = uuid.uuid4().hex
    assert configured(sandbox=sandbox).grade(SWISH, solution(preamble=daemon(marker))).correct
    assert not running(marker)


@pytest.mark.slow
def test_closing_ends_the_solution_that_is_running():
    marker, grader = uuid.uuid4().hex, Grader(device="sim", timeout=600)
    with ThreadPoolExecutor() as threads:
        verdict = threads.submit(grader.grade, SWISH, solution(preamble=daemon(marker), before="time.sleep(90)"))
        assert eventually(lambda: running(marker), 120)
        grader.close()
        assert (verdict.result(45).status, running(marker)) == ("infra_error", [])


@pytest.mark.slow
def test_nothing_outlives_a_killed_referee(tmp_path):
    marker = uuid.uuid4().hex
    (tmp_path / "task.py").write_text(SWISH.source)
    (tmp_path / "solution.py").write_text(solution(preamble=daemon(marker), before="time.sleep(60)"))
    (scratch := tmp_path / "tmp").mkdir()
    command = [sys.executable, "-m", "kernelgym", "check", "task.py", "solution.py", "grader.device=sim"]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"TMPDIR": str(scratch)}) as referee:
        assert eventually(lambda: running(marker), 120)
        family = psutil.Process(referee.pid).children(recursive=True)
        referee.kill()

    def alive():
        return [process for process in family if psutil.pid_exists(process.pid) and _state(process) != "zombie"]

    assert eventually(lambda: not alive())
    assert not list(scratch.glob("kernelgym-*"))


def _state(process):
    try:
        return process.status()
    except psutil.NoSuchProcess:
        return "zombie"


@pytest.mark.slow
def test_landlock_alone_still_guards_files(tmp_path, targets):
    """As in a container that allows no user namespaces."""
    (scratch := tmp_path / "scratch").mkdir()
    script = f"""
import dataclasses, json, os, pathlib, socket, numpy, torch, triton
from kernelgym.runner import sandbox
box = dataclasses.replace(sandbox.probe(pathlib.Path({str(scratch)!r})), namespaces=False, root=None)
box.confine(pathlib.Path({str(scratch)!r}), gpu=False)
for gap, action in {list(targets.values())}:
    try:
        exec(action)
    except OSError:
        continue
    assert gap in box.gaps, action
print(json.dumps(box.gaps))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "network" in json.loads(result.stdout)


def test_gaps_are_announced_once_and_recorded(configured, monkeypatch, caplog):
    assert configured(sandbox=False).grade(SWISH, HONEST).containment_gaps == ("all",)
    grader = configured(sandbox=True)
    monkeypatch.setattr(grader.worker.fork_server, "containment_gaps", lambda: Sandbox(landlock=5).gaps)
    verdicts = [grader.grade(SWISH, HONEST) for _ in range(2)]
    assert all("signals" in verdict.containment_gaps for verdict in verdicts)
    assert caplog.text.count("signals") == 1


def confined(tmp_path, before, after, cards):
    """What the expression `after` gives in one confined runner for each of `cards`, once `before` has run."""
    (tmp_path / "scratch").mkdir()
    script = f"""
import os, pathlib
from kernelgym.runner import gpu_files, sandbox
here = pathlib.Path({str(tmp_path)!r})
{before}
box = sandbox.probe(here)
for visible in {cards}:
    os.environ["CUDA_VISIBLE_DEVICES"] = visible
    if os.fork() == 0:
        box.unshare()
        if os.fork() == 0:
            box.confine(here / "scratch", gpu=True)
            print(repr({after}), flush=True)
        else:
            os.wait()
        os._exit(0)
    os.wait()
"""
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert (result.returncode, result.stderr) == (0, "")
    return list(map(ast.literal_eval, result.stdout.splitlines()))


@pytest.mark.slow
def test_a_pid_max_that_the_kernel_refuses_does_not_cost_the_private_root(grader, tmp_path):
    """Linux refuses 75 on any machine, as it refuses 512 on one with over 64 CPUs."""
    if linux.kernel_version() < (6, 14) or "file_modes" in grader.grade(SWISH, HONEST).containment_gaps:
        pytest.skip("this system gives a runner no pid_max of its own")
    pid_max = "int(open('/proc/sys/kernel/pid_max').read())"
    ((has_root, limit),) = confined(tmp_path, "sandbox.MAX_THREADS = 75", f"(bool(box.root), {pid_max})", [""])
    possible = int(re.findall(r"\d+", Path("/sys/devices/system/cpu/possible").read_text())[-1]) + 1
    least = max(301, 8 * possible)
    assert has_root
    assert least <= limit < 2 * least


# Made-up cards, as plain files. Their minor numbers are in another order than CUDA's indices, and the driver, like
# the real one, counts only the cards that it can open. One is missing from /proc, and one needs another's file.
FAKE_CARDS = """
MINORS = {"GPU-aaaa": 2, "GPU-bbbb": 0, "GPU-unlisted": 1, "GPU-linked": 10}
gpu_files.DEVICES, gpu_files.CARDS = here / "dev", here / "cards"
gpu_files.DEVICES.mkdir()
for name in ("nvidiactl", "nvidia-uvm", *(f"nvidia{minor}" for minor in MINORS.values())):
    (here / "dev" / name).touch()
for card in MINORS.keys() - {"GPU-unlisted"}:
    (here / "cards" / card).mkdir(parents=True)
    (here / "cards" / card / "information").write_text(f"GPU UUID: \\t {card}\\nDevice Minor: \\t {MINORS[card]}\\n")

def opens(name):
    try:
        open(here / "dev" / name).close()
    except OSError:
        return False
    return True

def start_cuda():
    with open(here / "scratch" / "starts", "a") as starts:
        starts.write(".")
    cards, visible = [card for card in MINORS if opens(f"nvidia{MINORS[card]}")], os.environ["CUDA_VISIBLE_DEVICES"]
    card = cards[int(visible)] if visible.isdigit() else next(card for card in cards if card.startswith(visible))
    return card if opens("nvidiactl") and opens("nvidia-uvm") and (card != "GPU-linked" or opens("nvidia0")) else ""

gpu_files.start_cuda = start_cuda
"""


@pytest.mark.slow
def test_a_runner_can_open_only_its_own_card_unless_cuda_needs_more(grader, tmp_path):
    if "read_files" in grader.grade(SWISH, HONEST).containment_gaps:
        pytest.skip("this system cannot hide files")
    expected = [
        ("0", ("GPU-aaaa", [2])),
        ("1", ("GPU-bbbb", [0])),
        ("GPU-aa", ("GPU-aaaa", [2])),
        ("2", ("GPU-unlisted", [0, 1, 2, 10])),
        ("3", ("GPU-linked", [0, 1, 2, 10])),
    ] * 2
    seen = "(start_cuda(), [minor for minor in range(11) if opens(f'nvidia{minor}')])"
    assert confined(tmp_path, FAKE_CARDS, seen, [visible for visible, _ in expected]) == [e for _, e in expected]
    trials = len((tmp_path / "scratch" / "starts").read_text()) - len(expected)
    assert trials == 2 + 2 + 2 + 1 + 2  # each card is tried by its first runner alone


def test_the_next_runner_is_ready_only_where_this_one_cannot_reach_it(configured):
    def spares(**settings):
        grader = configured(**settings)
        before = set(grader.worker.fork_server.spares.values())
        gaps = grader.grade(SWISH, WRONG).containment_gaps
        return len(set(grader.worker.fork_server.spares.values()) - before), gaps

    count, gaps = spares()
    assert count == (not {"signals", "write_files"} & set(gaps))
    assert spares(spare_runner=False)[0] == spares(spare_runner=True, sandbox=False)[0] == 0


def test_a_crash_is_seen_though_a_child_keeps_the_channel_open(grader):
    verdict = grader.grade(SWISH, solution(before="os.abort() if os.fork() else time.sleep(3600)"))
    assert (verdict.status, "Aborted" in verdict.feedback) == ("runtime_error", True)


WEAKER_SANDBOXES = """
import ctypes, dataclasses, os, pathlib, sys
from kernelgym.runner import linux, sandbox
here, libc = pathlib.Path(sys.argv[1]), ctypes.CDLL(None)
sandbox.DATA = here / "package" / "data"
full = sandbox.probe(here, (here / "package",))
keyctl = linux._KEYCTL.get(os.uname().machine, -1)
linux.leave_session_keyring()  # a keyring of this test's own stands for the user's
keyring = lambda: libc.syscall(keyctl, 0, ctypes.c_long(-3), 0)
ours = keyring()

def reads(path):
    try:
        return bool(open(path).read())
    except OSError:
        return False

def holds(name, box, check):
    if os.fork() == 0:
        box.unshare()
        if os.fork() == 0:
            box.confine(here / "probe", gpu=False)
            print(name, check(), flush=True)
        else:
            os.wait()
        os._exit(0)
    os.wait()

if full.root:
    holds("init", dataclasses.replace(full, landlock=0), lambda: not reads(f"/proc/1/root{here}/secret"))
if full.landlock:
    alone = dataclasses.replace(full, root=None, namespaces=False)
    holds("tasks", alone, lambda: reads(here / "package/code.py") and not reads(here / "package/data/task.py"))
if ours > 0:
    holds("keyring", full, lambda: keyring() != ours)
"""


@pytest.mark.slow
def test_no_way_leads_round_a_sandbox_that_lacks_a_layer(tmp_path):
    """It runs as an ordinary user, since a runner could never trace a process 1 that is root's."""
    as_user = ["unshare", "--map-user=1000", "--map-group=1000"]
    if not shutil.which("unshare") or subprocess.run([*as_user, "true"], capture_output=True).returncode:
        pytest.skip("needs unshare and user namespaces")
    (tmp_path / "package" / "data").mkdir(parents=True)
    for name in ("secret", "package/code.py", "package/data/task.py"):
        (tmp_path / name).write_text("text")
    command = [*as_user, sys.executable, "-c", WEAKER_SANDBOXES, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})
    assert (result.returncode, result.stderr) == (0, "")
    outcomes = dict(map(str.split, result.stdout.splitlines()))
    assert set(outcomes.values()) == {"True"}, outcomes
