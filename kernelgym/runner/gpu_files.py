"""The device files that a runner needs for its own GPU, so that it cannot open the machine's others.

The number in `/dev/nvidiaN` need not be CUDA's index, and hiding one card shifts the indices of the rest. So the driver
is asked for the card's UUID, and the runner then names its card by that.
"""

import ctypes
import json
import os
import re
import signal
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

DEVICES = Path("/dev")
CARDS = Path("/proc/driver/nvidia/gpus")
TRIAL_SECONDS = 60
_VISIBLE = "CUDA_VISIBLE_DEVICES"


def choose(restrict: Callable[[list[Path]], None], notes: Path) -> list[Path]:
    """Return the device files for the card in `CUDA_VISIBLE_DEVICES`, or all cards' if CUDA may need more.

    `restrict` confines a process to some files. The first runner on a card tests in a child that CUDA starts with only
    that card's files, and leaves the result in the folder `notes` for later runners.
    """
    files = sorted((*DEVICES.glob("nvidia*"), *DEVICES.glob("dxg")))
    shared = [path for path in files if not re.fullmatch(r"nvidia\d+", path.name)]
    if len(files) - len(shared) < 2 or not os.environ.get(_VISIBLE):
        return files
    note = notes / f"card-{quote(os.environ[_VISIBLE], safe='')}.json"
    if not note.exists():
        draft = notes / uuid.uuid4().hex  # two runners may start together
        draft.write_text(json.dumps(_confirmed_card(lambda own: restrict([*shared, own]))))
        draft.replace(note)
    if not (card := json.loads(note.read_text())):
        return files
    os.environ[_VISIBLE], own = card
    return [*shared, Path(own)]


def _confirmed_card(restrict: Callable[[Path], None]) -> tuple[str, str] | None:
    """The visible card's UUID and device file, if CUDA starts on it with no other card's file in reach."""
    card = _in_child(start_cuda)
    own = _device_file(card) if card else None
    if not own:
        return None

    def start_restricted() -> str:
        os.environ[_VISIBLE] = card
        restrict(own)
        return start_cuda()

    return (card, str(own)) if _in_child(start_restricted) == card else None


def start_cuda() -> str:
    """Make a context on the first visible card and return its UUID, or "" if the driver refuses."""
    driver: Any = ctypes.CDLL("libcuda.so.1")
    device, context, card = ctypes.c_int(), ctypes.c_void_p(), ctypes.create_string_buffer(16)
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetUuid_v2(card, device)
        or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
    )
    return "" if failed else f"GPU-{uuid.UUID(bytes=card.raw)}"


def _device_file(card: str) -> Path | None:
    for information in CARDS.glob("*/information"):
        try:
            text = information.read_text()
        except OSError:  # a card that is not this user's
            continue
        if card in text and (minor := re.search(r"Device Minor:\s*(\d+)", text)):
            return DEVICES / f"nvidia{minor[1]}"
    return None


def _in_child(function: Callable[[], str]) -> str:
    """Run `function` in a child, and return its result, or "" if it fails or hangs.

    This process must not start CUDA before it is confined.
    """
    read, write = os.pipe()
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(TRIAL_SECONDS)
            os.write(write, function().encode())
        finally:
            os._exit(0)
    os.close(write)
    os.waitpid(child, 0)
    with os.fdopen(read) as answer:
        return answer.read()
