import copy
import sys

import pytest
import torch

from tasks.data.image_folder import ImageFolder
from tasks.data.text import Text
from tasks.models import huggingface, timm
from tasks.models.cnn import CNN
from tasks.models.gpt import GPT, GPTClassifier, rotate
from tasks.models.resnet import ResNet
from trainer.blocks._common.repeated_layers import repeated_layers


def test_rotation_is_multiplication_by_a_complex_phase():
    x = torch.randn(2, 5, 8)
    angles = torch.outer(torch.arange(5.0), 1000 ** -torch.tensor([0, 0.25, 0.5, 0.75]))
    turned = torch.complex(x[..., :4], x[..., 4:]) * torch.exp(1j * angles)
    torch.testing.assert_close(rotate(x), torch.cat([turned.real, turned.imag], -1))


def test_the_gpt_does_not_see_ahead():
    one, other = GPT(9, 4, 2, 16, 2)(torch.tensor([[1, 2, 3, 4], [1, 2, 5, 4]]))
    assert torch.equal(one[:2], other[:2]) and not torch.allclose(one[3], other[3])


def test_padding_does_not_change_a_classification():
    model = GPTClassifier(9, 4, 3, width=16).eval()
    padded = model(torch.tensor([[1, 2, 0, 0]]), torch.tensor([[1, 1, 0, 0]]))
    torch.testing.assert_close(padded, model(torch.tensor([[1, 2]])))


def test_the_default_resnet_has_the_size_of_resnet_18():
    with torch.device("meta"):
        assert sum(param.numel() for param in ResNet(1000, 3, 224).parameters()) == 11_689_512


@pytest.mark.parametrize("size", [(1, 1), (28, 28), (33, 9), (70, 67)])
def test_image_models_take_any_size_and_recompute_finds_their_layers(size):
    for model in (CNN(5, 3, size, widths=(4, 4, 4)), ResNet(5, 3, size, depths=(1, 2), width=4)):
        assert model(torch.rand(2, 3, *size)).shape == (2, 5)
        assert list(repeated_layers(model)) == ["blocks.0", "blocks.1", "blocks.2"]


@pytest.mark.parametrize(
    ("module", "build", "extra"),
    [
        ("transformers", lambda: huggingface.causal_lm("any"), "huggingface"),
        ("transformers", lambda: Text(tokenizer="any"), "huggingface"),
        ("PIL.Image", lambda: ImageFolder("any"), "images"),
        ("timm", lambda: timm.classifier("any", 2), "timm"),
    ],
)
def test_a_missing_extra_is_answered_with_its_install_command(monkeypatch, module, build, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf'is not installed. Run pip install "\.\[{extra}\]"'):
        build()


def test_a_timm_model_equals_plain_timm_on_normalized_pixels():
    try:
        import timm as library
    except (ImportError, RuntimeError) as error:
        pytest.skip(f"needs the timm extra, and a torchvision that fits this torch: {error}")
    images = torch.rand(2, 3, 32, 32)
    model = copy.deepcopy(timm.classifier("test_vit", 5, image_size=32, pretrained=False))
    plain = library.create_model("test_vit", num_classes=5, img_size=32)
    plain.load_state_dict(model.state_dict())
    mean, std = (torch.tensor(plain.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    torch.testing.assert_close(model(images), plain((images - mean) / std))
    assert list(repeated_layers(model)) == [f"blocks.{index}" for index in range(len(plain.blocks))]
    assert timm.classifier("test_resnet", 5, channels=1, pretrained=False)(images[:, :1]).shape == (2, 5)
    with pytest.raises(ValueError, match="Did you mean resnet18"):
        timm.classifier("resnet_18", 5)
