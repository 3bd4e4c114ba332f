"""Writing the HTML page. Jinja or Pygments escapes all text, and the page's policy lets only its own script run."""

import gzip
import json
from base64 import b64encode
from collections.abc import Sequence
from functools import lru_cache
from hashlib import sha256
from pathlib import Path

import jinja2
from markupsafe import Markup
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexer import inherit
from pygments.lexers.diff import DiffLexer
from pygments.lexers.python import PythonLexer
from pygments.token import Name

from kernelgym.files import DATA
from kernelgym.tasks.workloads import describe_axes
from kernelgym.text import strip_controls
from trainers.report import browser, searches, tables
from trainers.report.figures import page_figures, save
from trainers.report.plots import STATUS_COLOURS
from trainers.report.results import describe_errors
from trainers.report.study import Study

_ASSETS = DATA / "report"
_FORMATTER = HtmlFormatter(nowrap=True, style="default")


class _KernelLexer(PythonLexer):
    """A Python lexer that reads `@triton.jit` as one decorator. Pygments would end it at the dot."""

    tokens = {"name": [(r"@[\w.]+", Name.Decorator), inherit]}  # noqa: RUF012


_LEXERS = {"python": _KernelLexer(stripnl=False), "diff": DiffLexer()}


def write_page(study: Study, out: Path) -> None:
    templates, entries = _templates(), browser.browsed(study)
    episode = templates.get_template("episode.html.j2")
    # Highlighted code is many times its source's size, and repeats itself.
    details = gzip.compress(json.dumps([episode.render(entry=entry) for entry in entries]).encode(), 6, mtime=0)
    script = (_ASSETS / "browser.js").read_text(encoding="utf-8")
    page = templates.get_template("page.html.j2").render(
        study=study,
        figures={name: Markup(svg) for name, svg in page_figures(study).items()},
        entries=entries,
        episodes_read=sum(batch.episodes for run in study.runs for batch in run.batches),
        details=b64encode(details).decode(),
        script=Markup(script),
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
        code_styles=Markup("\n".join(_FORMATTER.get_token_style_defs(".code"))),  # type: ignore[no-untyped-call]
    )
    save(out, page.encode(errors="replace"))  # a reply may hold half of a surrogate pair


def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: strip_controls(value) if type(value) is str else value,
    )
    templates.globals.update(tables=tables, browser=browser, searches=searches, status_colours=STATUS_COLOURS)
    templates.filters.update(highlighted=_highlighted, clipped=browser.clipped, number=_number)
    templates.filters.update(numbered=_numbered, described_errors=describe_errors, described_axes=describe_axes)
    return templates


@lru_cache(maxsize=256)
def _highlighted(code: str, language: str = "python") -> Markup:
    return Markup(highlight(strip_controls(code), _LEXERS[language], _FORMATTER))


def _numbered(lines: Sequence[tuple[int | None, str]], marked: int | None) -> Markup:
    """Highlight lines of code, each after its number."""
    coloured = _highlighted("\n".join(text for _, text in lines) + "\n").split("\n")
    row = Markup('<span class="line{}"><span class="number">{}</span>{}</span>')
    return Markup().join(
        row.format(" failing" * (number is not None and number == marked), number or "", html)
        for (number, _), html in zip(lines, coloured, strict=False)
    )


def _number(value: float | None, spec: str = ".2f") -> str:
    return "-" if value is None else format(value, spec)
