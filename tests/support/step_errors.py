"""Bounds how far a device may stray from the CPU on a random step."""

import numpy as np

from convolt.formats.dtypes import BF16, F16

SUMMING = {"interpolate", "softmax", "avg_pool2d", "mean", "layer_norm", "rms_norm", "group_norm"}
SUMMING |= {"mix_pairs", "from_pixels"}  # the second may multiply where the CPU divides


def terms(step):
    """Counts the terms of about size 1 in each of a step's sums. Attention's add up to 1."""
    if step.op.name == "deform_conv2d":
        return np.prod(step.inputs[1].shape[1:])
    return 1 if step.op.name == "attention" else step.inputs[0].shape[-1]


def allowed_error(step, expected, precision):
    if not (step.epilogue or step.op.is_contraction or step.op.name in SUMMING):
        return 0
    # The drawn operands are exact in f16, but decoded weights, attention weights and samples are not.
    is_decoded = any(view.dtype.is_blocked for view in step.inputs)
    rounds_operands = precision == "f16" and (is_decoded or step.op.name in ("attention", "deform_conv2d"))
    last_place = {F16: 2.0**-10, BF16: 2.0**-7}.get(step.output.dtype, 0)
    # An operand's rounding grows with the terms of the sum, whatever the epilogue then makes of it.
    floor = 2.0**-10 * np.sqrt(terms(step)) if rounds_operands else 2e-5 * max(abs(expected).max(), 1)
    return last_place * abs(expected) + floor
