"""Works out what a case should give, and whether a result is close enough to it."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np

from convolt.errors import UnsupportedError
from convolt.formats import codecs
from convolt.formats.dtypes import F32
from convolt.harness.ggml_cases.case import Case, require_holdable
from convolt.harness.ggml_cases.references import FLOAT32_MAX, Array
from convolt.harness.stored_values import decoded, stored

# A mean hides one wrong element among millions. So no element may be off by more than this many times the
# largest expected value times the root of the limit, which is far beyond what rounding does.
OUTLIER_FACTOR = 30
_CHUNK_ELEMENTS = 2**16


@dataclass(frozen=True)
class Verdict:
    nmse: float
    problem: str = ""  # empty for a pass


class CaseProblem:
    """A case with its seeded data and its reference, each made once and only if needed."""

    def __init__(self, case: Case, seed: int) -> None:
        result = case.result()
        require_holdable(sum(math.prod(each.shape) for each in (*case.allocations(), result.allocation)))
        self._converts = result.dtype not in (F32, case.operands()[-1].dtype)
        if self._converts and result.dtype.is_blocked and not codecs.can_encode(result.dtype):
            raise UnsupportedError(f"the harness has no reference for quantising to {result.dtype}")
        self.case = case
        self.data = case.random_data(seed)

    def operands(self) -> list[Array]:
        values = {each: decoded(self.data[each.name], each.dtype) for each in self.case.allocations()}
        read = [operand for operand in self.case.operands() if operand.allocation in values]
        return [values[operand.allocation][operand.window].transpose(operand.axes) for operand in read]

    @functools.cached_property
    def expected(self) -> Array:
        return self._reference(self.operands())

    def _reference(self, operands: list[Array]) -> Array:
        result = self.case.result()
        values = self.case.reference(operands).reshape(result.shape)
        return decoded(stored(values, result.dtype), result.dtype) if self._converts else values

    def judge(self, values: Array, limit: float, may_round: bool = False) -> Verdict:
        """Compares a result with the reference.

        With `may_round`, the reference on operands rounded to f16 counts too, if it is closer.
        """
        elementwise = not self.case.result().dtype.is_blocked  # there, a whole step may differ at a tie
        verdict = compare(values, self.expected, limit, elementwise)
        if verdict.problem and may_round and self.case.multiplies:
            rounded = self._reference([each.astype(np.float16) for each in self.operands()])
            other = compare(values, rounded, limit, elementwise)
            return min(verdict, other, key=lambda each: (bool(each.problem), each.nmse))
        return verdict


def compare(values: Array, expected: Array, limit: float, elementwise: bool = True) -> Verdict:
    """Judges values by their normalised mean squared error.

    Infinities, and the largest f32, must match in place and sign.
    """
    if values.shape != expected.shape:
        return Verdict(math.inf, f"sizes {list(values.shape[::-1])}, expected {list(expected.shape[::-1])}")
    got, wanted = values.reshape(-1), expected.reshape(-1)
    error = energy = peak = worst = 0.0
    worst_at = 0

    def element(index: int) -> str:
        position = [int(i) for i in np.unravel_index(index, values.shape)][::-1]
        return f"at {position}: {got[index]:.9g}, expected {wanted[index]:.9g}"

    for first in range(0, got.size, _CHUNK_ELEMENTS):
        a, b = (each[first : first + _CHUNK_ELEMENTS].astype(np.float64) for each in (got, wanted))
        finite = (np.abs(a) < FLOAT32_MAX) & (np.abs(b) < FLOAT32_MAX)
        if not finite.all():
            agree = finite | (np.minimum(a, b) >= FLOAT32_MAX) | (np.maximum(a, b) <= -FLOAT32_MAX)
            if not agree.all():
                at = int(np.argmin(agree))
                kind = "NaN (computed, or never written)" if np.isnan(a[at]) else "infinity mismatch"
                return Verdict(math.inf, f"{kind} {element(first + at)}")
            a, b = np.where(finite, a, 0), np.where(finite, b, 0)
        difference = np.abs(a - b)
        error, energy = error + float(np.square(difference).sum()), energy + float(np.square(b).sum())
        peak = max(peak, float(np.abs(b).max()))
        if difference.max() > worst:
            worst, worst_at = float(difference.max()), first + int(difference.argmax())

    nmse = error / energy if energy else math.inf if error else 0.0
    if nmse > limit:
        return Verdict(nmse, f"ERR = {nmse:.3g} > {limit:.3g}, worst {element(worst_at)}")
    if elementwise and worst > OUTLIER_FACTOR * math.sqrt(limit) * peak:
        return Verdict(nmse, f"outlier {element(worst_at)}")
    return Verdict(nmse)
