"""`kernelgym.apply`, `verify` and `package`. Here the kernels are stand-ins; `test_walkthrough.py` has real ones."""

import copy
import json
import shutil

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrize import register_parametrization

import kernelgym
from kernelgym import UserError
from kernelgym.deploy.timing import paired_speedup
from tests.support import models
from tests.support.cli import run_in_process
from tests.support.helpers import ROOT
from tests.support.models import Net, captured, put_kernel

pytestmark = pytest.mark.xdist_group("apply")
NAMES = "Norm", "Mlp", "mix"
MODEL = "tests.support.models:net"


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("captured")
    captured(folder, MODEL, "grader.shapes.batch=[1,4]", "grader.shapes.length=[8,32]", "grader.backward=true")
    return folder


@pytest.fixture
def folder(tasks, tmp_path):
    torch.manual_seed(0)
    folder = shutil.copytree(tasks, tmp_path / "net")
    for name in NAMES:
        put_kernel(folder, name)
    return folder


def changed(folder, name, old, new, **proof):
    text = (folder / "kernels" / f"{name}.py").read_text()
    assert old in text
    put_kernel(folder, name, text.replace(old, new), **proof)


def step(model, x):
    output = model(x)
    return output, torch.autograd.grad((output * torch.linspace(-1, 1, 32)).sum(), list(model.parameters()))


def test_kernels_share_the_weights_keep_the_keys_and_can_be_undone(folder):
    model, x, code = Net().eval(), torch.randn(3, 11, 32), models.mix.__code__
    other, keys, state = copy.deepcopy(model), list(model.state_dict()), torch.get_rng_state()
    applied = kernelgym.apply(model, folder)
    assert list(model.state_dict()) == keys and torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(step(model, x), step(other, x))
    assert (applied.calls, applied.fallbacks) == (dict.fromkeys(NAMES, 2), {})  # and none from the other model
    other = Net().eval()
    model.load_state_dict(other.state_dict(), assign=True)
    torch.testing.assert_close(step(model, x), step(other, x))
    torch.testing.assert_close(step(copy.deepcopy(model), x), step(other, x))
    with pytest.raises(UserError, match="undo"):
        kernelgym.apply(model, folder)
    with pytest.raises(UserError, match="Mlp"):
        applied.use_only(["mlp"])
    applied.undo()
    model(x)
    assert applied.calls == dict.fromkeys(NAMES, 6) and models.mix.__code__ is code
    assert not any("forward" in vars(module) for module in model.modules())


def under_autocast(model, x):
    with torch.autocast("cpu"):
        return model(x)


def after(change):
    return lambda model, x: (change(model.blocks[0]), model(x))[1]


@pytest.mark.parametrize(
    ("call", "kernel", "reason"),
    [
        (lambda model, x: model(x.repeat(1, 5, 1)), "Norm", "other sizes"),
        (lambda model, x: model.double()(x.double()), "Mlp", "other types"),
        (lambda model, x: model(x.transpose(0, 1).contiguous().transpose(0, 1)), "Norm", "another memory layout"),
        (lambda model, x: model.blocks[0](x, torch.ones(32, requires_grad=True)), "mix", "not verified"),
        (under_autocast, "Mlp", "autocast"),
        (after(lambda block: setattr(block.mlp, "up", nn.Sequential(block.mlp.up, nn.ReLU()))), "Mlp", "replaced"),
        (after(lambda block: setattr(block.mlp.up, "forward", lambda x: x.repeat(1, 1, 2))), "Mlp", "patched"),
        (after(lambda block: setattr(block.norm, "eps", 0.5)), "Norm", "settings"),
        (after(lambda block: register_parametrization(block.norm, "weight", nn.Tanh())), "Norm", "computed"),
    ],
)
def test_outside_what_was_verified_the_original_runs_and_that_is_said_once(folder, caplog, call, kernel, reason):
    model, x = Net().eval(), torch.randn(2, 8, 32)
    other = copy.deepcopy(model)
    with kernelgym.apply(model, folder) as applied:
        for _ in range(2):
            torch.testing.assert_close(call(model, x), call(other, x))
    assert any(reason in text for text in applied.fallbacks[kernel])
    assert sum(f"kernel {kernel}," in line and reason in line for line in caplog.messages) == 1


def test_a_forward_that_another_library_has_set_is_left_alone(folder):
    model = Net().eval()
    model.blocks[0].norm.forward = torch.sin
    with kernelgym.apply(model, folder) as applied:
        model(torch.randn(2, 8, 32))
    assert applied.calls["Norm"] == 1 and model.blocks[0].norm.forward is torch.sin


def test_second_derivatives_are_refused_and_not_lost(folder):
    with kernelgym.apply(model := Net().eval(), folder), pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(model(torch.randn(2, 8, 32)).sum(), list(model.parameters()), create_graph=True)


def test_modes_helpers_and_constants_inside_a_part_count(tmp_path, monkeypatch):
    captured(tmp_path, "tests.support.models:moody", "grader.training_mode=true", "grader.backward=true")
    put_kernel(tmp_path, "Moody")
    assert ".data.tril_(0)" in (tmp_path / "Moody.py").read_text()
    model, x = models.moody()
    with kernelgym.apply(model, tmp_path) as applied:
        model(x)
        model[0].noise.eval()
        model(x)
    assert (applied.calls["Moody"], list(applied.fallbacks["Moody"].values())) == (3, [1])
    for name, value in (("LOUDNESS", 0.3), ("louder", models.mix)):
        with monkeypatch.context() as patch, pytest.raises(UserError, match=f"uses {name}, which is different"):
            patch.setattr(models, name, value)
            kernelgym.apply(model, tmp_path)


def test_a_function_that_gets_other_arguments_falls_back(folder, monkeypatch):
    with kernelgym.apply(model := Net().eval(), folder) as applied:
        original = models.mix
        monkeypatch.setattr(models, "mix", lambda x, table: original(x, table, scale=2.0))
        model(torch.randn(2, 8, 32))
    assert applied.fallbacks == {"mix": {"it was verified for other arguments": 2}}


def test_a_forward_only_kernel_never_loses_a_gradient_and_never_goes_stale(folder):
    cached = "* self.__dict__.setdefault('kept', self.weight.clone())).detach()"
    changed(folder, "Norm", "return x *", "return (x *")
    changed(folder, "Norm", "+ self.eps) * self.weight", f"+ self.eps) {cached}", backward=False)
    model, x = Net().eval(), torch.randn(2, 8, 32)
    other = copy.deepcopy(model)
    with kernelgym.apply(model, folder) as applied:
        torch.testing.assert_close(step(model, x), step(other, x))
        assert applied.calls["Norm"] == 0
        for scale in (1, 3):
            with torch.no_grad():
                for one in (model, other):
                    one.blocks[0].norm.weight *= scale
                torch.testing.assert_close(model(x), other(x))
    assert applied.calls["Norm"] == 4


def test_a_kernel_is_given_contiguous_upstream_gradients(folder):
    check = "out = (x * table + x.flip(-1)).contiguous() * scale\n"
    check += "    out.grad_fn.register_prehook(lambda g: SEEN.append(g[0].is_contiguous()))"
    changed(folder, "mix", "return (x * table + x.flip(-1)) * scale, None", f"{check}\n    return out, None")
    changed(folder, "mix", "import torch\n", "import torch\nSEEN = torch.kernelgym_seen = []\n")
    with kernelgym.apply(model := Net().eval(), folder):
        step(model, torch.randn(2, 8, 32))
    assert vars(torch).pop("kernelgym_seen") == [True, True]


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_the_swapped_model_compiles_as_one_graph(folder, backend):
    changed(folder, "Mlp", "self.up(x).tanh()", "self.up(x).tanh() * 2")  # which shows that the kernel is what runs
    with kernelgym.apply(model := Net().eval(), folder):
        compiled = torch.compile(model, fullgraph=True, backend=backend)
        for x in (torch.randn(2, 8, 32), torch.randn(3, 17, 32), torch.randn(3, 40, 32)):  # the last is out of range
            torch.testing.assert_close(step(compiled, x), step(model, x), rtol=1e-4, atol=1e-3)
    torch.compiler.reset()


@pytest.mark.parametrize("model", [Net(dim=48), Net(eps=1e-3), Net().blocks[0], nn.Linear(2, 2)])
def test_a_folder_for_another_model_is_refused(folder, model):
    with pytest.raises(UserError, match="made for another model"):
        kernelgym.apply(model, folder)


def test_a_model_in_another_type_is_the_same_model(folder):
    with kernelgym.apply(model := Net().bfloat16().eval(), folder) as applied:
        model.float()(torch.randn(2, 8, 32))
    assert applied.calls == dict.fromkeys(NAMES, 2)


def test_changed_text_is_refused_before_it_runs_but_other_line_ends_are_no_change(folder):
    file = folder / "kernels" / "Norm.py"
    text = file.read_text()
    file.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    kernelgym.apply(Net(), folder).undo()
    file.write_text(text + "raise SystemExit\n")
    with pytest.raises(UserError, match="has changed since it was verified"):
        kernelgym.apply(Net(), folder)
    put_kernel(folder, "Norm", text)
    manifest = folder / "capture.json"
    manifest.write_text(manifest.read_text().replace('"length": 32', '"length": 4096'))
    with pytest.raises(UserError, match="verified for another task"):
        kernelgym.apply(Net(), folder)


def test_verify_drops_wrong_and_slow_kernels(folder, monkeypatch):
    monkeypatch.setattr("kernelgym.deploy.timing.SECONDS", 0)
    changed(folder, "Norm", "* self.weight\n", "* self.weight.detach()\n")
    changed(folder, "mix", "* scale, None", "* scale * 1.01, None")
    changed(folder, "Mlp", "return self.down", "__import__('time').sleep(0.02)\n        return self.down")
    done = run_in_process(
        "verify", MODEL, folder, "grader.backend=cpp", "grader.shapes.length=8", "grader.shapes.batch=2"
    )
    dropped = {name: json.loads((folder / "kernels" / f"{name}.json").read_text())["dropped"] for name in NAMES}
    assert "the gradient of blocks.0.norm.weight is missing" in dropped["Norm"], done.stdout
    assert ("is off by" in dropped["mix"], "does not help" in dropped["Mlp"], done.returncode) == (True, True, 1)
    assert kernelgym.apply(Net(), folder).calls == {}


def test_the_interval_of_paired_times_holds_the_truth_about_95_times_in_100():
    generator = torch.Generator().manual_seed(0)
    times = (torch.randn(400, 2, 20, generator=generator) * 0.2).exp() * torch.tensor([[1.5], [1.0]])
    held = sum(speedup.low <= 1.5 <= speedup.high for speedup in (paired_speedup(*pair) for pair in times.tolist()))
    assert 370 <= held <= 396


def test_the_kernels_library_loads_a_package(folder, tmp_path, monkeypatch):
    import kernels

    changed(folder, "Norm", "* self.weight\n", "* self.weight * 2\n")
    out = tmp_path / "Net kernels"
    assert run_in_process("package", folder, "--out", out).returncode == 0
    assert not any(
        "import kernelgym" in (text := file.read_text()) or "from kernelgym" in text for file in out.rglob("*.py")
    )
    x, table = torch.randn(2, 8, 32), torch.rand(32)
    layer = kernels.get_local_kernel(out, backend="cpu").layers.mix()
    torch.testing.assert_close(layer(x.transpose(0, 1), table), models.mix(x.transpose(0, 1), table))
    monkeypatch.setattr(models.Norm, "kernel_layer_name", "Norm", raising=False)
    model = nn.ModuleList([models.Norm(32), models.Norm(32, eps=0.1)])
    before = [norm(x) for norm in model]
    with kernels.use_kernel_mapping({"Norm": {"cpu": kernels.LocalLayerRepository(out, layer_name="Norm")}}):
        kernels.kernelize(model, mode=kernels.Mode.TRAINING, device="cpu")
    torch.testing.assert_close([norm(x) for norm in model], [2 * before[0], before[1]])


def test_a_stored_folder_opens():
    """It holds this module's model, captured and given stand-in kernels in the first format."""
    with kernelgym.apply(model := Net().eval(), ROOT / "tests" / "stored" / "capture-1") as applied:
        model(torch.randn(3, 8, 32))
    assert applied.calls == {"Norm": 2}
