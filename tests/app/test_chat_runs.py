"""Runs on data=chat from the command line: resume, prediction, and the export in plain transformers."""

import csv
import json

import pytest
import torch

transformers = pytest.importorskip("transformers", reason="needs the huggingface extra")

ANSWERS = {"a": "one", "b": "two two", "c": "three", "d": "four four four"}
DATA = ["data=chat", "data.path=chats.jsonl", "data.cache_dir=cache", "data.context=64"]


def write_chats(project, answers):
    rows = [json.dumps({"prompt": prompt, "completion": answer}) for prompt, answer in answers.items()]
    project.write("chats.jsonl", "\n".join(rows))


def save_base_model(folder, tied):
    """A Llama with a byte-level tokenizer that has no template, chat tokens or padding token."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    names = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<end>"]
    backend = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, []))
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>").save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=257,
        bos_token_id=None,
        eos_token_id=256,
        tie_word_embeddings=tied,
        initializer_range=0.2,
        **sizes,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


@pytest.mark.parametrize(
    ("blocks", "tied"),
    [([], True), (["+strategy=lora"], False), (["+strategy=[lora,recompute,amp]"], True)],
    ids=["full", "lora", "lora-tied"],
)
@pytest.mark.long
def test_a_base_model_learns_to_answer_and_to_stop(project, blocks, tied):
    write_chats(project, ANSWERS)
    save_base_model(project.path / "base", tied)
    model = ["model=hf_causal_lm", "model.name_or_path=base", "data.template=chatml", "data.val_fraction=0"]
    text = project.run(
        *DATA, *model, *blocks, "trainer.max_steps=100", "optimizer.lr=1e-2", "hydra.run.dir=run"
    ).text
    assert "assistant\n[[one<|im_end|>]]" in text

    greedy = ["command=predict", "run=run", "predict.temperature=0"]
    project.run(*greedy, "predict.input=chats.jsonl")
    with (project.path / "run/predictions.csv").open() as file:
        assert {row["input"]: row["prediction"] for row in csv.DictReader(file)} == ANSWERS
    (project.path / "chats.jsonl").unlink()
    assert "two two" in project.run(*greedy, "predict.prompt=b").text.splitlines()

    project.run("command=export", "run=run")
    tokenizer = transformers.AutoTokenizer.from_pretrained(project.path / "run/export")
    exported = transformers.AutoModelForCausalLM.from_pretrained(project.path / "run/export")
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "d"}], add_generation_prompt=True, return_tensors="pt"
    )
    output = exported.generate(**inputs, max_new_tokens=30)[0, inputs["input_ids"].shape[1] :]
    assert tokenizer.decode(output) == "four four four<|im_end|>"
    assert (tokenizer.eos_token, tokenizer.pad_token) == ("<|im_end|>", "<|pad|>")


@pytest.mark.parametrize(
    "options", [["data.batch_size=3"], ["data.batch_tokens=100", "trainer.devices=2"]], ids=str
)
@pytest.mark.long
def test_a_resume_is_exact_without_the_cache_and_refuses_changed_rows(project, options):
    answers = {f"q{number}": "a" * (1 + number % 9) for number in range(14)}
    write_chats(project, answers)
    model = ["model.layers=1", "model.width=16", "model.dropout=0.1"]
    steps = [
        "trainer.max_steps=8",
        "trainer.val_check_interval=4",
        "checkpoint.every_n_steps=1",
        "checkpoint.keep=null",
    ]
    project.run(*DATA, *model, *steps, *options, "hydra.run.dir=whole")
    for entry in (project.path / "cache").iterdir():
        entry.unlink()
    project.run("resume=whole/checkpoints/step-2.ckpt", "hydra.run.dir=again")
    project.assert_same_run("whole", "again")
    write_chats(project, answers | {"q5": "changed"})
    refused = project.run("resume=whole/checkpoints/step-2.ckpt", "hydra.run.dir=changed", code=2)
    assert "data has changed" in refused.text and "Traceback" not in refused.text


@pytest.mark.long
def test_a_split_run_logs_evaluates_and_predicts_as_one_process(project):
    write_chats(project, {f"q{number}": "a" * (1 + number % 9) for number in range(20)})
    save_base_model(project.path / "base", tied=True)
    model = ["model=hf_causal_lm", "model.name_or_path=base", "data.template=chatml", "data.batch_size=4"]
    steps = ["trainer.max_steps=4", "trainer.log_every_n_steps=1", "optimizer=sgd", "data.val_fraction=0.2"]
    split = ["+strategy=[lora,recompute,tensor_parallel,pipeline]", "trainer.devices=4"]
    answers = {}
    for name, blocks in {"whole": ["+strategy=lora"], "split": split}.items():
        project.run(*DATA, *model, *steps, *blocks, f"hydra.run.dir={name}")
        project.run("command=predict", f"run={name}", "predict.temperature=0", "predict.input=chats.jsonl")
        answers[name] = (project.path / name / "predictions.csv").read_text()
    assert answers["split"] == answers["whole"]
    whole = project.summary("whole")
    assert project.summary("split")["tokens"] == whole["tokens"]
    assert project.summary("split")["metrics"] == pytest.approx(whole["metrics"], abs=1e-5)
    losses = [[float(row["train_loss"]) for row in project.history(name)] for name in ("split", "whole")]
    assert len(losses[0]) == 4 and losses[0] == pytest.approx(losses[1], abs=1e-5)
    project.run("command=eval", "run=split")
    evaluated = json.loads((project.path / "split/eval.json").read_text())["metrics"]
    assert evaluated["val_loss"] == pytest.approx(whole["metrics"]["val_loss"], abs=1e-5)
