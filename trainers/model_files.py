"""Where a model's files are, and what an adapter's folder says, without loading anything."""

import json
from pathlib import Path
from typing import Any

from kernelgym.errors import UserError

ADAPTER_CONFIG = "adapter_config.json"


def adapter_settings(name: str) -> dict[str, Any]:
    """Empty if `name` is a whole model."""
    path = Path(name, ADAPTER_CONFIG)
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}


def on_disk(name: str) -> str:
    """A folder with the model, for a server that stays offline."""
    if Path(name).exists():
        return name

    from huggingface_hub import snapshot_download

    try:  # without the Hub, this gives what the cache has
        return snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja"])
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot fetch the model '{name}': {error}") from None


def base_of(name: str) -> str:
    """The model under an adapter, or the model itself."""
    base = str(adapter_settings(name).get("base_model_name_or_path", name))
    beside = Path(name).parent / "step-0"  # where a run that was moved has its own cold start
    moved = base != name and base.endswith("/checkpoints/step-0") and not Path(base).exists() and beside.exists()
    return str(beside) if moved else base
