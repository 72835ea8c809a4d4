"""Picks one of the ways to run a convolution, a matrix product or an attention."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from convolt.backends.base import FRUGAL
from convolt.backends.gpu.launch import GpuLaunch, KernelTarget
from convolt.backends.gpu.selectors.operands import has_aligned_octets
from convolt.graph.view import View

# A program keeps a kernel for a new image size unless it would take this many times as long as the best.
# Another kernel costs a compile, and another copy of the packed weights.
_LOYALTY = 1.5


class Candidate(NamedTuple):
    cycles: float
    launches: Callable[[], list[GpuLaunch]]
    name: str = ""
    fits: bool = True  # the device's registers, as far as can be told without compiling
    is_lavish: bool = False  # with scratch memory


class Choice(NamedTuple):
    """A layer and the candidates that could run it.

    Tuning files hold `key` and the candidates' names, so their wording must not change.
    """

    layer: str  # all that matters but the size of the image
    products: int
    output: View
    candidates: Sequence[Candidate]

    @property
    def key(self) -> str:
        """The layer's name in a tuning file. Amounts of work within half an octave share one."""
        return f"{self.layer}, 2^{round(2 * math.log2(max(self.products, 1))) / 2:g} products"

    @property
    def estimated_best(self) -> Candidate:
        return min(self.candidates, key=_rank)


def _rank(candidate: Candidate) -> tuple[bool, float]:
    return not candidate.fits, candidate.cycles


def choose(choice: Choice, target: KernelTarget) -> list[GpuLaunch]:
    """Returns the launches of the tuned winner, or else of a kernel compiled before or best by estimate."""

    def tag(candidate: Candidate) -> str:
        return f"{choice.layer}: {candidate.name}"

    if FRUGAL in target.familiar:
        frugal = [each for each in choice.candidates if not each.is_lavish]
        choice = choice._replace(candidates=frugal or choice.candidates)
    best, winner = choice.estimated_best, target.winners.get(choice.key)
    tuned = [each for each in choice.candidates if each.name == winner]
    familiar = [
        each
        for each in choice.candidates
        if tag(each) in target.familiar and each.cycles <= _LOYALTY * best.cycles
    ]
    if tuned:  # it was timed, spills and all
        chosen, made = tuned[0], tuned[0].launches()
    else:
        chosen, made = _least_spilling(
            [*sorted(familiar, key=_rank), *sorted(choice.candidates, key=_rank)], target
        )
    launches = [replace(launch, choice=tag(chosen), is_lavish=chosen.is_lavish) for launch in made]
    if target.observer:  # only now, as a step that is too large is refused above and comes back in parts
        target.observer(choice)
    return launches


def _least_spilling(ranked: Sequence[Candidate], target: KernelTarget) -> tuple[Candidate, list[GpuLaunch]]:
    """Returns the first candidate that is not known to spill, with its launches."""
    spilling = []
    for candidate in ranked:
        launches = candidate.launches()
        if not (spills := sum(map(target.known_spills, launches))):
            return candidate, launches
        spilling.append((spills, candidate, launches))
    return min(spilling, key=lambda each: each[0])[1:]


def form(view: View, axis: int) -> str:
    """Names an operand's type, with `x8` added if it loads eight elements at a time along `axis`."""
    return (
        f"{view.dtype}x8" if not view.dtype.is_blocked and has_aligned_octets(view, axis) else str(view.dtype)
    )
