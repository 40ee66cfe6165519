"""The recipe for image models, from the command line to plain transformers."""

import csv

import pytest
import torch

from tasks.data.images.pixels import as_array
from tasks.data.images.preprocessing import Preprocessing
from tasks.models.huggingface import image_classifier
from tests.tasks.test_image_augmentation import Image, noise

transformers = pytest.importorskip("transformers", reason="needs the huggingface extra")

VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
RECIPE = ["+experiment=image_finetune", "model.name_or_path=vit", "data.path=photos", "data.batch_size=4"]
SHORT = [*RECIPE, "data.val_fraction=0.2", "trainer.max_epochs=2", "optimizer.lr=1e-2"]


def save_vit(folder):
    config = transformers.ViTConfig(image_size=16, patch_size=8, initializer_range=0.3, **VIT)
    transformers.ViTModel(config).save_pretrained(folder)
    sizes = {"size": {"shortest_edge": 20}, "crop_size": {"height": 16, "width": 16}}
    transformers.BitImageProcessorPil(**sizes).save_pretrained(folder)


@pytest.fixture
def project(project):
    save_vit(project.path / "vit")
    noise(project.path / "photos", 20)
    return project


@pytest.mark.parametrize("family", ["ViT", "ConvNext", "DeiT", "MobileViT", "EfficientNet", "Levit"])
def test_any_processor_is_scaled_and_saved_as_it_is_applied(tmp_path, family):
    # MobileViT's default would pad each image.
    sizes = {"size": {"shortest_edge": 288}} if family == "MobileViT" else {}
    getattr(transformers, f"{family}ImageProcessorPil")(**sizes).save_pretrained(tmp_path / "own")
    preprocessing = Preprocessing((32, 32), (64, 64), crop=True, processor=str(tmp_path / "own"))
    preprocessing.processor.save_pretrained(tmp_path / "export")
    plain = transformers.AutoImageProcessor.from_pretrained(tmp_path / "export")
    noise(tmp_path, 1)
    image = Image.open(tmp_path / "a/0.png")
    expected = plain(image, return_tensors="pt")["pixel_values"][0]
    assert expected.shape == (3, 32, 32)
    assert torch.equal(preprocessing.for_evaluation(as_array(image)), expected)
    # Any crop of one colour is that colour, so training must give the values that evaluation does.
    colour = Image.new("RGB", (70, 90), (200, 100, 30))
    trained = preprocessing.for_training(preprocessing.reduce(colour))
    torch.testing.assert_close(trained, plain(colour, return_tensors="pt")["pixel_values"][0])


def test_images_that_the_model_does_not_take_are_refused(tmp_path):
    save_vit(tmp_path)
    with pytest.raises(ValueError, match=r"shape \[3, 24, 24\].*data\.image_size"):
        image_classifier(str(tmp_path), ["a", "b"], input_shape=(3, 24, 24))
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(ValueError, match=r"model\.processor=null"):
        Preprocessing(None, (64, 64), processor=str(tmp_path))


@pytest.mark.long
@pytest.mark.parametrize(
    "options", [["data.cache=false", "data.num_workers=2"], ["+strategy=lora"]], ids=lambda each: each[0]
)
def test_the_recipe_resumes_exactly_and_its_export_predicts_the_same(project, options):
    project.run(*SHORT, *options, "checkpoint.every_n_steps=3", "hydra.run.dir=run")
    project.run("resume=run/checkpoints/step-6.ckpt", "data.num_workers=0", "hydra.run.dir=again")
    project.assert_same_run("run", "again")
    assert "cannot change on resume" in project.run("resume=run", "layer_decay=0.5", code=2).text
    project.run("command=predict", "run=run", "predict.input=photos")
    project.run("command=export", "run=run")
    pipeline = transformers.pipeline("image-classification", str(project.path / "run/export"))
    with (project.path / "run/predictions.csv").open() as file:
        rows = list(csv.DictReader(file))
    plain = [each[0] for each in pipeline([str(project.path / "photos" / row["input"]) for row in rows])]
    assert [row["label"] for row in rows] == [each["label"] for each in plain] and len(rows) == 20
    assert [float(row["probability"]) for row in rows] == pytest.approx(
        [each["score"] for each in plain], abs=1e-5
    )


@pytest.mark.long
def test_a_split_model_trains_on_the_same_mixed_batches_and_learning_rates(project):
    options = [*SHORT, "optimizer=sgd", "trainer.max_steps=3", "trainer.log_every_n_steps=1"]
    project.run(*options, "hydra.run.dir=plain")
    expected = [float(row["train_loss"]) for row in project.history("plain")]
    for block in ("pipeline", "tensor_parallel"):
        project.run(*options, f"+strategy={block}", "trainer.devices=2", f"hydra.run.dir={block}")
        assert [float(row["train_loss"]) for row in project.history(block)] == pytest.approx(
            expected, rel=1e-4
        )


@pytest.mark.parametrize("chain", ["[]", pytest.param("auto", marks=pytest.mark.long)])
def test_a_model_that_caches_a_table_for_the_process_trains_on_a_real_one(project, chain):
    """The check of the images' size and the planner both run BEiT without values first."""
    config = transformers.BeitConfig(
        image_size=16, patch_size=8, use_relative_position_bias=True, num_labels=2, **VIT
    )
    transformers.BeitForImageClassification(config).save_pretrained(project.path / "beit")
    model = ["model=hf_image_classifier", "model.name_or_path=beit", "model.processor=null"]
    data = ["data=image_folder", "data.path=photos", "data.image_size=16", "data.batch_size=4"]
    run = ["task=classification", f"+strategy={chain}", "trainer.max_steps=2", "hydra.run.dir=run"]
    project.run(*model, *data, *run)
    weights = project.checkpoint("run")["state_dict"]
    table = next(weight for name, weight in weights.items() if name.endswith("relative_position_bias_table"))
    # It starts as zeros, and each row belongs to some pair of positions.
    assert table.isfinite().all() and table.any(dim=1).all()
