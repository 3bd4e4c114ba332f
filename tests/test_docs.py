import re
import shlex

import pytest
import typer

from docs.config_reference import keys
from kernelgym import Task, Verdict
from kernelgym.cli.app import add_commands, app
from kernelgym.config import CHECKS
from rewards.attempt import Attempt
from rewards.verdict import Status
from tests.support.cli import run_in_process
from tests.support.helpers import ROOT, solution
from trainers.config import Config

PRINTED = {"environment.md": "no_code", "grading.md": "hack", "agents.md": "compile_error"}


def snippets(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(("page", "printed"), PRINTED.items())
def test_snippets_run(page, printed, capsys):
    for snippet in snippets(page):
        exec(snippet, {})
        assert printed in capsys.readouterr().out


def test_the_example_score_runs():
    exec(*snippets("plugins.md"), names := {})
    correct = Verdict(status=Status.CORRECT, speedup=2.0, coverage=1.0)
    assert names["length_penalty"](correct, Attempt(tokens=50)) == 3.5


def test_the_page_on_plug_ins_quotes_the_example_files_whole():
    page = (ROOT / "docs" / "plugins.md").read_text()
    assert all((ROOT / "examples" / name).read_text() in page for name in ("my_plugins.py", "my_ablation.yaml"))


def test_the_example_task_is_usable(grader):
    (source,) = snippets("tasks.md")
    accepting = solution().replace("    def forward", "    def __init__(self, _): super().__init__()\n    def forward")
    assert grader.grade(Task("example", source), accepting).status == "incorrect"


def test_every_check_is_described():
    assert [name for name in CHECKS if f"| `{name}` |" not in (ROOT / "docs" / "grading.md").read_text()] == []


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = [
    shlex.split(line, comments=True)
    for page in PAGES
    for line in re.findall(r"^(?:\$ )?kernelgym (.*)", page.read_text().replace("\\\n", ""), re.MULTILINE)
]


def test_every_command_has_real_options_and_config_keys():
    known = {"recipe", *dict(keys(Config))}
    add_commands()
    for words in COMMANDS:
        command = typer.main.get_command(app)
        for word in words:
            command = getattr(command, "commands", {}).get(word, command)
        assert not hasattr(command, "commands"), words
        options = {option for parameter in command.params for option in parameter.opts}
        assert {word for word in words if word.startswith("--")} <= options, words
        named = (re.sub(r"^(grader\.shapes)\.\w+", r"\1", word) for word in words)  # its keys are a task's own
        assert {key[1] for word in named if (key := re.match(r"([a-z_.]+)=", word))} <= known, words


@pytest.mark.parametrize(
    "words", sorted({tuple(c) for c in COMMANDS if c[0] == "check" and "builtin/" in c[1]}), ids=" ".join
)
def test_checks_run(words, configured):
    assert run_in_process(*words, configured=configured).returncode == 0


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, (page.name, path, anchor)
