"""Gives the floats that a network gets for a picture."""

import numpy as np

import convolt
from convolt.graph.definitions.pixels import as_argument
from convolt.media.reading import as_shown


def preprocessed(preprocessor, image):
    pixels = np.asarray(preprocessor.resize(as_shown(image)))[None]
    return convolt.compile(preprocessor.normalise, "cpu")(as_argument(pixels))
