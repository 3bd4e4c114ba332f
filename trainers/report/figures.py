"""Laying plots out as figures, for the page and for a paper."""

import io
import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kernelgym.errors import UserError
from kernelgym.files import DATA
from trainers.report import plots, searches
from trainers.report.study import Study
from trainers.report.tables import title

Panel = Callable[[Axes], None]
_STYLE = ["default", str(DATA / "report" / "plots.mplstyle")]
_OUTCOMES = ("correct", "fast@1.2", "hack")
_LEARNING = [f"{split}/{key}" for split in ("train", "eval") for key in ("reward", *_OUTCOMES)]
_HEALTH = ("entropy", "grad_norm", "reply_tokens", "logprob_gap", "no_signal", "masked_prs", "masked_mrs", "coverage")
_VIEWS = {"turn1": "First turn", "last": "Last turn", "best": "Best turn"}


def page_figures(study: Study) -> dict[str, str]:
    """Return the page's figures as SVG, by name. One with nothing to show is left out."""
    panels = {
        "variants": _variants(study),
        "search": _searches(study),
        "learning": _curves(study, _LEARNING),
        "results": _results(study),
        "statuses": _statuses(study),
        "health": _curves(study, [f"train/{key}" for key in _HEALTH]),
    }
    with style.context(_STYLE):
        return {name: _svg(_figure(drawn, 12.5)) for name, drawn in panels.items() if drawn}


def write_figure(study: Study, out: Path) -> None:
    panels = _curves(study, ["train/fast@1.2", "train/hack"]) + _variants(study) if study.variants else _results(study)
    panels = _searches(study) or panels
    notes = ["Speedups are the simulator's estimates, not measurements."] * study.estimated
    notes += [textwrap.fill(f"Warning: {text}", 140, break_on_hyphens=False) for text in study.warnings]
    with style.context(_STYLE):
        figure = _figure(panels or [_nothing], 12.5 if len(panels) > 2 else 9)
        figure.supxlabel("\n".join(notes), x=0.008, ha="left", fontsize=8.5, color="#59636e")
        figure.savefig(image := io.BytesIO(), format="pdf" if out.suffix.lower() == ".pdf" else "png", dpi=200)
    save(out, image.getvalue())


def save(out: Path, content: bytes) -> None:
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_bytes(content)
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror}.") from None


def _curves(study: Study, keys: Sequence[str]) -> list[Panel]:
    logged = (key for key in keys if any(study.curves(label, key) for label in study.labels))
    return [partial(plots.learning_curve, study=study, key=key) for key in logged]


def _searches(study: Study) -> list[Panel]:
    budgets = searches.BUDGETS if any(run.trees for run in study.runs) else ()
    return [partial(plots.best_time, study=study, budget=budget) for budget in budgets]


def _variants(study: Study) -> list[Panel]:
    keys = ("eval/fast@1.2", "eval/hack") if study.variants else ()
    return [partial(plots.by_variant, study=study, key=key) for key in keys]


def _statuses(study: Study) -> list[Panel]:
    panels: list[Panel] = []
    for label in study.labels:
        runs = study.seeds(label)
        if kind := next((kind for kind in ("train", "eval", "collect") for run in runs if run.of(kind)), None):
            panels.append(partial(plots.statuses, label=label, runs=runs, kind=kind))
    return panels


def _results(study: Study) -> list[Panel]:
    """Return the panels of final results. One run gets a line per view and metric, and several get a line each."""
    finals = {label: (study.labels.index(label), seeds) for label, seeds in study.finals.items()}
    if len(study.labels) == 1 and finals:
        ((_, seeds),) = finals.values()
        views = {name: (at, [seed.speedups[view] for seed in seeds]) for at, (view, name) in enumerate(_VIEWS.items())}
        keys = {title(key, study.estimated): (at, seeds, key) for at, key in zip((2, 0, 1), _OUTCOMES, strict=True)}
        fast = partial(plots.fast_curves, lines=views, estimated=study.estimated)
        return [_titled(fast, "Fast@p", True), _titled(partial(plots.by_turn, lines=keys), "Results by turn", True)]
    lines = {label: (at, [seed.speedups["last"] for seed in seeds]) for label, (at, seeds) in finals.items()}
    panels = [_titled(partial(plots.fast_curves, lines=lines, estimated=study.estimated), "Fast@p, last turn")]
    for key in _OUTCOMES:
        draw = partial(plots.by_turn, lines={label: (*line, key) for label, line in finals.items()})
        panels.append(_titled(draw, f"{title(key, study.estimated)} by turn"))
    return panels if finals else []


def _titled(panel: Panel, text: str, own_legend: bool = False) -> Panel:
    def draw(axes: Axes) -> None:
        panel(axes)
        axes.set_title(text)
        if own_legend:
            axes.legend()

    return draw


def _nothing(axes: Axes) -> None:
    axes.text(0.5, 0.5, "No results yet", ha="center")
    axes.set_axis_off()


def _figure(panels: Sequence[Panel], width: float) -> Figure:
    columns = min(len(panels), 4 if len(panels) not in (5, 6) else 3)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(width, 2.6 * rows + 0.6), layout="constrained")
    for number, draw in enumerate(panels, 1):
        draw(figure.add_subplot(rows, columns, number))
    shared = (axes.get_legend_handles_labels() for axes in figure.axes if not axes.get_legend())
    legend = {label: handle for pair in shared for handle, label in zip(*pair, strict=True)}
    if legend:
        across = max(1, 130 // (max(map(len, legend)) + 6))
        figure.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=min(len(legend), across))
    return figure


def _svg(figure: Figure) -> str:
    figure.savefig(text := io.StringIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return "<svg" + text.getvalue().partition("<svg")[2]
