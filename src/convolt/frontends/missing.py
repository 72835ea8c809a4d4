"""Collects what an importer has no translation for, so that one error can list it all."""

from __future__ import annotations

from convolt.errors import UnsupportedError

_PLACES_SHOWN = 3


class Missing:
    def __init__(self) -> None:
        self._places: dict[str, list[str]] = {}

    def add(self, what: str, place: str) -> None:
        self._places.setdefault(what, []).append(place)

    def raise_if_any(self, network: str) -> None:
        if self._places:
            listed = "; ".join(f"{what} in {_some(places)}" for what, places in self._places.items())
            raise UnsupportedError(f"{network} needs what convolt lacks: {listed}")


def _some(places: list[str]) -> str:
    distinct = list(dict.fromkeys(places))
    more = len(distinct) - _PLACES_SHOWN
    return ", ".join(distinct[:_PLACES_SHOWN]) + (f" and {more} more" if more > 0 else "")
