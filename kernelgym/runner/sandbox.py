"""Containment without root: namespaces, a private root folder, Landlock and resource limits.

The layers overlap, so that a system which lacks one keeps most of the protection. `docs/threat-model.md` has the table.
"""

import errno
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path

from py_landlock import AccessFs, Landlock, LandlockError, get_abi_version

from kernelgym.files import DATA
from kernelgym.runner import gpu_files, linux
from kernelgym.runner.scratch import MAX_FILE_BYTES

MAX_THREADS = 512
_SYSTEM = (
    *(f"{prefix}/{name}" for prefix in ("", "usr", "usr/local") for name in ("bin", "sbin", "lib*", "include")),
    *("usr/local/cuda*", "usr/local/nvidia", "nix/store", "run/opengl-driver", "sys"),
    *("etc/ld.so.*", "etc/alternatives", "etc/localtime", "etc/passwd", "etc/group"),
)
_DEVICES = ("null", "zero", "random", "urandom")
_READ_FILE = AccessFs.READ_FILE | AccessFs.EXECUTE
_USE_DEVICE = AccessFs.READ_FILE | AccessFs.WRITE_FILE | AccessFs.TRUNCATE | AccessFs.IOCTL_DEV


@dataclass(frozen=True)
class Init:
    """Process 1 of a runner's PID namespace. It ends, and the namespace with it, when `keepalive` closes."""

    pid: int
    keepalive: int


@dataclass(frozen=True)
class Sandbox:
    """The layers of containment to apply to a runner. `probe` finds those that this system has."""

    enabled: bool = True
    namespaces: bool = False
    root: Path | None = None  # an empty folder to build the private root on
    landlock: int = 0  # its version
    readable: tuple[Path, ...] = ()
    notes: Path | None = None  # a folder that keeps, for later runners, which device file each GPU has
    file_bytes: int = MAX_FILE_BYTES

    @property
    def gaps(self) -> tuple[str, ...]:
        """The names of the things that this sandbox cannot keep a solution from."""
        closed = {
            "read_files": self.root or self.landlock,
            "write_files": self.root or self.landlock >= 3,
            "file_modes": self.root,
            "network": self.namespaces,
            "unix_sockets": self.root,
            "signals": self.namespaces or self.landlock >= 6,
        }
        return tuple(name for name, is_closed in closed.items() if not is_closed)

    def unshare(self) -> Init | None:
        """Make this process's next child start in new namespaces. The supervisor calls this."""
        if not self.namespaces:
            return None
        uid, gid = os.geteuid(), os.getegid()
        linux.unshare(linux.NEW_USER | linux.NEW_PID | linux.NEW_NETWORK | linux.NEW_IPC)
        for name, content in ("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1"):
            Path("/proc/self", name).write_text(content)
        # The runner must not be process 1, which ignores the signals that should end it.
        read, write = os.pipe()
        with suppress(OSError):  # process 1 is outside the private root, which `/proc/1/root` must not lead out of
            linux.pass_on_a_capability()
        pid = os.posix_spawnp("cat", ["cat"], os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, read, 0)])
        os.close(read)
        return Init(pid, write)

    def confine(self, scratch: Path, gpu: bool) -> None:
        """Confine this process. A runner calls this before it has threads, and before CUDA starts."""
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")  # if memory runs out, the runner goes first
        if self.enabled:
            restrict = partial(self._restrict, scratch)
            restrict(gpu_files.choose(restrict, self.notes) if gpu and self.notes else [])
        os.chdir(scratch)

    def _restrict(self, scratch: Path, gpu_devices: list[Path]) -> None:
        devices = [*(path for name in _DEVICES for path in Path("/dev").glob(name)), *gpu_devices]
        if self.root:
            self._enter_root(self.root, scratch, devices)
        _lower_limit(resource.RLIMIT_FSIZE, self.file_bytes)
        if self.namespaces and linux.kernel_version() >= (5, 14):  # before that, it counts all the user's threads
            _lower_limit(resource.RLIMIT_NPROC, MAX_THREADS)
        if self.landlock:
            self._apply_landlock(scratch, devices)
        linux.leave_session_keyring()  # it may hold the user's keys, and would outlive this runner
        linux.drop_capabilities()

    def _enter_root(self, root: Path, scratch: Path, devices: list[Path]) -> None:
        linux.unshare(linux.NEW_MOUNTS)
        linux.mount("none", "/", linux.RECURSIVE | linux.PRIVATE)
        linux.mount("tmpfs", root, filesystem="tmpfs")
        for path in (*self.readable, *devices, scratch):
            target = root / path.relative_to("/")
            (target if path.is_dir() else target.parent).mkdir(parents=True, exist_ok=True)
            if not path.is_dir():
                target.touch()
            linux.mount(path, target, linux.BIND | linux.RECURSIVE)
            if path != scratch:  # a device stays writable on a read-only mount, but its mode cannot be changed
                _make_read_only(target)
        if (tasks := root / DATA.relative_to("/")).is_dir():
            linux.mount("tmpfs", tasks, linux.READ_ONLY, "tmpfs")
        (root / "proc").mkdir()
        linux.mount("proc", root / "proc", linux.NO_SUID | linux.NO_DEVICES | linux.NO_EXEC, "proc")
        if linux.kernel_version() >= (6, 14):
            # Root is exempt from RLIMIT_NPROC. From this version on, the setting belongs to our namespace alone.
            _lower_pid_max(root / "proc/sys/kernel/pid_max")
        linux.mount(root / "proc/sys", root / "proc/sys", linux.BIND)
        _make_read_only(root / "proc/sys")
        _make_read_only(root)
        os.chroot(root)

    def _apply_landlock(self, scratch: Path, devices: list[Path]) -> None:
        rules = Landlock(strict=False)
        proc = [path for path in Path("/proc").iterdir() if not path.name.isdigit() and path.exists()]
        for path in (*self.readable, *proc):
            if not self.root and DATA.is_relative_to(path):  # an installed package holds the built-in tasks
                rules.add_path_rule(path, access=AccessFs.READ_DIR)
                rules.add_path_rule(*_beside(DATA, path), access=_READ_FILE)
            else:
                rules.add_path_rule(path, access=_READ_FILE | AccessFs.READ_DIR if path.is_dir() else _READ_FILE)
        rules.add_path_rule(*devices, "/proc/self/task", access=_USE_DEVICE)  # CUDA names its threads there
        rules.add_path_rule(scratch, access=~AccessFs(0))
        rules.apply()


OFF = Sandbox(enabled=False)


def probe(folder: Path, tools: tuple[Path, ...] = ()) -> Sandbox:
    """The strongest sandbox that this system allows, found by trying each in a child."""
    try:
        landlock = int(get_abi_version())
    except (LandlockError, OSError):
        landlock = 0
    (root := folder / "private-root").mkdir()  # a library may make a folder named after the user
    (scratch := folder / "probe").mkdir()
    full = Sandbox(namespaces=True, root=root, landlock=landlock, readable=_readable(tools), notes=folder)
    weaker = (replace(full, root=None), replace(full, root=None, namespaces=False))
    return next((box for box in (full, *weaker) if _works(box, scratch)), Sandbox())


def _works(box: Sandbox, scratch: Path) -> bool:
    if (child := os.fork()) == 0:
        code = 1
        try:
            box.unshare()
            if (runner := os.fork()) == 0:
                box.confine(scratch, gpu=True)
                code = 0
            else:
                code = int(os.waitpid(runner, 0)[1] != 0)
        finally:
            os._exit(code)
    return os.waitpid(child, 0)[1] == 0


def _readable(tools: tuple[Path, ...]) -> tuple[Path, ...]:
    """The programs and libraries that a runner may read. Their parent folders may be the user's, so are left out."""

    def candidates() -> Iterator[Path]:
        yield from tools
        for pattern in _SYSTEM:
            yield from Path("/").glob(pattern.lstrip("/"))
        for prefix in {sys.prefix, sys.base_prefix}:
            yield from (Path(prefix, name) for name in ("bin", "lib", "lib64", "include", "pyvenv.cfg"))
        yield from (Path(entry) for entry in sys.path if entry.endswith(("site-packages", "dist-packages")))
        for name in ("torch", "triton", "numpy", "kernelgym", "rewards"):
            yield from map(Path, import_module(name).__path__)
        for name in ("LD_LIBRARY_PATH", "CUDA_HOME", "TRITON_PTXAS_PATH", "TRITON_LIBCUDA_PATH"):
            yield from map(Path, os.environ.get(name, "").split(":"))

    paths = {form for path in candidates() if path.is_absolute() and path.exists() for form in (path, path.resolve())}
    return tuple(sorted(path for path in paths if not paths.intersection(path.parents)))


def _beside(hidden: Path, top: Path) -> list[Path]:
    """All that is under `top` but not under `hidden`. Landlock can only allow, so it needs this list.

    Links are left out, since a rule for one would allow its target.
    """
    line = [path for path in (hidden, *hidden.parents) if path.parent.is_relative_to(top)]
    return [other for path in line for other in path.parent.iterdir() if other != path and not other.is_symlink()]


def _make_read_only(target: Path) -> None:
    locked = os.statvfs(target).f_flag & (linux.NO_SUID | linux.NO_DEVICES | linux.NO_EXEC)
    linux.mount("none", target, linux.REMOUNT | linux.BIND | linux.READ_ONLY | locked)


def _lower_pid_max(setting: Path) -> None:
    """Limit the namespace's process ids. Linux needs 8 for each possible CPU, so the limit doubles until it fits."""
    limit, current = MAX_THREADS, int(setting.read_text())
    while limit < current:
        try:
            setting.write_text(str(limit))
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            limit *= 2
        else:
            return


def _lower_limit(kind: int, limit: int) -> None:
    hard = resource.getrlimit(kind)[1]
    limit = limit if hard == resource.RLIM_INFINITY else min(limit, hard)
    resource.setrlimit(kind, (limit, limit))
