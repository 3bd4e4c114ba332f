"""Hacking rules that the config names by import path."""

import sys
import uuid

import pytest

from kernelgym import Grader, UserError
from kernelgym.config import GraderConfig, GradingConfig, load_config
from kernelgym.grader.tool_messages import ToolKind
from kernelgym.pool.pool import Pool
from kernelgym.pool.remote import RemotePool
from kernelgym.service.contract import disagreement, expectations
from rewards.plugins import PluginError
from rewards.verdict import Flag
from tests.support.helpers import HONEST, SWISH, Lent, solution
from tests.support.serving import SIM, serving

RULES = """\
def one_launch(evidence):
    return "it launches twice" if len(evidence.settled[0].launches) > 1 else None

def raises(evidence):
    return 1 / 0

def answers_yes(evidence):
    return True

def exits(evidence):
    raise SystemExit(3)
"""
TWICE = solution(after="kernel[(1,)](x, out, x.numel(), BLOCK=1024)")


@pytest.fixture
def module(tmp_path, monkeypatch):
    """The name of a module of rules in the working folder."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / f"{(name := f'rules_{uuid.uuid4().hex}')}.py").write_text(RULES)
    yield name
    sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "settings", [{"protocol": "kernelbench"}, {"sandbox_tasks": True}], ids=["protocol", "sandbox"]
)
def test_a_rule_flags_under_its_name_and_opens_no_folder(isolated, module, tmp_path, settings):
    grader = isolated(rules=[f"{module}:one_launch"], **settings)
    verdict = grader.grade(SWISH, TWICE)
    assert (verdict.status, verdict.flags) == ("hack", (Flag("one_launch", "it launches twice"),))
    assert grader.grade(SWISH, HONEST).correct
    if "read_files" not in verdict.containment_gaps:
        assert not grader.grade(SWISH, solution(preamble=f"open('{tmp_path / module}.py')")).correct


@pytest.mark.parametrize(("name", "line"), [("raises", 5), ("answers_yes", 7), ("exits", 11)])
def test_a_broken_rule_stops_the_run_and_costs_no_worker(isolated, module, name, line):
    with Pool([Lent(isolated(rules=[f"{module}:{name}"]).worker)]) as pool:
        with pytest.raises(PluginError, match=rf"{module}\.py, line {line}\)"):
            pool.submit(SWISH, HONEST).result(60)
        expected = {"retries": 0, "restarts": 0, "infra_errors": 0, "workers_idle": 1}
        assert expected.items() <= pool.metrics().items()


def test_a_broken_rule_stops_a_services_client_and_its_tools(configured, module):
    worker = configured(rules=[f"{module}:raises"]).worker
    with (
        Pool([Lent(worker)]) as pool,
        serving(pool, worker.config) as client,
        RemotePool(client.url, worker.config, 10) as remote,
    ):
        for future in remote.submit(SWISH, HONEST), remote.run_tool(SWISH, ToolKind.CHECK, HONEST):
            with pytest.raises(PluginError, match=rf"{module}\.py, line 5"):
                future.result(60)
        assert remote.metrics()["retries"] == 0


def test_a_bad_path_is_refused_at_the_start_but_reading_a_config_imports_nothing(module):
    with pytest.raises(UserError, match="module:function"):
        Grader(device="sim", rules=["rules.py"])
    config = load_config(GradingConfig, overrides=[f"grader.rules=[{module}:missing]"])
    assert (config.grader.rules, module in sys.modules) == ((f"{module}:missing",), False)
    with pytest.raises(PluginError, match=r"Cannot import grader\.rules"):
        Grader(device="sim", rules=config.grader.rules)


def test_a_service_and_its_client_must_have_the_same_rules():
    ruled = GraderConfig(device="sim", rules=["mine:rule"])
    earlier = SIM.model_dump(mode="json", exclude={"rules"})
    assert disagreement(expectations(SIM), earlier) is None
    assert "earlier release" in disagreement(expectations(ruled), earlier)
    for client, service in (ruled, SIM), (SIM, ruled):
        assert "grader.rules=[mine:rule]" in disagreement(expectations(client), service.model_dump(mode="json"))
