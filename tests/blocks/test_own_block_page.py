"""The examples of docs/own-block.md do what the page says."""

import re
import shlex
from pathlib import Path
from types import ModuleType

import pytest
import torch
from safetensors.torch import load_file

from tests.app.running import Project
from tests.blocks.harness import Scripted, Task, assert_same, fit, mlp, regression_batches, sgd
from tests.engine import test_mesh, test_reevaluation
from tests.engine.kit import make_trainer, run_on
from trainer import ChainStrategy, Refused, compat
from trainer.blocks import Amp, Dgc, Ema, Sharding
from trainer.chain import Runtime, Trait
from trainer.chain.asynchronous.exchange import AsyncExchange

PAGE = (Path(__file__).parents[2] / "docs/own-block.md").read_text(encoding="utf-8")
FILES = dict(re.findall(r"```python\n# (\w+)\.py\n(.*?)```", PAGE, re.DOTALL))


def example(name):
    module = ModuleType(name)
    exec(FILES[name], vars(module))
    return module


def test_each_hook_and_trait_is_documented():
    hooks = {name for cls in (Runtime, AsyncExchange) for name in vars(cls) if not name.startswith("_")}
    names = (hooks - compat.HOOKS.keys() - compat.ASYNC_HOOKS.keys()) | Trait.__members__.keys()
    assert [name for name in names if not re.search(f"`{name}[`(]", PAGE)] == []


def test_lookahead_pulls_the_weights_back():
    lookahead = example("lookahead").Lookahead
    task = Scripted({"w": torch.zeros(1)}, sgd(lr=1.0, momentum=0))
    trainer = fit(task, [{"w": -torch.ones(1)}] * 5, [Ema(decay=0), lookahead(k_steps=2)], [{}])
    assert [state["w"].item() for state in task.history] == [1, 1, 2, 2, 3]
    assert trainer.strategy.chain.plan.names == ["lookahead", "ema"]
    assert trainer.strategy.chain.metrics() == {"lookahead_pulls": 2}
    with pytest.raises(Refused, match="Did you mean k_steps"):
        lookahead(k_step=2)


def test_lookahead_resumes_beside_other_blocks(tmp_path):
    lookahead = example("lookahead").Lookahead

    def run(**options):
        task = Task(mlp())
        blocks = [lookahead(k_steps=2), Amp(master_weights=True), Dgc(min_numel=64, sparsity=0.5)]
        return fit(task, regression_batches(3), blocks, **options), task.history[-1]

    run()[0].save_checkpoint(tmp_path / "half.ckpt")
    assert_same(run(max_epochs=2, ckpt_path=tmp_path / "half.ckpt")[1], run(max_epochs=2)[1])


def test_sam_equals_a_plain_torch_loop():
    module = test_reevaluation.Line()
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(test_reevaluation.X), batch_size=8)
    make_trainer(ChainStrategy([example("sam").Sam(rho=0.5)]), max_epochs=1).fit(module, loader)
    torch.testing.assert_close(module.state_dict(), test_reevaluation.plain_torch(0.5))


def test_the_gain_is_trained_and_merging_it_keeps_the_output():
    block, task, inputs = example("gain").Gain(layers=("model.0",)), Task(mlp()), torch.randn(3, 8)
    fit(task, regression_batches(3), [block])
    assert (task.model[0].gain != 1).all()
    with torch.no_grad():
        before = task.model(inputs)
        block.export(task)
    assert task.model.state_dict().keys() == mlp().state_dict().keys()
    torch.testing.assert_close(task.model(inputs), before)


def test_a_trait_refuses_the_pair():
    assert example("pruning").Prune().conflict(Ema())


def on_two_ranks():
    def noisy(std, *others):
        task = Task(mlp())
        torch.manual_seed(0)
        fit(task, regression_batches(2), [example("noise").Noise(std=std), *others])
        return task.history[-1]

    parallel = example("parallel")
    on_mesh = [test_mesh.fit([parallel.SplitMlp()], 1), test_mesh.fit([parallel.AcrossNodes()], 2)]
    return noisy(0.0), noisy(1.0), noisy(1.0, Sharding()), on_mesh


@pytest.mark.long
def test_noise_is_the_same_under_sharding_and_the_mesh_examples_equal_one_process():
    plain = test_mesh.fit([], 1)
    for quiet, noisy, sharded, on_mesh in run_on(2, on_two_ranks):
        assert (quiet["0.weight"] - noisy["0.weight"]).abs().max() > 0.01
        torch.testing.assert_close(sharded, noisy)
        torch.testing.assert_close(on_mesh, [plain, plain], rtol=0, atol=1e-5)


def test_the_commands_train_resume_and_export(tmp_path):
    project = Project(tmp_path)
    for name, source in FILES.items():
        project.write(f"{name}.py", source)
    project.write("book.txt", "The quick brown fox jumps over the lazy dog.\n" * 100)
    small = ["data.path=book.txt", "data.context=8", "data.batch_size=2", "model.width=16"]
    small += ["model.layers=2", "trainer.limit_val_batches=1"]
    lookahead, train, resume, export = (
        shlex.split(line)[3:] for line in re.findall("^python -m trainer .*", PAGE, re.MULTILINE)
    )
    project.run(*lookahead, *small, "trainer.max_steps=3", "hydra.run.dir=plain")
    project.run("command=export", "run=plain")
    for arguments in ([*train, *small], resume, export):
        project.run(*arguments)
    assert project.summary("run")["step"] == 6
    plain, merged = (load_file(tmp_path / run / "export/model.safetensors") for run in ("plain", "run"))
    assert merged.keys() == plain.keys()
