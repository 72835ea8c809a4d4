"""The command `convolt models`, which lists the default models, the networks that load and what is cached."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from convolt.cli.terminal import show
from convolt.models.defaults import DEFAULTS


def models() -> None:
    """List the default models, the networks that load, and what is cached."""
    from convolt.models.hub.cache import cached_weights, hub_cache
    from convolt.models.loading import network_name
    from convolt.models.locating import is_on_this_machine
    from convolt.models.networks import networks

    defaults = [
        (
            each.purpose,
            each.source,
            each.licence,
            "cached" if is_on_this_machine(each.source) else "not cached",
        )
        for each in DEFAULTS
    ]
    show("Without -m, a command takes:", *_table(defaults), "")
    show("Networks that load:", *(f"  {network.NAME}" for network in networks()), "")
    cached = [(str(name), network) for name, path in cached_weights() if (network := network_name(path))]
    show(
        f"Cached in {hub_cache()}, with the network that each seems to hold:",
        *_table(cached or [("nothing",)]),
    )


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "".join(f"  {cell:<{width}}" for cell, width in zip(row, widths, strict=True)).rstrip()
