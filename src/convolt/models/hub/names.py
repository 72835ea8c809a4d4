"""Reads the ways in which people name a model on the hub: an id, an id with a file, or a pasted address."""

from __future__ import annotations

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from convolt.errors import FileError
from convolt.formats.weight_files import READERS, is_index

_REPOSITORY = r"(?P<repository>\w[\w.-]*/\w[\w.-]*)"
_KIND = r"((?P<kind>dataset|space)s/)?"
_ID = re.compile(rf"{_KIND}{_REPOSITORY}(@(?P<revision>[\w.%-]+))?(/(?P<path>.*))?", re.ASCII)
_PAGE = re.compile(
    rf"{_KIND}{_REPOSITORY}(/(blob|resolve|raw|tree)/(?P<revision>refs/pr/\d+|[\w.%-]+)(/(?P<path>.*))?)?",
    re.ASCII,
)
_HUB = r"(https?://)?(www\.)?(huggingface\.co|hf\.co)"


class HubName(NamedTuple):
    repository: str
    path: str = ""  # of a file or a folder in it
    revision: str = "main"
    kind: str = "model"  # or "dataset" or "space", where people keep weights too

    def __str__(self) -> str:
        revision = "" if self.revision == "main" else f"@{quote(self.revision, safe='')}"
        return f"{self._place}{revision}/{self.path}".removesuffix("/")

    @property
    def _place(self) -> str:
        return self.repository if self.kind == "model" else f"{self.kind}s/{self.repository}"

    @property
    def is_file(self) -> bool:
        return is_index(self.path) or self.path.lower().endswith((*READERS, ".pth.tar", ".onnx"))

    @property
    def address(self) -> str:
        """The address at which a browser downloads the file, or shows the folder."""
        view = "resolve" if self.is_file else "tree"
        page = f"{self._place}/{view}/{quote(self.revision, safe='')}/{quote(self.path)}"
        return f"{endpoint()}/{page}".removesuffix("/")


def endpoint() -> str:
    from huggingface_hub import constants

    return constants.ENDPOINT


def hub_name(source: str) -> HubName | None:
    """Returns what a text names on the hub, or None if it has none of the hub's forms."""
    source = source.strip()
    if start := re.match(rf"({re.escape(endpoint())}|{_HUB})/", source, re.IGNORECASE):
        page = re.split("[?#]", source[start.end() :])[0].rstrip("/")
        if (match := _PAGE.fullmatch(page)) is None:
            raise FileError(f"{source} is not the address of a model's page, folder or file on the hub")
        path = unquote(match["path"] or "")
    elif re.match("https?://", source, re.IGNORECASE):
        raise FileError(
            f"{source} is not on the Hugging Face hub; download the file and name that, "
            "or set HF_ENDPOINT if this is a mirror of the hub"
        )
    elif match := _ID.fullmatch(source.removeprefix("hf://").rstrip("/")):
        path = match["path"] or ""
    else:
        return None
    revision = unquote(match["revision"] or "main")
    if not all(map(is_plain_path, filter(None, (path, revision)))):
        return None
    return HubName(match["repository"], path, revision, match["kind"] or "model")


def is_plain_path(path: str) -> bool:
    """Says whether a path stays below the folder that it starts from, on every system."""
    return path.isprintable() and not {"", ".", ".."} & {*path.split("/")} and not {*path} & {*"\\:"}
