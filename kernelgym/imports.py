"""Make sure that imports find our own packages. A user may well have a `rewards.py` or a `trainers.py` too."""

import os
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def python_path() -> str:
    """Return the `PYTHONPATH` with which a child process imports this same copy of KernelGym."""
    installed = ROOT.name in ("site-packages", "dist-packages")  # on PYTHONPATH, it would hide the standard library
    return os.pathsep.join(filter(None, (None if installed else str(ROOT), os.environ.get("PYTHONPATH"))))


def refuse_shadow(name: str) -> None:
    """Raise if `import name` would get a module that is not ours."""
    spec = find_spec(name)
    if spec and spec.origin and Path(spec.origin).resolve() != (ROOT / name / "__init__.py").resolve():
        raise ImportError(
            f"{spec.origin} hides KernelGym's own package '{name}'. Rename it, or keep its folder off Python's path: "
            "the kernelgym command does, and so does python -P."
        )


refuse_shadow("rewards")
