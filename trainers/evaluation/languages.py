"""Choosing the backend that grades each ready solution, from what the solution imports."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence

from kernelgym.backends.imports import backend_for_code
from kernelgym.backends.registry import BACKENDS
from kernelgym.config import GraderConfig, validate
from kernelgym.errors import UserError
from kernelgym.grader.parse import read_source
from kernelgym.pool.start import check_backend
from kernelgym.tasks import Task
from kernelgym.text import printable
from trainers.config import Config, changed

log = logging.getLogger(__name__)


def choose_backends(
    config: Config, tasks: Sequence[Task], solutions: Mapping[str, list[str]], files: Mapping[str, list[str]]
) -> tuple[Config, dict[str, str]]:
    """Return the config with the folder's commonest backend, and the backend of each solution that needs another.

    A service has one backend, and so has the `cpu` device, so for those nothing is chosen.
    """
    configured = config.grader.backend
    if config.pool.url or "cpu" in config.grader.backend_spec.devices:
        return config, {}
    codes = {text: read_source(task, text).code for task in tasks for text in solutions.get(task.hash, ())}
    backends = {text: backend_for_code(code, configured) for text, code in codes.items()}
    names = {text: name for task, texts in solutions.items() for text, name in zip(texts, files[task], strict=True)}
    counts = Counter(backends[text] for texts in solutions.values() for text in texts)
    for backend in sorted(counts.keys() - {configured}):
        example = printable(next(names[text] for text in backends if backends[text] == backend))
        found = f"Solutions in {BACKENDS[backend].language}: {counts[backend]}, such as {example}."
        _check_usable(config, backend, found)
        log.warning("%s They are graded with grader.backend=%s.", found, backend)
    main = counts.most_common(1)[0][0]
    return changed(config, "grader", backend=main), {text: name for text, name in backends.items() if name != main}


def _check_usable(config: Config, backend: str, found: str) -> None:
    try:
        check_backend(config.pool, validate(GraderConfig, config.grader.model_dump() | {"backend": backend}))
    except UserError as error:
        raise UserError(f"{found} {error}") from None
