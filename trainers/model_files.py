"""Finding a model's files, and reading an adapter's settings, without loading any weights."""

import json
from pathlib import Path
from typing import Any

from kernelgym.errors import UserError

ADAPTER_CONFIG = "adapter_config.json"


def adapter_settings(name: str) -> dict[str, Any]:
    """Return the adapter's PEFT settings, or an empty dict if `name` is a whole model."""
    path = Path(name, ADAPTER_CONFIG)
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}


def on_disk(name: str) -> str:
    """Return a local folder with the model, downloading it if needed, since vLLM servers run offline."""
    if Path(name).exists():
        return name

    from huggingface_hub import snapshot_download

    try:  # without the Hub, this gives what the cache has
        return snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja"])
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot fetch the model '{name}': {error}") from None


def base_of(name: str) -> str:
    """Return an adapter's base model, or `name` itself if it is a whole model."""
    base = str(adapter_settings(name).get("base_model_name_or_path", name))
    beside = Path(name).parent / "step-0"  # where a run that was moved has its own cold start
    moved = base != name and base.endswith("/checkpoints/step-0") and not Path(base).exists() and beside.exists()
    return str(beside) if moved else base
