"""Finds the file of a checkpoint that is cut short or missing, before a library fails on it."""

import json
import pickle
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from jinja2 import Environment, TemplateSyntaxError
from safetensors import SafetensorError, safe_open

from kernelgym.errors import UserError

# A checkpoint has a file for each of these, which is named as one of the patterns.
_NEEDED = {
    "model.safetensors": ("*.safetensors", "*model*.bin"),
    "config.json": ("config.json", "adapter_config.json"),
    "tokenizer_config.json": ("tokenizer_config.json",),
}


def check_whole(checkpoint: Path, older: list[Path], is_model: bool = True) -> None:
    """Raise `UserError` if a checkpoint is damaged. `older` are those that could replace it, the newest first.

    Without `is_model`, no particular file is required: `Trainer` names its files by the way that it splits the model.
    """
    if not (file := next(_damaged_files(checkpoint, is_model), None)):
        return
    advice = "No older checkpoint is whole, so restore the file from a copy."
    for passed, other in enumerate(older):
        if not any(_damaged_files(other, is_model)):
            damaged = " and ".join(folder.name for folder in (checkpoint, *older[:passed]))
            advice = f"{other} is whole. To go on from there, move {damaged} out of {checkpoint.parent}."
            break
    raise UserError(f"{file} is damaged or missing. {advice} Nothing has been changed.")


def check_weights(model: Path) -> None:
    """Raise `UserError` if a model's weights are cut short."""
    if file := next(_unreadable(model.glob("*.safetensors")), None):
        raise UserError(f"{file} is damaged.")


def _damaged_files(checkpoint: Path, is_model: bool) -> Iterator[Path]:
    for name, patterns in _NEEDED.items() if is_model else ():
        if not any(any(checkpoint.glob(pattern)) for pattern in patterns):
            yield checkpoint / name
    yield from _unreadable(checkpoint.rglob("*"))


def _unreadable(files: Iterable[Path]) -> Iterator[Path]:
    for file in filter(Path.is_file, sorted(files)):
        try:
            yield from _lacking(file)
        except (OSError, ValueError, EOFError, pickle.UnpicklingError, SafetensorError, TemplateSyntaxError):
            yield file


def _lacking(file: Path) -> Iterator[Path]:
    """Read a file's index. Yield the file if that is cut off, and any file that it lists and that is not whole."""
    if file.suffix == ".safetensors":
        with safe_open(file, "numpy"):
            pass
    elif file.suffix in (".pt", ".pth", ".bin") and not zipfile.is_zipfile(file):
        yield file
    elif file.suffix == ".json":
        content = json.loads(file.read_bytes())
        shards = set(content["weight_map"].values()) if file.name.endswith(".index.json") else ()
        yield from (file.parent / name for name in shards if not (file.parent / name).exists())
    elif file.suffix == ".jinja":  # the `generation` tag is transformers' own
        template = re.sub(r"\{%-? *(end)?generation *-?%\}", "", file.read_text(encoding="utf-8"))
        if not Environment(extensions=["jinja2.ext.loopcontrols"]).parse(template).body:
            yield file
    elif file.suffix == ".distcp" and not (index := file.with_name(".metadata")).exists():
        yield index
    elif file.name == ".metadata":  # PyTorch's distributed checkpoints, which PyTorch too reads by unpickling this
        for item in pickle.loads(file.read_bytes()).storage_data.values():
            if (
                not (part := file.parent / item.relative_path).exists()
                or part.stat().st_size < item.offset + item.length
            ):
                yield part
