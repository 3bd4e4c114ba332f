"""A worker's handle on the fork server, which keeps the next runner ready."""

import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from kernelgym.backends.registry import BACKENDS
from kernelgym.errors import InfraError
from kernelgym.runner.client import START_SECONDS, Runner, RunnerSource
from kernelgym.runner.scratch import Artefacts, SourceBundle, remove
from kernelgym.runner.supervised import Supervised
from kernelgym.runner.wire import Cap, RefereeSpec, RunnerSpec, Setup

MAX_SPARES = 2  # one to compile and one to run
_SERVER_COMMAND = (sys.executable, "-P", "-m", "kernelgym.runner.fork_server")
# Ray kills an actor's children with it, so a detached process removes the folder.
_SWEEP = 'exec 3<&0; (read _ <&3; rm -rf "$1" || { sleep 1; chmod -R u+rwx "$1"; rm -rf "$1"; }) >/dev/null 2>&1 &'
# A runner sees these variables and no others, so none of the user's tokens.
_INHERITED = (
    *("PATH", "LANG", "LD_LIBRARY_PATH", "PYTHONHOME", "CC", "CXX", "CUDA_HOME", "CUDA_DEVICE_ORDER"),
    "OPENBLAS_CORETYPE",
    *("TRITON_PTXAS_PATH", "TRITON_LIBCUDA_PATH", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"),
)


class ForkServer(RunnerSource):
    """The handle on a fork server's process, which starts at once and warms up in the background.

    The server ends when this object closes or this process dies.
    """

    def __init__(self, backend: str) -> None:
        BACKENDS[backend].check_installed()
        self._backend = backend
        self._start()

    def restart(self) -> None:
        """Replace the server's process, and end all its runners."""
        self.close()
        self._start()

    def _start(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="kernelgym-")).resolve()
        self._gaps: tuple[str, ...] | None = None
        self.spares: dict[RunnerSpec, Runner] = {}
        self._running: set[Supervised] = set()
        self._helpers: Artefacts = {}
        stack = ExitStack()
        self.close = weakref.finalize(self, stack.close)
        stack.callback(os.close, _start_sweeper(self.folder))
        stack.callback(remove, self.folder)
        stack.callback(_close_spares, self.spares, 0)
        stack.callback(_interrupt, self._running)
        self._log = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        stack.enter_context(self._control)
        with theirs:
            self.process = subprocess.Popen(
                [*_SERVER_COMMAND, str(theirs.fileno()), self.folder, self._backend],
                env=_environment(self.folder),
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the referee, which then cleans up
            )
        stack.callback(self.process.wait)
        stack.callback(_kill_group, self.process)

    def containment_gaps(self) -> tuple[str, ...]:
        """Return what the sandbox cannot prevent on this system. This waits until the fork server is ready."""
        if self._gaps is None:
            try:
                self._control.settimeout(START_SECONDS)
                self._gaps = tuple(json.loads(self._control.recv(4096)))
            except (OSError, ValueError):
                raise InfraError(f"the fork server did not start:\n{self._output()}") from None
        return self._gaps

    @contextmanager
    def lend(self, setup: Setup, bundle: SourceBundle) -> Iterator[Runner]:
        cap = Cap(setup.memory_bytes, setup.arena[1] if setup.arena else 0)
        with self.prepared(setup.spec, cap, setup.spare, bundle) as runner:
            yield runner
            self.collect(runner, bundle)

    @contextmanager
    def prepared(
        self, spec: RunnerSpec, cap: Cap, spare: bool, bundle: SourceBundle, helpers: Artefacts | None = None
    ) -> Iterator[Runner]:
        """Start a runner with `bundle` in its folder, and with `spare` the next one too.

        `helpers` are the libraries that Triton builds for itself, if not those that all runners share.
        """
        gaps = self.containment_gaps()
        with self._in_use(runner := self._take_spare(spec) or self._fork_runner(spec)):
            assert runner.folder
            bundle.unpack(runner.folder, self._helpers if helpers is None else helpers)
            runner.wait_until_ready()
            runner.limit(cap)
            guarded = spec.sandbox and not {"signals", "write_files"}.intersection(gaps)
            if spare and guarded:  # otherwise this runner could tamper with the next
                self.spares[spec] = self._fork_runner(spec)
                _close_spares(self.spares, MAX_SPARES)
            yield runner

    def collect(self, runner: Runner, bundle: SourceBundle, helpers: Artefacts | None = None) -> None:
        """End a runner, and put what it built in `bundle`."""
        assert runner.folder
        runner.stop()
        bundle.collect(runner.folder)
        (self._helpers if helpers is None else helpers).update(bundle.helpers)

    @contextmanager
    def referee(self, sandbox: bool, memory_bytes: float) -> Iterator[Supervised]:
        """Start a process for one task's referee."""
        self.containment_gaps()
        with self._in_use(process := Supervised(*self._fork(RefereeSpec(sandbox)))):
            process.limit(Cap(memory_bytes))
            yield process

    @contextmanager
    def _in_use(self, process: Supervised) -> Iterator[None]:
        (running := self._running).add(process)
        try:
            yield
        finally:
            running.discard(process)
            process.close()

    def wait_for_spares(self) -> None:
        for spec in list(self.spares):
            if spare := self._take_spare(spec):
                self.spares[spec] = spare

    def _take_spare(self, spec: RunnerSpec) -> Runner | None:
        """Take the spare runner, or return None if there is none or it failed to start.

        That failure is not an error: a solution that fills the GPU can cause it, and must still be scored.
        """
        if spare := self.spares.pop(spec, None):
            try:
                spare.wait_until_ready()
            except InfraError:
                spare.close()
                return None
        return spare

    def _fork_runner(self, spec: RunnerSpec) -> Runner:
        channel, supervisor, folder = self._fork(spec)
        return Runner(channel, supervisor, spec.device, folder)

    def _fork(self, spec: RunnerSpec | RefereeSpec) -> tuple[socket.socket, socket.socket, Path]:
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        (supervisor, their_supervisor), (channel, their_channel) = socket.socketpair(), socket.socketpair()
        with their_supervisor, their_channel:
            fds = [their_supervisor.fileno(), their_channel.fileno()]
            socket.send_fds(self._control, [pickle.dumps((spec, folder))], fds)
        return channel, supervisor, folder

    def _output(self) -> str:
        if self._log.closed:
            return "it was closed"
        self._log.seek(0)
        return self._log.read().decode(errors="replace")[-2000:]


def _environment(folder: Path) -> dict[str, str]:
    paths = [str(Path(__file__).resolve().parents[2]), *(entry for entry in sys.path if Path(entry).is_absolute())]
    headers = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "kernelgym").expanduser().absolute()
    return {name: os.environ[name] for name in _INHERITED if name in os.environ} | {
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONHASHSEED": "0",
        "KERNELGYM_HEADERS": str(headers),
        "HOME": str(folder),
        "TMPDIR": str(folder),
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        "CUDA_VISIBLE_DEVICES": "",  # each runner sets its own
    }


def _kill_group(process: subprocess.Popen[bytes]) -> None:
    """Kill the fork server, along with any compiler that is building its precompiled header."""
    with suppress(ProcessLookupError):
        if process.returncode is None:  # otherwise its id may belong to another process by now
            os.killpg(process.pid, signal.SIGKILL)


def _start_sweeper(folder: Path) -> int:
    """Start a process that removes `folder` once the returned descriptor is closed, even by a crash."""
    read, write = os.pipe()
    subprocess.run(["sh", "-c", _SWEEP, "sweeper", folder], stdin=read, cwd="/", start_new_session=True, check=True)
    os.close(read)
    return write


def _interrupt(processes: set[Supervised]) -> None:
    """End the processes that are in use. Their users will close them."""
    for process in processes.copy():
        process.interrupt()


def _close_spares(spares: dict[RunnerSpec, Runner], keep: int) -> None:
    for spec in list(spares)[::-1][keep:]:
        if spare := spares.pop(spec, None):
            spare.close()
