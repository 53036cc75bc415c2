"""Pretrained weights, and fine-tuning from them."""

import dataclasses
import functools
import hashlib

import numpy as np
import PIL.Image
import pytest

import nplayers as nl
from nplayers import datasets
from nplayers.datasets.images.preprocessing import read_image
from nplayers.models import build, for_fine_tuning, pretrained_weights
from nplayers.models.pretrained import read_weights
from nplayers.training import Settings
from nplayers.training.optimizers import fine_tuning_adam
from tests.support import torch_mobilenet, torch_resnet
from tests.support.checks import assert_close

safetensors = pytest.importorskip("safetensors.numpy")
hub = pytest.importorskip("huggingface_hub")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    """Random weights of a resnet18 with 5 classes."""
    path = tmp_path_factory.mktemp("weights") / "own.safetensors"
    safetensors.save_file(build("resnet18", 5).state_dict(), path)
    return path


@pytest.mark.parametrize("name", ["resnet18", "resnet50", "mobilenetv3-small"])
def test_pytorchs_logits_on_photographs(name, test_data, monkeypatch):
    torch, weights = pytest.importorskip("torch"), pretrained_weights(name)
    monkeypatch.delenv("NPLAYERS_OFFLINE")
    try:
        state = safetensors.load_file(weights.fetch())
    except OSError as error:
        pytest.skip(str(error))
    photos = datasets.load("folder", test_data / "photos", "train", **weights.data_options)
    x = photos.take([0, len(photos) - 1]).astype(np.float32) / 255
    model = build(name, normalize=weights.normalize, pretrained=True).eval()
    assert model.state_dict().keys() == state.keys()
    mean, std = torch.tensor(weights.normalize)[:, :, None, None]
    state = {key: torch.tensor(array) for key, array in state.items()}
    reference = torch_mobilenet if name.startswith("mobilenet") else torch_resnet
    expected = reference.logits(state, (torch.tensor(x) - mean) / std).numpy()
    with nl.no_grad():
        assert_close(model(x).numpy(), expected, 1e-4)
    assert expected[1].argmax() == 309  # ImageNet's bee


def test_the_head_is_kept_only_if_it_fits(file):
    state = safetensors.load_file(file)
    same, other = (build("resnet18", classes, pretrained=file) for classes in (None, 3))
    assert (same.fc.weight.numpy() == state["fc.weight"]).all()
    assert other.fc.weight.shape == (3, 512)
    assert (other.conv1.weight.numpy() == state["conv1.weight"]).all()


@pytest.mark.parametrize("unfreeze", [False, True])
def test_what_fine_tuning_changes(unfreeze, file, rng, tmp_path):
    model = for_fine_tuning("resnet18", 2, (3, 16, 16), file, unfreeze)
    before, x = model.state_dict(), rng.random((8, 3, 16, 16), np.float32)
    saved = tmp_path / "checkpoint.h5"
    nl.fit(model, (x, np.arange(8) % 2), epochs=1, batch_size=4, checkpoint=saved, progress=False)
    changed = {key for key, array in model.state_dict().items() if (array != before[key]).any()}
    assert changed == (before.keys() if unfreeze else {"fc.weight", "fc.bias"})
    assert_close(nl.load_checkpoint(saved)(x).numpy(), model(x).numpy(), 1e-6)


def test_offline_the_error_says_where_to_put_the_file(file, tmp_path, monkeypatch):
    monkeypatch.setenv("NPLAYERS_CACHE", str(tmp_path))
    empty = functools.partial(hub.hf_hub_download, cache_dir=tmp_path / "hub")
    monkeypatch.setattr(hub, "hf_hub_download", empty)
    place = tmp_path / "pretrained" / "resnet18.a1_in1k" / "model.safetensors"
    with pytest.raises(OSError, match=r"timm/resnet18\.a1_in1k/resolve/491b427b") as error:
        build("resnet18", pretrained=True)
    assert str(place) in str(error.value)
    place.parent.mkdir(parents=True)
    place.symlink_to(file)
    assert build("resnet18", pretrained=True).fc.out_features == 5


def test_says_what_is_wrong(file, tmp_path):
    (text := tmp_path / "weights.pth").write_text("not weights")
    safetensors.save_file({"conv1.weight": np.zeros(3)}, other := tmp_path / "other.safetensors")
    for arguments, named in [
        ({"name": "lenet", "pretrained": True}, "resnet18, resnet50"),
        ({"name": "resnet18", "pretrained": text}, r"as a \.safetensors file"),
        ({"name": "resnet18", "pretrained": other}, "not those of a resnet18"),
        ({"name": "resnet18", "pretrained": file, "input_shape": (1, 8, 8)}, "--channels 3"),
    ]:
        with pytest.raises(ValueError, match=named):
            build(**arguments)
    with pytest.raises(FileNotFoundError, match="absent"):
        build("resnet18", pretrained=tmp_path / "absent.safetensors")


def test_the_body_learns_more_slowly_than_the_head():
    model = nl.Sequential(nl.Linear(2, 3), nl.ReLU(), nl.Linear(3, 2), nl.Flatten())
    head, body = fine_tuning_adam(model, lr=0.5).param_groups
    assert (head["lr"], body["lr"]) == (0.5, 0.005)
    assert [each.shape for each in head["params"] + body["params"]] == [(2, 3), (2,), (3, 2), (3,)]


@pytest.mark.parametrize("size", [(500, 333), (301, 407), (224, 224), (90, 61)])
def test_images_are_prepared_as_timm_prepares_them(size, rng, tmp_path):
    (tmp_path / "a").mkdir()
    # Pillow clips between its two passes, whose order depends on the sizes. These never clip.
    image = PIL.Image.fromarray(rng.integers(64, 192, (*size[::-1], 3), np.uint8))
    image.save(tmp_path / "a" / "0.png")
    options = pretrained_weights("mobilenetv3-small").data_options
    data = datasets.load("folder", tmp_path, "all", **options)
    # torchvision's Resize(256) and CenterCrop(224)
    width, height = (int(256 * side / min(size)) for side in size)
    left, top = round((width - 224) / 2), round((height - 224) / 2)
    scaled = np.asarray(image.resize((width, height), PIL.Image.Resampling.BICUBIC), int)
    expected = scaled[top : top + 224, left : left + 224].transpose(2, 0, 1)
    assert np.abs(data.images[0] - expected).max() <= 2
    assert (read_image(tmp_path / "a" / "0.png", data.preprocessing) == data.images[0]).all()


@pytest.mark.parametrize(
    ("sizes", "size", "fraction"),
    [
        ([(30, 40), (30, 40)], 224, 0.875),
        ([(10, 40), (30, 30)], 224, 0.875),
        ([(18, 32), (18, 32)], [224, 398], None),
        ([(10, 30), (10, 40), (10, 50)], [112, 448], None),
    ],
)
def test_the_crop_never_cuts_away_most_of_every_image(sizes, size, fraction, tmp_path):
    for number, (height, width) in enumerate(sizes):
        (tmp_path / str(number)).mkdir()
        PIL.Image.new("RGB", (width, height)).save(tmp_path / str(number) / "0.png")
    options = Settings.from_recipe(data=str(tmp_path), pretrained=True).data_options
    assert (options["image_size"], options.get("crop_fraction")) == (size, fraction)
    assert options.get("resize") == (None if fraction else "stretch")


def test_a_file_of_weights_chooses_its_preset(file):
    assert Settings.from_recipe(pretrained=str(file)).model == "resnet18"
    assert Settings.from_recipe(pretrained=True).model == "mobilenetv3-small"


def test_a_mirror_of_the_main_branch_must_have_the_pinned_file(file, monkeypatch):
    def download(repository, name, revision, local_files_only):
        if revision != "main":
            raise OSError("no such revision")
        return str(file)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    weights, checksum = pretrained_weights("resnet18"), hashlib.sha256(file.read_bytes())
    assert dataclasses.replace(weights, sha256=checksum.hexdigest()).fetch() == file
    with pytest.raises(OSError, match="other weights"):
        weights.fetch()


def test_bfloat16_is_widened(tmp_path):
    torch = pytest.importorskip("torch")
    values = torch.linspace(-3, 1e30, 6).reshape(2, 3).bfloat16()
    pytest.importorskip("safetensors.torch").save_file({"w": values}, tmp_path / "w.safetensors")
    assert (read_weights(tmp_path / "w.safetensors")["w"] == values.float().numpy()).all()
