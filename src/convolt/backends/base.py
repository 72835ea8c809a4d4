"""The seam between the runtime and a device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from convolt.graph.node import Op
from convolt.graph.step import Step
from convolt.graph.view import Storage, View

Precision = Literal["f16", "f32"]
DeviceKind = Literal["discrete", "integrated", "virtual", "software", "cpu"]

FRUGAL = "frugal"  # a choice that stands for doing without lavish launches


@dataclass(frozen=True)
class DeviceInfo:
    """One entry of `convolt.devices()`."""

    name: str  # as `device=` takes it: "cpu", "vulkan:0"
    description: str
    kind: DeviceKind
    driver: str
    memory: int  # bytes
    matrix_size: int | None = None  # edge of the f16 matrix units that our kernels use, if any
    note: str = ""


class Refusal(Exception):
    """Raised by `select`, with the reason: the device will not run this step."""


class TooLarge(Refusal):
    """The device would run the step on smaller tensors."""


@dataclass(frozen=True, eq=False)
class Launch:
    """One run of one kernel. It touches no memory but these views."""

    kernel: str
    reads: tuple[View, ...]
    writes: tuple[View, ...]
    choice: str = field(
        default="", kw_only=True
    )  # names the way that its step is run, where there were several

    is_lavish: bool = field(default=False, kw_only=True)  # its way buys speed with much scratch memory

    @property
    def is_setup(self) -> bool:
        """It makes a constant, such as packed weights, and so runs once and not with every call."""
        return self.writes[0].is_constant

    def with_views(self, reads: tuple[View, ...], writes: tuple[View, ...]) -> Self:
        """The same launch on views that differ from its own only in their storages."""
        other = object.__new__(type(self))  # `replace` takes five times as long, for every step of a network
        object.__setattr__(other, "__dict__", {**self.__dict__, "reads": reads, "writes": writes})
        return other


class RegisterUse(NamedTuple):
    """A driver's figures for a compiled kernel, in its own units. None is for one that it does not give."""

    registers: int
    spills: int | None
    occupancy: int | None

    @staticmethod
    def worst(uses: Sequence[RegisterUse]) -> RegisterUse:
        return RegisterUse(
            max(use.registers for use in uses),
            max((use.spills for use in uses if use.spills is not None), default=None),
            min((use.occupancy for use in uses if use.occupancy is not None), default=None),
        )

    def texts(self) -> list[str]:
        return ["-" if figure is None else str(figure) for figure in self]


class Buffer:
    """Device memory, freed when the last reference to it goes."""

    nbytes: int


@dataclass(frozen=True)
class Place:
    buffer: Buffer
    offset: int = 0


Places = Mapping[Storage, Place]


class Recording:
    """Launches, ready to be replayed. Keeps alive the memory that they use."""


class Upload(NamedTuple):
    """Writes an array's elements, whatever its strides, densely in row-major order."""

    source: NDArray[Any]
    target: Place


class Download(NamedTuple):
    source: Place
    target: NDArray[Any]  # dense


class DeviceCopy(NamedTuple):
    source: Place
    target: Place
    nbytes: int


Command = Upload | Download | DeviceCopy | Recording


class Transfer(NamedTuple):
    """Where one of a round trip's arrays goes, or comes from."""

    storage: Storage
    place: Place


# Uploads the first arrays, runs a recording, and downloads into the second.
RoundTrip = Callable[[Sequence[NDArray[Any]], Sequence[NDArray[Any]]], None]


class Device(ABC):
    info: DeviceInfo
    max_buffer_bytes: int
    narrows_activations: bool  # at f16 precision, whether it gains from keeping activations in f16
    folds_upsampling: bool  # whether it gains from `passes.fold_upsampling`
    folds_attention_scales = False  # likewise, at f16 precision
    shares_host_memory = False  # whether it can `adopt` an array

    @property
    def is_lost(self) -> bool:
        """It can run nothing more, and has to be opened again."""
        return False

    @abstractmethod
    def select(
        self, step: Step[Op], precision: Precision, familiar: Set[str] = frozenset()
    ) -> Sequence[Launch]:
        """The launches that run `step`, in order, or a `Refusal`. Cheap, and needs no data.

        This is the only source of support claims: what it returns must build and run. It leans towards
        the `familiar` choices, whose pipelines and packed weights exist already. With `FRUGAL` among
        them, it makes no lavish launch.
        """

    def compile(self, launches: Sequence[Launch]) -> None:  # noqa: B027 (most devices have nothing to do)
        """Does ahead of recording what takes long for these launches. Any thread may call it."""

    def approves(self, launches: Iterable[Launch]) -> bool:
        """Says whether what it selected stands. It may compile them, and learn to select better ones."""
        return True

    def register_use(self, launch: Launch) -> RegisterUse | None:
        return None

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer:
        """Returns new memory, or raises `OutOfMemoryError`."""

    def adopt(self, memory: NDArray[np.uint8]) -> Buffer:
        """A buffer that is this very array, for a constant that would otherwise be held twice."""
        raise NotImplementedError

    @abstractmethod
    def free_bytes(self) -> int:
        """How much more may be allocated, as far as the system tells."""

    @abstractmethod
    def record(self, launches: Sequence[Launch], places: Places, repeats: int = 1) -> Recording:
        """Prepares launches for `execute`. With `repeats`, they run that often, one round at a time."""

    @abstractmethod
    def execute(self, commands: Sequence[Command]) -> None:
        """Runs the commands in order and returns when all are done. Any thread may call it."""

    def round_trip(
        self, inputs: Sequence[Transfer], recording: Recording, outputs: Sequence[Transfer]
    ) -> RoundTrip:
        """Prepares a call that is made many times. A device may do that better than with `execute`."""

        def run(sources: Sequence[NDArray[Any]], targets: Sequence[NDArray[Any]]) -> None:
            uploads = [Upload(source, each.place) for source, each in zip(sources, inputs, strict=True)]
            downloads = [Download(each.place, target) for each, target in zip(outputs, targets, strict=True)]
            self.execute([*uploads, recording, *downloads])

        return run

    @abstractmethod
    def profile(self, launches: Sequence[Launch], places: Places) -> list[float]:
        """Runs the launches once, one after the other, and returns the seconds that each took."""


Selector = TypeVar("Selector", bound=Callable[..., Any])


class Selectors(Generic[Selector]):
    """A backend's table from op class to the function that selects its launches."""

    def __init__(self, backend: str) -> None:
        self._backend = backend
        self._by_op: dict[type[Op], Selector] = {}

    def register(self, op: type[Op]) -> Callable[[Selector], Selector]:
        def add(selector: Selector) -> Selector:
            self._by_op[op] = selector
            return selector

        return add

    def of(self, op: Op) -> Selector:
        if type(op) not in self._by_op:
            raise Refusal(f"there is no {self._backend} kernel for {op.name}")
        return self._by_op[type(op)]
