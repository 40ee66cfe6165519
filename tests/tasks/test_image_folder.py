import json
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch

from tasks.data.image_folder import ImageFolder
from tasks.data.pixels import Images, read_image

Image = pytest.importorskip("PIL.Image", reason="needs the images extra")


def fill(root, *names):
    """Each image is one shade of grey: 10, 20 and so on."""
    for name, shade in zip(names, count(10, 10)):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (shade, 12), shade).save(root / name, "PNG")


def ready(path, **options):
    data = ImageFolder(path, **{"image_size": 8, "val_fraction": 0, **options})
    data.setup("fit")
    return data


def seen(data, part="train"):
    return [(round(255 * float(image.mean())), data.labels[target]) for image, target in data.parts[part]]


def test_every_image_is_read_and_the_rest_is_reported(tmp_path, caplog):
    fill(
        tmp_path,
        "dog/1.PNG",
        "dog/more/2.jpg",
        "chat é/no suffix",
        "preview.png",
        ".git/x.png",
        "__MACOSX/a.png",
    )
    (tmp_path / "empty").mkdir()
    for name in ("dog/notes.txt", "dog/Thumbs.db", "dog/._1.PNG"):
        (tmp_path / name).write_text("not an image")
    for _ in ("decoded", "cached"):
        caplog.clear()
        assert seen(ready(tmp_path)) == [(30, "chat é"), (10, "dog"), (20, "dog")]
        assert all(name in caplog.text for name in ("dog/notes.txt", "preview.png", "without images: empty"))


@pytest.mark.parametrize("keep", [0, 50])
def test_a_broken_image_is_refused_or_skipped_on_request(tmp_path, caplog, keep):
    fill(tmp_path, "a/1.png", "b/2.png", "b/3.png")
    (tmp_path / "b/3.png").write_bytes((tmp_path / "b/3.png").read_bytes()[:keep])
    with pytest.raises(ValueError, match=r"^data.path: 1 image.*b/3.png.*data.skip_broken=true"):
        ready(tmp_path)
    assert seen(ready(tmp_path, skip_broken=True)) == [(10, "a"), (20, "b")]
    assert "3.png" in caplog.text


def test_parts_are_found_by_their_folders(tmp_path):
    fill(tmp_path, "Train/a/1.png", "Train/b/1.png", "valid/B/1.png", "test/a/1.png")
    data = ready(tmp_path, val_fraction=0.1)
    assert [seen(data, part) for part in ("train", "val", "test")] == [
        [(10, "a"), (20, "b")],
        [(30, "b")],
        [(40, "a")],
    ]


def test_train_can_be_a_label(tmp_path):
    fill(tmp_path, "train/1.png", "bus/1.png")
    assert ready(tmp_path).labels == ["bus", "train"]


def test_images_without_labels_are_refused(tmp_path):
    fill(tmp_path, "1.png", "2.png")
    with pytest.raises(ValueError, match="named after its label"):
        ready(tmp_path)


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "expected"),
    [
        ("I;16", 100 * 257, "png", [100] * 3),
        ("F", 0.2, "tiff", [51] * 3),
        ("RGBA", (0, 0, 0, 0), "png", [255] * 3),
        ("CMYK", (0, 255, 255, 0), "tiff", [255, 0, 0]),
        ("P", (9, 8, 7), "gif", [9, 8, 7]),
        ("1", 1, "bmp", [255] * 3),
    ],
)
def test_colours_are_what_a_viewer_shows(tmp_path, mode, colour, suffix, expected):
    Image.new(mode, (5, 3), colour).save(path := tmp_path / f"a.{suffix}")
    assert read_image("data.path", path, (3, 1, 1)).ravel().tolist() == expected


def test_a_photo_is_turned_upright(tmp_path):
    pixels, exif = np.arange(6, dtype=np.uint8).reshape(2, 3), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(pixels).save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(read_image("data.path", tmp_path / "a.png", (1, 3, 2))[0], np.rot90(pixels, -1))


def test_augmentation_gives_every_shift_and_mirror_and_only_in_training(tmp_path):
    pixels = np.zeros((1, 1, 5, 9), np.uint8)
    pixels[0, 0, 2, 2] = 255
    images = Images(pixels, [0], [0], flip=True, shift=1)
    places = {tuple(images[0][0][0].nonzero()[0].tolist()) for _ in range(300)}
    assert places == {(row, column) for row in (1, 2, 3) for column in (1, 2, 3, 5, 6, 7)}
    fill(tmp_path, "a/1.png", "a/2.png", "b/1.png", "b/2.png")
    parts = ready(tmp_path, flip=True, shift=1, val_fraction=0.5).parts
    assert [(parts[name].flip, parts[name].shift) for name in ("train", "val")] == [(True, 1), (False, 0)]


def test_prediction_sees_what_training_saw(tmp_path):
    fill(tmp_path, "a/1.png", "b/2.png")
    trained, fresh = ready(tmp_path), ImageFolder(Path("gone"), image_size=8)
    fresh.load_state_dict(json.loads(json.dumps(trained.state_dict())))
    names, loader = fresh.predict_files(tmp_path)
    assert (names, fresh.labels) == (["a/1.png", "b/2.png"], ["a", "b"])
    assert torch.equal(next(iter(loader))[0], torch.stack([image for image, _ in trained.parts["train"]]))
    with pytest.raises(ValueError, match=r"^data.image_size: the run was trained with \[8, 8\]"):
        ImageFolder(Path("gone"), image_size=9).load_state_dict(trained.state_dict())
