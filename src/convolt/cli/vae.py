"""The commands `convolt vae encode` and `convolt vae decode`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

from convolt.batch.inputs import find_inputs, is_pattern
from convolt.batch.targets import is_folder_name, prepare_folder, prepare_target
from convolt.batch.task import ModelChoice, describe
from convolt.cli.option_groups import takes_option_groups
from convolt.cli.options import (
    DeviceOptions,
    ModelOption,
)
from convolt.cli.profiling import Profiling
from convolt.cli.progress import Display
from convolt.cli.terminal import notify, show
from convolt.errors import UsageError
from convolt.models import defaults

if TYPE_CHECKING:
    from convolt.models.tasks.autoencoder import Autoencoder

Frames = Iterable[NDArray[Any]]

vae = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Turn pictures or video into a diffusion model's latents, and back.",
)

FramesArgument = Annotated[
    list[str],
    typer.Argument(metavar="INPUT...", help="Pictures, a folder or pattern of them, a video or a .npy file."),
]
LatentsArgument = Annotated[Path, typer.Argument(metavar="LATENTS", help="A .npy file.", readable=False)]
LatentsOutput = Annotated[Path, typer.Option("-o", "--output", metavar="LATENTS", help="A .npy file.")]
FramesOutput = Annotated[
    str,
    typer.Option(
        "-o",
        "--output",
        metavar="OUTPUT",
        help="A picture, a video (.mp4, .mov, .mkv, .webm), a .npy file, or a folder for PNG frames.",
    ),
]
RateOption = Annotated[float, typer.Option("--fps", metavar="N", help="A video's frames a second.")]


@vae.command()
@takes_option_groups
def encode(
    arguments: FramesArgument,
    output: LatentsOutput,
    source: ModelOption = defaults.VAE.source,
    *,
    options: DeviceOptions,
    profiling: Profiling,
) -> None:
    """Encode pictures or a video as latents."""
    from convolt.atomic import atomic_file
    from convolt.media.frames import as_frames

    if output.suffix.lower() != ".npy":
        raise UsageError(f"cannot write {output}: the name of a file of latents ends in .npy")
    inputs = [path for argument in arguments for path in _paths(argument)]
    prepare_target(output, inputs)
    profiling.prepare(inputs)
    frames = as_frames(inputs)
    first = next(frames)  # an unreadable input is found before the wait for the model
    model = _load(options.model(source))
    with profiling.checking(model.device):
        latents = model.encode(chain([first], frames))
    with atomic_file(output) as file:
        np.save(file, latents)
    show(output)
    if profiling.is_wanted:
        profiling.add(model.profile_step("encode", inputs))
        profiling.save()


@vae.command()
@takes_option_groups
def decode(
    path: LatentsArgument,
    output: FramesOutput,
    source: ModelOption = defaults.VAE.source,
    rate: RateOption = 16,
    *,
    options: DeviceOptions,
    profiling: Profiling,
) -> None:
    """Decode latents to pictures or a video."""
    from convolt.media.arrays import read_array

    if not 0.01 <= rate <= 1000:
        raise UsageError(f"--fps is between 0.01 and 1000, not {rate:g}")
    latents = read_array(path)
    profiling.prepare([path])
    model = _load(options.model(source))
    write = _writer(output, model.decoded_shape(latents), rate)
    prepare_target(Path(output), [path])
    with profiling.checking(model.device), closing(Display(1, "frames", [path])) as display:
        write(model.decoded_frames(latents, partial(display.stepped, path)))
    show(output)
    if profiling.is_wanted:
        profiling.add(model.profile_step("decode", latents))
        profiling.save()


def _paths(argument: str) -> list[Path]:
    """Expands one argument. Expanding them all together would drop a frame that is given twice."""
    if not is_pattern(argument):
        return [Path(argument)]
    return [file.path for file in find_inputs([argument], lambda _: True, "files").inputs]


def _load(choice: ModelChoice) -> Autoencoder:
    from convolt.models.tasks.autoencoder import Autoencoder

    model = choice.load()
    if not isinstance(model, Autoencoder):
        raise choice.wrong(model, "is no VAE")
    notify(describe(model))
    return model


def _writer(output: str, shape: tuple[int, ...], rate: float) -> Callable[[Frames], None]:
    """Chooses a function that saves frames in `output` as they come, so that only a few are held."""
    from convolt.media.clip_files import save_pictures
    from convolt.media.picture import Picture
    from convolt.media.video.codecs import CONTAINERS
    from convolt.media.writing import FORMATS

    target, suffix = Path(output), Path(output).suffix.lower()
    if is_folder_name(output):
        prepare_folder(target)
        return partial(_write_pictures, [target / f"frame-{index:05}.png" for index in range(shape[0])])
    if suffix in CONTAINERS:
        return lambda frames: save_pictures(map(Picture, frames), target, rate)
    if suffix == ".npy":
        return partial(_write_array, target, shape)
    if suffix in FORMATS and shape[0] == 1:
        return partial(_write_pictures, [target])
    endings = ", ".join([*(FORMATS if shape[0] == 1 else ()), *CONTAINERS, ".npy"])
    what = "a frame" if shape[0] == 1 else f"{shape[0]} frames"
    raise UsageError(f"cannot write {what} to {target}: end the name in {endings}, or in / for a folder")


def _write_pictures(targets: list[Path], frames: Frames) -> None:
    from convolt.media.picture import Picture
    from convolt.media.writing import write_picture

    for target, frame in zip(targets, frames, strict=True):
        write_picture(Picture(frame).as_type(np.uint8), target)


def _write_array(target: Path, shape: tuple[int, ...], frames: Frames) -> None:
    from convolt.atomic import atomic_file

    with atomic_file(target) as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        for frame in frames:
            file.write(frame.astype("<f4", copy=False).tobytes())
