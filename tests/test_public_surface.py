"""Everything that was released must keep working. `public_surface.yaml` lists it."""

import ast
import dataclasses
import pkgutil
import subprocess
import sys
import tomllib
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import gymnasium
import pytest
import typer
import yaml

from docs.config_reference import keys
from kernelgym.backends.registry import BACKENDS
from kernelgym.cli.app import add_commands, app
from kernelgym.config import ServeConfig
from kernelgym.files import CONFIGS, DATA
from rewards import verdict
from tests.support.helpers import ROOT
from tests.support.serving import serving
from trainers.config import Config

RELEASED = yaml.safe_load(Path(__file__).with_name("public_surface.yaml").read_text())


def missing(released, present):
    return sorted(set(released) - set(present))


def test_commands_and_their_flags():
    add_commands()
    root = typer.main.get_command(app)
    for line, flags in RELEASED["commands"].items():
        command = root
        for word in line.split()[1:]:
            command = command.commands[word]
        assert missing(flags, (flag for parameter in command.params for flag in parameter.opts)) == [], line


def test_config_keys():
    released = [f"{section}.{key}".lstrip(".") for section, names in RELEASED["config_keys"].items() for key in names]
    assert missing(released, dict(keys(Config))) == []
    for_serve = [key for key in released if key.partition(".")[0] in ("seed", "grader", "pool")]
    assert missing(for_serve, dict(keys(ServeConfig))) == []


def test_backends_and_extras():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(RELEASED["backends"]) <= set(BACKENDS)
    assert {*RELEASED["extras"], *(name for name, spec in BACKENDS.items() if spec.extra)} <= set(extras)


def test_shipped_configs_recipes_and_prompts():
    files = [CONFIGS / f"{name}.yaml" for name in RELEASED["configs"]]
    files += [DATA / "recipes" / f"{name}.yaml" for name in RELEASED["recipes"]]
    files += [DATA / "prompts" / name / "task.j2" for name in RELEASED["prompts"]]
    assert [file for file in files if not file.is_file()] == []


def test_service_routes(pool):
    with serving(pool) as client:
        paths = client.get("/openapi.json").json()["paths"]
    routes = [f"{method.upper()} {path}" for path, methods in paths.items() for method in methods]
    assert missing(RELEASED["routes"], routes) == []


def test_verdict_fields_and_statuses():
    for record, names in RELEASED["verdict_fields"].items():
        assert missing(names, (field.name for field in dataclasses.fields(getattr(verdict, record)))) == [], record
    assert missing(RELEASED["statuses"], verdict.Status) == []


def test_the_environments_id_leads_to_the_released_classes():
    spec = gymnasium.spec("KernelGym-v0")
    assert pkgutil.resolve_name(spec.entry_point) is pkgutil.resolve_name("kernelgym.env:KernelEnv")
    assert pkgutil.resolve_name(spec.vector_entry_point) is pkgutil.resolve_name("kernelgym.vector_env:KernelVectorEnv")
    agent = gymnasium.spec("KernelAgent-v0")
    assert pkgutil.resolve_name(agent.entry_point) is pkgutil.resolve_name("kernelgym.env:AgentEnv")


@pytest.mark.parametrize("module", RELEASED["imports"])
def test_import_paths(module):
    assert [name for name in RELEASED["imports"][module] if not hasattr(import_module(module), name)] == []


def test_the_verifiers_adapters_classes():
    """This reads the source, because only `make test-verifiers` has the library that the adapter imports."""
    tree = ast.parse(Path(find_spec("kernelgym.adapters.verifiers").origin).read_text())
    assert missing(RELEASED["verifiers_names"], (node.name for node in tree.body if type(node) is ast.ClassDef)) == []


def test_the_scripts_that_the_docs_name_exist():
    assert [name for name in RELEASED["scripts"] if not find_spec(name)] == []


@pytest.mark.slow
def test_the_scripts_that_the_docs_name_can_be_imported():
    subprocess.run([sys.executable, "-c", f"import {', '.join(RELEASED['scripts'])}"], cwd=ROOT, check=True)
