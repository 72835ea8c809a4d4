"""Opens files with PyAV in the same way under each of its versions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, BinaryIO, cast

if TYPE_CHECKING:
    from av.container import InputContainer


def open_input(file: str | BinaryIO, **options: Any) -> InputContainer:
    """Opens a file for reading, even if its tags are not UTF-8."""
    import av  # takes a tenth of a second

    if int(av.__version__.partition(".")[0]) < 19:  # the last for Python 3.11; later ones need no telling
        options["metadata_errors"] = "ignore"
    return cast("InputContainer", av.open(file, "r", **options))
