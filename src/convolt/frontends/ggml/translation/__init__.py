"""Turns stretches of a ggml graph into convolt's graphs. It reads no tensor's data and knows no device."""

# Importing a module of rules registers them.
from convolt.frontends.ggml.translation import (  # noqa: F401
    attention,
    convolution,
    elementwise,
    images,
    movement,
    positions,
    products,
    statistics,
)
from convolt.frontends.ggml.translation.regions import Window
from convolt.frontends.ggml.translation.storages import owner_of
from convolt.frontends.ggml.translation.translator import Translation, Translator, computes

__all__ = ["Translation", "Translator", "Window", "computes", "owner_of"]
