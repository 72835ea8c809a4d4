"""What a user gets from pip, in clean environments outside the checkout. Needs a package index."""

import ctypes
import json
import os
import subprocess
import sys
import zipfile
from pathlib import PurePath

import numpy as np
import pytest
import torch
from support import ROOT, nmse, uniform
from torch import nn

import convolt
from convolt.backends.gpu.sources import variants
from convolt.frontends.ggml.plugin.build import TARGETS, library_path
from convolt.models.locating import locate

CLASSIFIER = "microsoft/resnet-50"
LIBRARY = "convolt/backends/gpu/library/"
HEAVY_MODULES = {"PIL", "av", "gguf", "huggingface_hub", "rich", "tifffile", "typer", "vulkan"}
HEAVY_MODULES |= {"ml_dtypes", "png", "psutil", "safetensors"}


class Environment:
    def __init__(self, folder):
        self.folder = folder
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)

    def run(self, program, *arguments, **variables):
        """Its output, once it has succeeded."""
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(
            [self.folder / "bin" / program, *arguments],
            cwd=self.folder,
            env=inherited | {"CONVOLT_CACHE_DIR": str(self.folder / "cache")} | variables,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("builder"))


@pytest.fixture(scope="module")
def wheel(builder):
    builder.run("pip", "wheel", "--no-deps", "--wheel-dir", "wheel", ROOT)
    (path,) = builder.folder.glob("wheel/*.whl")
    return path


@pytest.fixture(scope="module", params=["wheel", pytest.param("git", marks=pytest.mark.slow)])
def installed(request, tmp_path_factory):
    requirement = request.getfixturevalue("wheel") if request.param == "wheel" else url_of_head()
    environment = Environment(tmp_path_factory.mktemp(request.param))
    environment.run("pip", "install", "--no-compile", requirement)
    return environment


def url_of_head():
    if not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()
    return f"git+{ROOT.as_uri()}@{commit}"


def files_in(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return set(archive.namelist())


def test_the_wheel_is_small_pure_and_typed(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")
    assert wheel.stat().st_size < 10_000_000
    assert "convolt/py.typed" in files_in(wheel)


def test_the_wheel_holds_every_kernel_built_and_no_slang(wheel):
    with zipfile.ZipFile(wheel) as archive:
        manifest = json.loads(archive.read(f"{LIBRARY}manifest.json"))
    assert {name: entry["digest"] for name, entry in manifest.items()} == {
        variant.name: variant.digest for variant in variants()
    }
    built = {f"{LIBRARY}{name}.{suffix}" for name in manifest for suffix in manifest[name]["languages"]}
    assert {name for name in files_in(wheel) if name.endswith((".spv", ".metal", ".slang"))} == built


def test_the_wheel_holds_a_ggml_plugin_for_each_system_and_no_c(wheel):
    shipped = {
        PurePath(name).name for name in files_in(wheel) if name.endswith((".so", ".dylib", ".dll", ".c"))
    }
    assert shipped == {library_path(*target).name for target in TARGETS}


def test_the_ggml_plugin_needs_no_compiler(installed):
    variables = dict(line.split("=", 1) for line in installed.run("convolt", "ggml", "--env").splitlines())
    assert variables["GGML_BACKEND_PATH"].startswith(str(installed.folder))
    assert ctypes.CDLL(variables["GGML_BACKEND_PATH"]).ggml_backend_init


@pytest.mark.slow
def test_an_sdist_builds_the_same_files(builder, wheel):
    builder.run("pip", "install", "build")
    builder.run("python", "-m", "build", "--outdir", "dist", ROOT)  # an sdist, and then a wheel from that
    (sdist,), (rebuilt,) = builder.folder.glob("dist/*.tar.gz"), builder.folder.glob("dist/*.whl")
    assert sdist.stat().st_size < 10_000_000
    assert files_in(rebuilt) == files_in(wheel)


def test_neither_slang_nor_pytorch_comes_along(installed):
    packages = {package["name"] for package in json.loads(installed.run("pip", "list", "--format", "json"))}
    assert "convolt" in packages
    assert not packages & {"slangpy", "torch", "ziglang"}


def test_an_imported_network_runs_where_pytorch_is_not_installed(installed, tmp_path):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.GELU(), nn.MaxPool2d(2)).eval()
    x, (saved, given, result) = (
        uniform(1, 3, 10, 10),
        (tmp_path / name for name in ("a.gguf", "x.npy", "y.npy")),
    )
    program = convolt.from_torch(network, x, device="cpu")
    program.save(saved, x)
    np.save(given, x)
    installed.run("convolt", "run", saved, given, "-o", result, "-b", "cpu")
    assert nmse(np.load(result), program(x)) < 1e-12  # pip may have chosen another NumPy, and so another BLAS


def test_the_import_is_light(installed):
    code = "import sys, convolt; print(convolt.__file__, *sys.modules, sep='\\n')"
    path, *modules = installed.run("python", "-c", code).splitlines()
    assert path.startswith(str(installed.folder))
    assert not HEAVY_MODULES.intersection(modules)


@pytest.mark.skipif(sys.platform != "linux", reason="hides the loader from Linux's dynamic linker")
def test_the_cpu_runs_without_a_vulkan_loader(installed, tmp_path):
    (tmp_path / "libvulkan.so.1").touch()  # found first, and no library
    (tmp_path / "libvulkan.so").touch()
    code = (
        "import numpy as np, convolt; from convolt import ops;"
        "run = convolt.compile(lambda x: ops.conv2d(x, np.ones((1, 2, 3, 3))));"
        "print(*(info.name for info in convolt.devices()), run(np.ones((1, 2, 3, 3))).item())"
    )
    assert installed.run("python", "-c", code, LD_LIBRARY_PATH=str(tmp_path)) == "cpu 18.0\n"


def test_the_cat_is_classified(installed):
    try:
        locate(CLASSIFIER)
    except convolt.FileError as error:
        pytest.skip(str(error))
    best = installed.run("convolt", "classify", ROOT / "examples" / "cat.png").splitlines()[1]
    assert "cat" in best


def test_cases_pass_on_vulkan(installed, gpu):
    cases = [
        "CONV_2D(ne_input=[9,8,16,1],ne_kernel=[3,3,16,8],type_kernel=f16)",
        "GET_ROWS(type=q4_0,n=256,m=5,r=4,be1=1,be2=1,v=0)",
    ]
    assert "2/2 tests passed" in installed.run("convolt", "test", "-b", gpu, "-o", ",".join(cases))
