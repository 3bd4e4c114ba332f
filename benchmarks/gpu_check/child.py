"""One part's process: `python -m benchmarks.gpu_check.child MODULE SETTINGS EVENTS SECONDS`.

Each check goes to the file EVENTS as soon as it is known, so a crash or a hang loses nothing that came before.
"""

import faulthandler
import json
import sys
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

from benchmarks.gpu_check.parts import Settings, SkippedError


def main(module: str, settings: str, events: str, seconds: str) -> None:
    faulthandler.enable()
    faulthandler.dump_traceback_later(max(float(seconds) - 2, 0.1))  # so that the log shows where a part hung
    with Path(events).open("a", encoding="utf-8") as file:

        def send(**event: object) -> None:
            print(json.dumps(event), file=file, flush=True)

        try:
            for check in import_module(module).run(Settings(**json.loads(settings))):
                send(check=asdict(check))
        except SkippedError as reason:
            send(skipped=str(reason))
        else:
            send(finished=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
