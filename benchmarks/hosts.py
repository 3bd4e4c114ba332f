"""Pretend machines for a Ray cluster: Linux namespaces on one bridge, with no route out.

Each host has its own address, processes and `local` folder. All other files are shared, as on a network file system.
"""

import os
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil

INSIDE = "KERNELGYM_PRIVATE_NETWORK"
# With a process namespace, nothing that is started inside can outlive it.
_UNSHARE = ("unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc")
ENTER = (*_UNSHARE, "--map-root-user")


def rerun_in_private_network() -> NoReturn:
    """Run this program again, where it has only loopback and may make hosts."""
    os.execvpe(ENTER[0], [*ENTER, sys.executable, *sys.orig_argv[1:]], os.environ | {INSIDE: "1"})


def _ip(*commands: str, on: Sequence[str] = ()) -> None:
    subprocess.run([*on, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


class Network:
    """The bridge that joins the hosts. `folder` holds their logs, and the home folder that they share."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.local, self.hosts = folder, folder / "local", list[Host]()
        self.local.mkdir()
        ours = {"HOME": folder, "RAY_TMPDIR": self.local, "TMPDIR": self.local, "RAY_AUTH_MODE": "token"}
        self.environment = os.environ | {"OMP_NUM_THREADS": "1"} | {name: str(value) for name, value in ours.items()}
        _ip("link set lo up", "link add name bridge0 type bridge", "link set bridge0 up")

    def tracing(self, name: str) -> list[str]:
        """Return the command that records where a program and its children connect to."""
        calls = self.folder / f"{name}.calls"
        return ["strace", "-DDfqq", "--seccomp-bpf", "-e", "trace=connect", "-e", "signal=none", "-o", str(calls)]

    def contacted(self) -> set[str]:
        """Return each address and port outside this network that a program tried.

        The machine's own name servers are left out. PyTorch asks them for the names of its peers.
        """
        known = {f"{ip}:53" for ip in re.findall(r"^nameserver\s+(\S+)", Path("/etc/resolv.conf").read_text(), re.M)}
        calls = "".join(file.read_text(errors="replace") for file in self.folder.glob("*.calls"))
        tried = re.findall(r'_port=htons\((\d+)\).*?"(?:::ffff:)?([^"]+)"', calls)
        assert tried
        return {f"{ip}:{port}" for port, ip in tried if not ip.startswith(("10.77.0.", "127.", "::"))} - known

    def add(self) -> "Host":
        self.hosts.append(Host(self, len(self.hosts) + 1))
        return self.hosts[-1]


class Host:
    """One pretend machine."""

    def __init__(self, network: Network, number: int) -> None:
        self.address, self._network, self._link = f"10.77.0.{number}", network, f"port{number}"
        script = 'mount -t tmpfs local "$0" && echo ready && while :; do sleep 1; done'  # a shell reaps orphans
        self._keeper = subprocess.Popen(
            [*_UNSHARE, "sh", "-c", script, network.local], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        if not (self._keeper.stdout and self._keeper.stdout.readline()):
            raise RuntimeError("A host's namespaces could not be made.")
        (self._first,) = psutil.Process(self._keeper.pid).children()
        self._namespace = Path(f"/proc/{self._first.pid}/ns/net").readlink()
        self._enter = ["nsenter", f"--target={self._first.pid}", "--net", "--pid", "--mount", f"--wd={Path.cwd()}"]
        _ip(
            f"link add name {self._link} type veth peer name eth0 netns {self._first.pid}",
            f"link set {self._link} master bridge0 up",
        )
        _ip("link set lo up", f"address add {self.address}/24 dev eth0", "link set eth0 up", on=self._enter)

    def start(self, name: str, *arguments: object, **environment: str) -> "Job":
        """Start Python here with these arguments. Its output goes to a log that has this `name`."""
        command = [*self._enter, *self._network.tracing(name), sys.executable, "-u", *map(str, arguments)]
        return Job(command, self._network.folder / f"{name}.log", self._network.environment | environment)

    def processes(self, words: str) -> list[psutil.Process]:
        """Return this host's processes whose command line has these words."""
        found = []
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                if Path(f"/proc/{process.pid}/ns/net").readlink() == self._namespace:
                    found += [process] * (words in " ".join(process.cmdline()))
        return found

    def listening(self, process: psutil.Process) -> set[str]:
        """Return the addresses on which one of this host's processes listens."""
        script = f"ss -Hltnp | grep -F 'pid={_inner_pid(process)},' | awk '{{print $4}}'"
        found = subprocess.run([*self._enter, "sh", "-c", script], capture_output=True, text=True, check=True)
        return {line.rpartition(":")[0] for line in found.stdout.split()}

    def lose_power(self) -> None:
        """Cut the cable first, so that no peer is told, and then kill every process."""
        _ip(f"link set {self._link} down")
        self.shut_down()

    def shut_down(self) -> None:
        self._first.kill()
        self._keeper.wait()


def _inner_pid(process: psutil.Process) -> str:
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(line for line in lines if line.startswith("NSpid")).split()[-1]


class Job:
    """A program on a host, and its log."""

    def __init__(self, command: Sequence[str], log: Path, environment: dict[str, str]) -> None:
        self._log = log
        with log.open("wb") as output:
            self._process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)

    @property
    def output(self) -> str:
        return self._log.read_text(errors="replace")

    def wait_until(self, condition: Any, seconds: float = 900) -> None:
        """Wait until the output has some text, or until a function returns true. The job must not end before that."""
        deadline = time.monotonic() + seconds
        while not (condition in self.output if isinstance(condition, str) else condition()):
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{self._log.stem} never came to {condition!r}:\n{self.output[-3000:]}")
            time.sleep(0.05)

    def finish(self, expected: int = 0, seconds: float = 1800) -> str:
        if (code := self._process.wait(seconds)) != expected:
            raise RuntimeError(f"{self._log.stem} exited with {code}:\n{self.output[-3000:]}")
        return self.output
