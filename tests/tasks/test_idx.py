import json
from pathlib import Path

import numpy as np
import pytest
import torch

from tasks.data.idx import Idx

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 5, 7), np.uint8)
NUMBERS = [1, 2, 10] * 4


@pytest.fixture
def folder(tmp_path, write_idx):
    write_idx(tmp_path / "train-images-idx3-ubyte.gz", PIXELS[:9])
    write_idx(tmp_path / "train-images-idx3-ubyte", PIXELS[:9])
    write_idx(tmp_path / "train-labels.idx1-ubyte", NUMBERS[:9])
    write_idx(tmp_path / "T10K-Images-idx3-ubyte.GZ", PIXELS[9:])
    (tmp_path / "t10k-labels-idx1-ubyte").mkdir()
    write_idx(tmp_path / "t10k-labels-idx1-ubyte" / "t10k-labels-idx1-ubyte", NUMBERS[9:])
    (tmp_path / "train images.md").write_text("notes")
    return tmp_path


def ready(path, **options):
    data = Idx(path, val_fraction=0, **options)
    data.setup("fit")
    return data


def test_files_are_found_and_read_exactly(folder):
    data = ready(folder)
    samples = [*data.parts["train"], *data.test_dataloader()[0].dataset]
    assert torch.equal(torch.stack([image for image, _ in samples]), torch.tensor(PIXELS)[:, None] / 255)
    assert [int(data.labels[target]) for _, target in samples] == NUMBERS
    assert (data.labels, data.channels, data.image_size) == (["1", "2", "10"], 1, [5, 7])


def test_labels_name_the_numbers_from_zero(folder):
    data = ready(folder / "train-images-idx3-ubyte", labels=list("kjihgfedcba"))
    assert [target for _, target in data.parts["train"]] == NUMBERS[:9]
    with pytest.raises(ValueError, match=r"^data.labels: it names the numbers 0 to 2.* 1 to 10"):
        ready(folder, labels=["a", "b", "c"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train-labels.idx1-ubyte", [1, 2], "needs 9 whole numbers"),
        ("train-labels.idx1-ubyte", b"<html>Not found", "not an IDX file"),
        ("train-labels.idx1-ubyte", b"\0\0\x08\x01\0\0\0\x09\1\2", "cut short"),
        ("train-labels.idx1-ubyte", None, "no labels beside it"),
        ("T10K-Images-idx3-ubyte.GZ", PIXELS[9:, :4], "images of one size"),
        ("T10K-Images-idx3-ubyte.GZ", [1, 2, 3], "not images"),
        ("other-train-images-idx3-ubyte", PIXELS, "several data sets"),
    ],
    ids=range(7),
)
def test_files_that_do_not_fit_are_refused(folder, write_idx, name, content, message):
    if content is None:
        (folder / name).unlink()
    elif isinstance(content, bytes):
        (folder / name).write_bytes(content)
    else:
        write_idx(folder / name, content)
    with pytest.raises((ValueError, FileNotFoundError), match=f"^data.path: .*{message}"):
        ready(folder)


def test_prediction_needs_only_the_state(folder):
    data = Idx(Path("gone"))
    data.load_state_dict(json.loads(json.dumps(ready(folder).state_dict())))
    names, loader = data.predict_files(folder / "T10K-Images-idx3-ubyte.GZ")
    assert (data.num_classes, data.image_size, names[2]) == (3, [5, 7], "T10K-Images-idx3-ubyte.GZ[2]")
    assert torch.equal(next(iter(loader))[0], torch.tensor(PIXELS[9:])[:, None] / 255)
    pytest.importorskip("PIL.Image", reason="needs the images extra").fromarray(PIXELS[0]).save(
        folder / "a.png"
    )
    assert torch.equal(data.predict_files(folder / "a.png")[1].dataset[0][0], torch.tensor(PIXELS[:1]) / 255)
