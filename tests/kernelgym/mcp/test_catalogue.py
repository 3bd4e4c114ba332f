"""Which tasks a server offers, and that it reads nothing else."""

import json

import pytest

from kernelgym import UserError, load_tasks
from kernelgym.mcp.catalogue import MAX_LISTED, Catalogue
from tests.support.helpers import task


def put(path, forward="return x.relu()"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(task(forward).source)


def refusal(catalogue, name):
    with pytest.raises(UserError) as error:
        catalogue.task(name)
    return str(error.value)


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    put(tmp_path / "served/level1/1_relu.py")
    put(tmp_path / "served/level2/1_tanh.py", "return x.tanh()")
    put(tmp_path / "served-not/secret.py", "return x.exp()")
    return tmp_path


@pytest.mark.parametrize("name", ["builtin/softmax", "softmax", "builtin:name=softmax"])
def test_built_in_tasks_need_no_source(name):
    assert [Catalogue().task(name)] == load_tasks("builtin/softmax")


def test_a_served_task_has_many_names(tree):
    catalogue, relative = Catalogue(["served"]), "level1/1_relu.py"
    names = ["1_relu", relative, f"served/{relative}", f"{tree}/served/{relative}", "served:level=1:id=1"]
    names += ["served/level1", task("return x.relu()").hash]
    assert {catalogue.task(name).name for name in names} == {"1_relu"}
    assert "1_relu, 1_tanh" in refusal(catalogue, "served")
    assert "Did you mean '1_relu'?" in refusal(catalogue, "1_rellu")


@pytest.mark.parametrize(
    "name",
    [
        *("{tree}/served-not/secret.py", "served-not/secret.py", "../served-not/secret.py", "secret", "served-not"),
        *("served/../served-not/secret.py", "builtin/../served-not/secret.py", "~/served-not/secret.py"),
        *("served/link.py", "served/linked/secret.py", "served/linked", "served-not/back/level1"),
        *("hf:{tree}/served-not", "served-*/*.py", "served-not:name=sec*", ".:name=secret", "served/..:level=1"),
    ],
)
def test_another_path_is_refused_alike_whether_or_not_it_exists(tree, name, monkeypatch):
    monkeypatch.setenv("HOME", str(tree))
    (tree / "served/link.py").symlink_to(tree / "served-not/secret.py")
    (tree / "served/linked").symlink_to(tree / "served-not")
    (tree / "served-not/back").symlink_to(tree / "served")
    name = name.format(tree=tree)
    while_it_exists = refusal(Catalogue(["served"]), name)
    (tree / "served-not").rename(tree / "gone")
    assert refusal(Catalogue(["served"]), name) == while_it_exists
    assert "`kernelgym mcp FOLDER`" in while_it_exists


def test_a_plain_server_does_not_read_its_working_folder(tree):
    assert "started with (none)" in refusal(Catalogue(), "served/level1/1_relu.py")


def test_a_folder_is_listed_without_the_links_that_lead_out(tree):
    (tree / "served/level1/link.py").symlink_to(tree / "served-not/secret.py")
    (tree / "served/level1/loop.py").symlink_to(tree / "served/level1/loop.py")
    (tree / "served/level1/up").symlink_to(tree / "served")
    (tree / "served/level2/2_inside.py").symlink_to(tree / "served/level1/1_relu.py")
    catalogue = Catalogue(["served"])
    assert catalogue.listing("served").split("\n")[1:] == [
        "1_relu  (level 1)",
        "1_tanh  (level 2)",
        "2_inside  (level 2)",
    ]
    assert "No task of served has name=link" in refusal(catalogue, "served:name=link")
    assert Catalogue(["served", "served-not"]).task("link").hash == task("return x.exp()").hash


def test_a_link_that_leads_out_is_found_behind_one_that_does_not(tree):
    (tree / "served/.store/level1").mkdir(parents=True)
    (tree / "served/.store/level1/link.py").symlink_to(tree / "served-not/secret.py")
    (tree / "served/KernelBench").symlink_to(tree / "served/.store")
    assert [task.name for task in load_tasks("served")] == ["link"]
    assert "link" not in Catalogue(["served"]).listing()


@pytest.mark.parametrize("name", ["served/problem", "served/problem/definition.json"])
def test_a_problem_cannot_take_its_workloads_from_outside(tree, name):
    (tree / "served/problem").mkdir()
    (tree / "served/problem/definition.json").write_text("{}")
    (tree / "served/problem/workload.jsonl").symlink_to(tree / "served-not/secret.py")
    assert "a link that leads outside" in refusal(Catalogue(["served"]), name)


def test_a_source_with_filters_offers_only_what_passes_them(tree):
    catalogue = Catalogue(["served:level=1"])
    assert catalogue.task("served:level=1:id=1").name == catalogue.task("1_relu").name == "1_relu"
    for name in "1_tanh", "served:level=2", "served/level2/1_tanh.py", "served:level=1,2":
        assert "offers no task" in refusal(catalogue, name)
    assert "No task of served:level=1 has level=2" in refusal(catalogue, "served:level=1:level=2")


def test_a_folder_is_read_as_it_is_now(tree):
    (tree / "new").mkdir()
    catalogue = Catalogue(["new", "served"])
    assert "holds no task files" in catalogue.listing() and "1_relu" in catalogue.listing()
    for forward in "return x.sin()", "return x.sinh()":
        put(tree / "new/mine.py", forward)
        assert forward in catalogue.task("mine").source


def test_tasks_that_share_a_name_are_listed_by_hash(tree):
    put(tree / "served/level2/1_relu.py", "return x.relu() + 1")
    catalogue = Catalogue(["served"])
    names = [line.split()[0] for line in catalogue.listing("served").split("\n")[1:]]
    assert [catalogue.task(name) for name in names] == load_tasks("served")
    assert names[0] in refusal(catalogue, "1_relu")


def test_a_long_list_is_cut_and_says_how_to_see_the_rest(tree):
    rows = ({"name": f"t{n}", "id": n, "code": task(f"return x + {n}").source} for n in range(MAX_LISTED + 5))
    (tree / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    catalogue = Catalogue(["rows.jsonl"])
    assert "There are 5 more. Add filters" in catalogue.listing()
    assert catalogue.listing(f"rows.jsonl:id={MAX_LISTED}").endswith(f"\nt{MAX_LISTED}")


@pytest.mark.parametrize("name", ["", "a\0b", task().source, "x" * 5000])
def test_text_that_is_no_name_is_explained(name):
    assert "by its name or path" in refusal(Catalogue(), name)
