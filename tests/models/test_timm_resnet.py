"""timm's and torchvision's ResNets, against those libraries with their own preprocessing."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from support.oracles import run_oracle
from support.upscalers import CAT

import convolt

SEEDED = ["resnet18.a1_in1k", "resnet10t.c3_in1k", "resnet26d.bt_in1k", "resnext50_32x4d.a1h_in1k"]
PUBLISHED = ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"]

ORACLE = """
import timm, torchvision
from PIL import Image
from timm.models._hub import save_for_hf

def save_logits(name, network, prepare):
    photos = [Image.open(f"{shape}.png") for shape in ("wide", "tall")]
    numpy.save(f"{name.replace('/', '-')}.npy", network.eval()(torch.stack(list(map(prepare, photos)))))

def seeded(network):
    for norm in network.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.weight.uniform_(0.3, 0.9), norm.bias.normal_(0, 0.1)
            norm.momentum = 1
    network.train()(torch.randn(2, 3, 64, 64))  # sets the norms' statistics, so that a picture does not fade
    return network

for name in sys.argv[1:]:
    if "/" in name:
        network = timm.create_model(f"hf_hub:{name}", pretrained=True)
    else:
        save_for_hf(network := seeded(timm.create_model(name)), name, safe_serialization=True)
    save_logits(name, network, timm.data.create_transform(**timm.data.resolve_model_data_config(network)))

network = seeded(torchvision.models.resnet18())
torch.save(network.state_dict(), "torchvision.pth")
save_logits("torchvision", network, torchvision.models.ResNet18_Weights.IMAGENET1K_V1.transforms())
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("timm")
    with Image.open(CAT) as cat:
        cat.convert("RGB").crop((70, 20, 370, 280)).save(folder / "wide.png")
        cat.convert("RGB").crop((100, 0, 301, 299)).save(folder / "tall.png")
    run_oracle(ORACLE, folder, *SEEDED, *PUBLISHED)
    return folder


def assert_same_logits(model, folder, name):
    logits = [model.logits(folder / f"{shape}.png") for shape in ("wide", "tall")]
    expected = np.load(folder / f"{name.replace('/', '-')}.npy")
    assert abs(expected[0] - expected[1]).max() > 3e-3
    np.testing.assert_allclose(logits, expected, atol=3e-4)


@pytest.mark.parametrize("name", SEEDED + PUBLISHED)
def test_logits_are_timms(folder, name):
    assert_same_logits(convolt.load(name if "/" in name else folder / name, "cpu"), folder, name)


def test_logits_are_torchvisions(folder, caplog):
    assert_same_logits(convolt.load(folder / "torchvision.pth", "cpu"), folder, "torchvision")
    assert "torchvision's ImageNet set-up" in caplog.text


def with_config(folder, tmp_path, **changes):
    copy = shutil.copytree(folder / SEEDED[0], tmp_path / "copy")
    (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text()) | changes))
    return copy


@pytest.mark.parametrize("change", [{"architecture": "resnetblur18"}, {"global_pool": "max"}])
def test_another_network_with_the_same_tensors_is_refused(folder, tmp_path, change):
    with pytest.raises(convolt.FileError, match=next(iter(change))):
        convolt.load(with_config(folder, tmp_path, **change), "cpu")


def test_classes_get_their_descriptions(folder, tmp_path):
    names = [f"n{index}" for index in range(1000)]
    copy = with_config(folder, tmp_path, label_names=names, label_descriptions={n: n.upper() for n in names})
    likeliest = np.load(folder / f"{SEEDED[0]}.npy")[0].argmax()
    assert convolt.load(copy, "cpu").classify(folder / "wide.png")[0].label == f"N{likeliest}"
