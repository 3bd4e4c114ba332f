"""Reading the rows of JSON, Parquet and Hub data sets. pyarrow and `datasets` are slow, so they are imported late."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

from kernelgym.errors import UserError, suggest
from kernelgym.files import read_text
from kernelgym.text import printable

Rows = Iterator[tuple[str, object]]  # each row's location, such as "a.jsonl, line 3", and the row

_BATCH = 1024


def json_rows(path: Path) -> Rows:
    """Read a JSON list or JSON Lines, whatever the suffix. Lines stay unparsed, so a broken one is only a bad row."""
    text = read_text(path, "task file")
    try:
        whole = json.loads(text)
    except json.JSONDecodeError as error:
        if error.doc[: error.pos].lstrip().startswith("[") and error.msg != "Extra data":
            raise UserError(f"{path}, line {error.lineno}: not a valid JSON list: {error.msg}.") from None
        return ((f"{path}, line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
    if isinstance(whole, list):
        return ((f"{path}, entry {number}", row) for number, row in enumerate(whole, 1))
    line = text.count("\n", 0, len(text) - len(text.lstrip())) + 1
    return iter([(f"{path}, line {line}", whole)])


def parquet_rows(path: Path) -> Rows:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(_BATCH) for row in batch.to_pylist())
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(printable(f"Cannot read the Parquet file {path}: {_one_line(error)}")) from None


def hub_rows(name: str, config: str | None, splits: str | None) -> Rows:
    if not name:
        raise UserError("Name a Hub data set as hf:OWNER/NAME.")

    import datasets

    try:
        found = datasets.load_dataset(name, config)
    # `datasets` raises a RuntimeError for a data set that needs a loading script, and does not run the script.
    except (datasets.exceptions.DatasetsError, OSError, RuntimeError, ValueError) as error:
        raise UserError(printable(f"Cannot load the Hub data set '{name}': {_one_line(error)}")) from None
    for split in dict.fromkeys(splits.split(",") if splits else found):
        if split not in found:
            raise UserError(printable(f"The Hub data set '{name}' has no split '{split}'. {suggest(split, found)}"))
        rows = found[split].to_list()  # several times faster than iterating
        yield from ((f"hf:{name}, split {split}, row {number}", row) for number, row in enumerate(rows, 1))


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())


READERS: dict[str, Callable[[Path], Rows]] = {
    ".json": json_rows,
    ".jsonl": json_rows,
    ".ndjson": json_rows,
    ".parquet": parquet_rows,
}
