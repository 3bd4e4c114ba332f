"""`kernelgym package`: writes proved kernels in the layout of Hugging Face's `kernels` library."""

import json
import re
import shutil
from pathlib import Path

import jinja2

from kernelgym.capture.folder import digest_of, read_capture, read_task
from kernelgym.deploy import runtime
from kernelgym.deploy.loading import proved_kernels
from kernelgym.errors import UserError
from kernelgym.files import DATA


def write_package(folder: Path, out: Path) -> list[str]:
    """Write the package, and return the names of its layers."""
    if not (kernels := proved_kernels(folder, read_capture(folder))):
        raise UserError(f"No kernel in {folder} is in use.")
    name = re.sub("[^a-z0-9]+", "-", out.absolute().name.lower()).strip("-")
    name = name if re.fullmatch("[a-z].*[a-z0-9]", name) else f"kernels-{name or 0}"
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(DATA / "package"), undefined=jinja2.StrictUndefined)
    files = {"layers.py": templates.get_template("layers.py.j2").render(kernels=kernels) + "\n"}
    files["__init__.py"] = 'from . import layers\n\n__all__ = ["layers"]\n'
    files["signatures.json"] = json.dumps({one.part.name: one.part.signature for one in kernels}, indent=1) + "\n"
    for one in kernels:
        files[f"kernel_{one.part.name}.py"] = one.text
        if one.part.function:  # a layer has no other way to reach the original
            files[f"original_{one.part.name}.py"] = read_task(folder, one.part).source
    try:
        for backend in ("cpu",) if kernels[0].device == "cpu" else ("cuda", "rocm", "cpu"):
            variant = out / "build" / f"torch-{backend}"
            shutil.copytree(
                Path(runtime.__file__).parent, variant / "runtime", ignore=shutil.ignore_patterns("__pycache__")
            )
            identity = f"_{name.replace('-', '_')}_{backend}_{digest_of(json.dumps(files))[:8]}"
            metadata = {"name": name, "id": identity, "version": 1, "license": "other", "python-depends": []}
            for file, text in (
                files | {"metadata.json": json.dumps(metadata | {"backend": {"type": backend}})}
            ).items():
                (variant / file).write_text(text, encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot write {error.filename}: {error.strerror}.") from None
    return [one.part.name for one in kernels]
