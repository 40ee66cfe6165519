"""Crops, RandAugment, mixup, cutmix and data.cache=false."""

import pickle

import numpy as np
import pytest
import torch
from torch import nn

from tasks.classification import Classification
from tasks.data.images.augmentation import Augmentation
from tasks.mixing import mix
from tests.tasks.test_image_folder import Image, fill, ready, seen

pytest.importorskip("kornia", reason="needs the images extra")


def noise(root, count=6):
    """Writes images of different sizes, alternately into the folders a and b."""
    rng = np.random.default_rng(0)
    for number in range(count):
        (folder := root / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 256, (*rng.integers(20, 90, 2), 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")


def test_evaluation_takes_the_centre_and_training_crops_anywhere(tmp_path):
    # Red rises to the right and green downwards, so an image's corners tell where it was cut out.
    rows, columns = np.mgrid[:128, :256].astype(np.uint8)
    for name in "ab":
        (tmp_path / name).mkdir()
        Image.fromarray(np.dstack([columns, rows, rows])).save(tmp_path / name / "1.png")
    data = ready(tmp_path, image_size=56, crop=0.25)

    def extent(image):
        return [255 * float(value) for plane in image[:2] for value in (plane.min(), plane.max())]

    centre = next(iter(data.predict_files(tmp_path)[1]))[0][0]
    assert extent(centre) == pytest.approx([72, 183, 8, 119], abs=1.01)
    left, right, top, bottom = np.array([extent(data.parts["train"][0][0]) for _ in range(40)]).T
    areas, ratios = (right - left) * (bottom - top) / (128 * 256), (right - left) / (bottom - top)
    assert 0.22 < areas.min() < 0.35 < areas.max() and 0.7 < ratios.min() < ratios.max() < 1.4
    assert left.min() < 30 and right.max() > 225


@pytest.mark.parametrize("channels", [1, 3])
def test_rand_augment_grows_with_its_magnitude_and_follows_the_seed(channels):
    image = np.linspace(0, 255, channels * 256).astype(np.uint8).reshape(channels, 16, 16)

    def changed(augment):
        torch.manual_seed(0)
        return np.array([augment(image) for _ in range(40)], float)

    weak, middle, strong = (Augmentation((16, 16), False, magnitude) for magnitude in (1, 9, 29))
    distances = [np.abs(changed(augment) - image).mean() for augment in (weak, middle, strong)]
    assert 0 < 1.5 * distances[0] < distances[1] < distances[2] / 1.5
    assert np.array_equal(changed(middle), changed(pickle.loads(pickle.dumps(middle))))


@pytest.mark.parametrize("options", [{}, {"crop": True, "rand_augment": True, "flip": True}], ids=len)
def test_the_cache_changes_no_image(tmp_path, options):
    noise(tmp_path / "data")
    found = []
    for cache in (False, True):
        data = ready(tmp_path / "data", cache=cache, cache_dir=tmp_path / "cache", **options)
        assert (tmp_path / "cache").exists() == cache
        torch.manual_seed(0)
        found.append(next(iter(data.loader(data.parts["train"]))))
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_without_the_cache_a_broken_image_is_met_when_it_is_read(tmp_path, caplog):
    fill(tmp_path, "train/a/1.png", "train/a/2.png", "train/b/no suffix", "val/a/1.png", "val/b/1.png")
    for name in ("train/a/1.png", "val/a/1.png", "train/b/notes.txt"):
        (tmp_path / name).write_text("no image")
    data = ready(tmp_path, cache=False)
    assert "notes.txt" in caplog.text and "training data too" not in caplog.text
    with pytest.raises(ValueError, match=r"^data.path: cannot read .*a/1.png.*data.skip_broken=true"):
        seen(data)
    data = ready(tmp_path, cache=False, skip_broken=True)
    assert seen(data) == [(20, "a"), (20, "a"), (30, "b")] and "train/a/1.png" in caplog.text
    assert [target for _, target in data.parts["val"]] == [-100, 1]


@pytest.mark.parametrize(("mixup", "cutmix"), [(0.8, 0), (0, 1.0), (0.8, 1.0)])
def test_a_target_is_mixed_as_its_image_is(mixup, cutmix):
    # Each class has a channel of its own, so a channel's mean is that class's share of the image.
    targets = torch.tensor([2, 0, 1, 1, 3])
    images = torch.eye(4)[targets][:, :, None, None].repeat(1, 1, 9, 14)
    state, cut, shares = torch.get_rng_state(), set(), set()
    for step in range(30):
        mixed = mix(images, targets, mixup, cutmix, step)
        torch.testing.assert_close(mixed.soft_targets(4), mixed.inputs.mean((2, 3)))
        if not torch.equal(mixed.inputs, images):
            cut.add(bool(mixed.inputs.std((2, 3)).max() > 1e-3))
        shares.add(float(mixed.share[0]))
    assert cut == {kind for kind, alpha in ((False, mixup), (True, cutmix)) if alpha} and len(shares) > 10
    assert torch.equal(state, torch.get_rng_state())
    torch.manual_seed(1)
    again = mix({"pixel_values": images}, torch.eye(4)[targets], mixup, cutmix, 29)
    assert torch.equal(again.inputs["pixel_values"], mixed.inputs)
    assert torch.equal(again.soft_targets(4), mixed.soft_targets(4))


def test_only_training_is_mixed_and_only_images(trainer):
    class Recording(Classification):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    model, inputs = nn.Sequential(nn.Flatten(), nn.Linear(16, 8)), []
    model.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    batch = [torch.rand(8, 1, 4, 4), torch.arange(8)]
    fitted = trainer(max_epochs=1, num_sanity_val_steps=0)
    fitted.fit(Recording(model, mixup=5), iter([batch]), iter([batch]))
    assert [torch.equal(each, batch[0]) for each in inputs] == [False, True]
    mixed = mix(*batch, 5, 0, step=0)
    scores = -model(mixed.inputs).log_softmax(-1)
    expected = (1 - mixed.share) * scores.diagonal() + mixed.share * scores[range(8), mixed.other_targets]
    torch.testing.assert_close(fitted.callback_metrics["train_loss"], expected.mean())
    with pytest.raises(ValueError, match=r"task\.cutmix mixes images"):
        mix({"input_ids": torch.ones(2, 3)}, torch.ones(2), 0, 1, 0)
