"""Makes folders of small photos, and checks what a nearest-neighbour upscaler makes of them."""

from pathlib import Path

import numpy as np
from PIL import Image


def make_photos(*names, side=6):
    for seed, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (side, side, 3), np.uint8)).save(name)
    return list(names)


def assert_doubled(source, target):
    with Image.open(source) as small, Image.open(target) as large:
        np.testing.assert_array_equal(large, np.asarray(small).repeat(2, 0).repeat(2, 1))


def files_in(folder):
    """Lists every file under a folder by its relative path, hidden ones too."""
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file())
