"""Plans for tensor parallelism, pipelines and hybrid sharding, and how ``auto`` chooses among them."""

import json
from pathlib import Path

import pytest
import torch

from trainer.app.commands.plan.layouts import model_layouts
from trainer.engine.checkpoint.io import SafeCheckpointIO

TEXT = ["data.path=text.txt", "data.cache_dir=cache", "data.tokenizer=null"]
LLAMA_70B = {
    "model_type": "llama", "vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672,
    "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8,
    "max_position_embeddings": 8192, "tie_word_embeddings": False,
}  # fmt: skip
ON_64_GPUS = ["trainer.accelerator=cuda", "trainer.devices=8", "trainer.num_nodes=8"]


@pytest.fixture
def plan(project):
    project.write("text.txt", Path(json.__file__).read_text() * 8)

    def planned(*arguments, **options):
        text = project.run("command=plan", *TEXT, *arguments, "hydra.run.dir=plan", **options).text
        return json.loads((project.path / "plan/plan.json").read_text()), text

    return planned


def llama(project, **sizes):
    """A pretrained model's folder without its weights."""
    pytest.importorskip("transformers", reason="needs the huggingface extra")
    project.write("llama/config.json", json.dumps(LLAMA_70B | sizes))
    return ["model=hf_causal_lm", "model.name_or_path=llama"]


@pytest.mark.parametrize(("world_size", "per_node"), [(64, 8), (12, 6), (6, 1), (3, 3)])
def test_every_layout_of_auto_fills_the_ranks_and_keeps_tensor_groups_inside_a_node(world_size, per_node):
    layouts = model_layouts(world_size, per_node)
    assert layouts[-1].ranks == world_size and layouts[0].ranks > 1
    assert all(world_size % layout.ranks == 0 == per_node % layout.tensor for layout in layouts)


def test_a_plan_shows_each_axis_and_the_bubble_and_reads_no_pretrained_weight(project, plan):
    config = [*llama(project, num_hidden_layers=2), "data.context=64", "data.batch_size=8"]
    config += ["+strategy=[tensor_parallel,pipeline,sharding]", "strategy.sharding.degree=2"]
    figures, text = plan(*config, "trainer.devices=4", "trainer.num_nodes=4", TOY_MEMORY_CAP=str(2 << 30))
    assert figures["mesh"] == {"dp_replicate": 2, "dp_shard": 2, "pp": 2, "tp": 2}
    sent = figures["bytes_sent_by_axis"]
    assert min(sent.values()) > 0 and sum(sent.values()) == pytest.approx(figures["bytes_sent_per_step"])
    assert sent["dp_replicate"] == figures["gradient_bytes"] and figures["bubble"] == 1 / 9
    layer, outside = 8192 * (2 * 8192 + 2 * 1024 + 3 * 28672), 2 * 128256 * 8192
    assert figures["weight_bytes"] == pytest.approx(4 * (layer + outside) / 4, rel=0.001)
    assert text.count("inside a node") == text.count("between nodes") == 2 and "spans" not in text


def test_a_mixture_of_experts_is_planned_in_fp32_without_its_weights(project, plan):
    sizes = {"num_hidden_layers": 2, "num_experts": 64, "moe_intermediate_size": 1024}
    config = [*llama(project, model_type="qwen2_moe", **sizes), "data.context=64", "data.batch_size=2"]
    figures, text = plan(*config, "+strategy=tensor_parallel", "trainer.devices=2")
    assert figures["weight_bytes"] > 4 * 2 * 64 * 3 * 8192 * 1024 / 2 and "real values" not in text
    assert figures["bytes_sent_by_axis"]["tp"] > 0


@pytest.mark.long
def test_auto_offloads_the_optimizer_of_a_single_gpu_and_plans_the_same_by_hand(project, plan):
    config = [*llama(project, num_hidden_layers=16, vocab_size=256), "data.context=8", "data.batch_size=1"]
    config += ["trainer.accelerator=cuda", "trainer.devices=1"]
    # 55 GB of weights, as much of gradients, and twice as much of Adam's state.
    chosen, text = plan(*config, "+strategy=auto", "strategy.auto.memory=140GB")
    assert "strategy.sharding.offload=True" in text and 110e9 < chosen["total_bytes"] <= 140e9
    by_hand, _ = plan(*config, "+strategy=sharding", "strategy.sharding.offload=True")
    assert by_hand["total_bytes"] == chosen["total_bytes"]


@pytest.mark.long
def test_a_plan_warns_of_a_tensor_group_that_spans_nodes(plan):
    config = ["+strategy=tensor_parallel", "model.layers=1", "trainer.devices=3", "trainer.num_nodes=2"]
    assert "spans several nodes" in plan(*config)[1]


@pytest.mark.long
def test_auto_lays_out_seventy_billion_parameters(project, plan):
    config = [*llama(project), *ON_64_GPUS, "data.context=8192", "data.batch_size=1"]
    figures, _ = plan(
        *config, "+strategy=[auto,amp]", "strategy.auto.memory=80GB", TOY_MEMORY_CAP=str(3 << 30)
    )
    assert 70.5e9 * 16 / 64 < figures["total_bytes"] <= 80e9 and 8 % figures["mesh"].get("tp", 1) == 0


@pytest.mark.long
def test_auto_shards_inside_each_node_if_that_is_enough(plan):
    config = ["model.layers=16", "model.width=256", "data.context=8", "data.batch_size=1", *ON_64_GPUS]
    whole = plan(*config)[0]["weight_bytes"]
    figures, _ = plan(*config, "+strategy=auto", f"strategy.auto.memory={whole}")
    assert figures["mesh"] == {"dp_replicate": 8, "dp_shard": 8}


@pytest.mark.long
@pytest.mark.parametrize(("copies", "block"), [(2.3, "tensor_parallel"), (2, "pipeline")])
def test_auto_splits_what_is_too_large_for_sharding_and_keeps_the_update(project, plan, copies, block):
    config = ["model.layers=2", "model.width=256", "data.context=8", "data.batch_size=2", "trainer.devices=2"]
    config += ["optimizer=momentum", "scheduler=constant", "trainer.max_steps=2"]
    memory = int(copies * plan(*config)[0]["weight_bytes"])
    project.run(*TEXT, *config, "hydra.run.dir=plain")
    project.run(*TEXT, *config, "+strategy=auto", f"strategy.auto.memory={memory}", "hydra.run.dir=auto")
    assert block in project.summary("auto")["chain"]
    split = SafeCheckpointIO().load_checkpoint(project.path / "auto/checkpoints/last.ckpt")["state_dict"]
    torch.testing.assert_close(split, project.checkpoint("plain")["state_dict"], rtol=0, atol=1e-5)
