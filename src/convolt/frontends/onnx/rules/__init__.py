"""Holds a rule for each of ONNX's ops that convolt runs. Importing this package registers them."""

from convolt.frontends.onnx.rules import (  # noqa: F401
    elementwise,
    layers,
    movement,
    recurrent,
    reductions,
    resizing,
)
