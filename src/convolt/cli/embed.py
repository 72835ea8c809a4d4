"""The command `convolt embed`, which saves an encoder's tokens for pictures or sounds."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from convolt.batch.inputs import InputFile, find_inputs
from convolt.batch.targets import Naming
from convolt.batch.task import FileJob, ModelChoice, ResizingTask, Result
from convolt.cli.batches import inputs_in, photos_in, save_each
from convolt.cli.option_groups import takes_option_groups
from convolt.cli.options import (
    MODEL_HELP,
    BatchOptions,
    SkipExistingOption,
)
from convolt.models import defaults
from convolt.models.model import Model, Progress
from convolt.runtime.inspection.profile import Profile

if TYPE_CHECKING:
    from convolt.models.tasks.embedders import AudioEmbedder, ImageEmbedder

_SOUND_SUFFIX = re.compile(
    r"\.(wav|w64|aiff?|caf|au|flac|mp3|aac|ac3|og[ga]|opus|amr|wv|m4[ab]|mp4|mov|webm|mk[av]|wma|avi)"
)

InputsArgument = Annotated[
    list[str], typer.Argument(metavar="INPUT...", help="Pictures or audio: files, folders or patterns.")
]
EncoderOption = Annotated[
    str | None,
    typer.Option(
        "-m",
        "--model",
        metavar="MODEL",
        help=f"{MODEL_HELP} By default {defaults.EMBED_PICTURES.source}, "
        f"or {defaults.EMBED_SOUNDS.source} if all inputs are sounds.",
    ),
]
OutputOption = Annotated[
    str | None,
    typer.Option(
        "-o",
        "--output",
        metavar="OUTPUT",
        help="A .npy file or a folder. By default NAME-tokens.npy in this folder.",
    ),
]
NoProjectorOption = Annotated[
    bool, typer.Option("--no-projector", help="Gemma-3: give the tower's tokens, before the projector.")
]
ShortContextOption = Annotated[
    bool, typer.Option("--short-context", help="Whisper: do not pad the audio to 30 seconds.")
]


@takes_option_groups
def embed(
    inputs: InputsArgument,
    source: EncoderOption = None,
    output: OutputOption = None,
    no_projector: NoProjectorOption = False,
    short_context: ShortContextOption = False,
    skip_existing: SkipExistingOption = False,
    *,
    options: BatchOptions,
) -> None:
    """Save the tokens that an encoder makes of each picture or sound."""
    naming = Naming(output, "-tokens", default="npy", pictures=False, arrays=True)
    task = EmbedTask(not no_projector, short_context)
    if source is None:
        are_sounds = all(_is_sound_name(file.path) for file in _pictures_and_sounds(inputs))
        source = (defaults.EMBED_SOUNDS if are_sounds else defaults.EMBED_PICTURES).source
    save_each(task, _inputs_for(options.model(source), inputs), naming, skip_existing, source, options)


@dataclass
class EmbedTask(ResizingTask):
    projector: bool
    short_context: bool

    def refusal(self, model: Model) -> str | None:
        from convolt.models.tasks.embedders import AudioEmbedder, ImageEmbedder

        if isinstance(model, ImageEmbedder):
            return "takes pictures; --short-context is for audio" if self.short_context else None
        return None if isinstance(model, AudioEmbedder) else "does not embed"

    def read(self, source: Path) -> Any:
        """Decodes a file as its name suggests, since the model may not be loaded yet."""
        from convolt.media.audio import as_samples
        from convolt.media.reading import is_picture_name
        from convolt.media.spectrogram import SAMPLE_RATE

        if _is_sound_name(source):
            return as_samples(source, SAMPLE_RATE), SAMPLE_RATE
        return super().read(source) if is_picture_name(source) else source

    def reduce(self, model: ImageEmbedder | AudioEmbedder, data: Any) -> Any:
        from convolt.models.tasks.embedders import ImageEmbedder

        is_picture = isinstance(model, ImageEmbedder) and not isinstance(data, tuple | Path)
        return super().reduce(model, data) if is_picture else data

    def compute(
        self, model: ImageEmbedder | AudioEmbedder, data: Any, job: FileJob, progress: Progress
    ) -> Result:
        from convolt.models.tasks.embedders import AudioEmbedder

        fits = isinstance(data, tuple) == isinstance(model, AudioEmbedder)
        source = data if fits else job.source  # which the model reads, or says why it cannot
        return model.embed(source, projector=self.projector, short_context=self.short_context)

    def profile(self, model: ImageEmbedder | AudioEmbedder, data: Any, job: FileJob) -> Profile:
        return model.profile_embedding(job.source, self.projector, self.short_context)


def _inputs_for(choice: ModelChoice, arguments: list[str]) -> list[InputFile]:
    """Finds the inputs. Only if folders hold both pictures and sounds is the model loaded, to choose."""
    from convolt.models.tasks.embedders import AudioEmbedder

    kinds = {_is_sound_name(file.path) for file in _pictures_and_sounds(arguments) if not file.is_named}
    takes_sounds = isinstance(choice.on("cpu").load(), AudioEmbedder) if len(kinds) > 1 else any(kinds)
    return inputs_in(arguments, _is_sound_name, "sounds") if takes_sounds else photos_in(arguments)


def _pictures_and_sounds(arguments: list[str]) -> list[InputFile]:
    from convolt.media.reading import is_picture_name

    def is_either(path: Path) -> bool:
        return is_picture_name(path) or _is_sound_name(path)

    return find_inputs(arguments, is_either, "pictures or sounds").inputs


def _is_sound_name(path: Path) -> bool:
    return _SOUND_SUFFIX.fullmatch(path.suffix.lower()) is not None
