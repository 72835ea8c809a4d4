"""A function that is traced, planned and bound once for each signature. Programs and models are built on it.

A signature has a `TensorType` for each array among a call's arguments, and the other arguments as they are.
"""

from __future__ import annotations

import functools
import math
import operator
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from convolt.backends.base import Device, Precision
from convolt.errors import OutOfMemoryError
from convolt.graph.host_array import host_array
from convolt.graph.host_bytes import BorrowedArrayChanged, borrowing
from convolt.graph.trace import TensorType, trace
from convolt.notices import notices
from convolt.recent import Recent
from convolt.runtime.device_array import DeviceArray
from convolt.runtime.devices import open_device
from convolt.runtime.executable import Argument, Executable
from convolt.runtime.inspection.check import Check, current_check
from convolt.runtime.inspection.explanation import report
from convolt.runtime.inspection.profile import Profile, profile_run
from convolt.runtime.placement import Declined, Placement
from convolt.runtime.plan import Footprint, Plan, collector_paused, plan_graph
from convolt.runtime.workspace import Call, Workspace

MAX_SEEN_SIGNATURES = 1024  # they outlive their recordings, for `Program.save`

Signature = Sequence[object]


class Resident(TensorType):
    """The type of an argument that is on the device already."""


class _Outline(NamedTuple):
    """What planning a signature showed."""

    returns_tuple: bool
    footprint: Footprint
    is_oversized: bool  # some node runs on the CPU for its size alone
    compile_seconds: float = 0.0


class CompiledFunction:
    """Several of these may share a workspace, as the networks of one model do."""

    def __init__(
        self, function: Callable[..., Any], workspace: Workspace, precision: Precision, fallback: bool
    ) -> None:
        self.function = function
        self.workspace = workspace
        self.precision = precision
        self._fallback = fallback
        self._identity = object()  # tells its shapes from those of others in the workspace
        self._seen: Recent[Hashable, Signature] = Recent(MAX_SEEN_SIGNATURES)
        self._outlines: Recent[Hashable, _Outline] = Recent(MAX_SEEN_SIGNATURES)
        self._familiar: frozenset[str] = frozenset()  # the choices of kernel made for its recorded shapes
        self._uploaded: frozenset[Hashable] = frozenset()  # the constants of the shape that it bound last
        self._announced: set[tuple[str, str]] = set()

    @property
    def device(self) -> str:
        return self.workspace.device.info.name

    def __call__(self, *arguments: Any, keep: bool = False) -> Any:
        with self.workspace.lock:
            # A brief call that repeats the last would take longer to look up than to run.
            last, form = self.workspace.last_call, (self._identity, keep, *map(_form, arguments))
            if last and last.form == form and not current_check.get():
                results = last.executable.run(arguments, keep)
            else:
                del last  # whose memory the new call may need
                last, results = self._call_anew(arguments, keep, form)
            return tuple(results) if last.returns_tuple else results[0]

    def _call_anew(self, arguments: Sequence[Any], keep: bool, form: Hashable) -> tuple[Call, list[Any]]:
        signature, arrays = split_arguments(arguments)
        key = _key(signature)
        if (check := current_check.get()) and check.wants((self._identity, key)):
            self._check(check, signature, arrays, keep)
        executable = self._executable(key, signature, keep)
        call = Call(form, executable, self._outlines[key].returns_tuple)
        is_plain = len(arrays) == len(arguments) and all(map(operator.is_, arrays, arguments))
        if is_plain and all(map(_form, arguments)):
            self.workspace.last_call = call
        return call, executable.run(arrays, keep)

    @collector_paused()
    def explain(self, *arguments: Any) -> str:
        plan = self.plan(split_arguments(arguments)[0])
        return report(plan.placement, plan.schedule)

    def profile(self, *arguments: Any) -> Profile:
        signature, arrays = split_arguments(arguments)
        with self.workspace.lock:
            executable = self.executable(signature)
            return profile_run(executable, arrays, self._outlines[_key(signature)].compile_seconds)

    def beside(self, function: Callable[..., Any]) -> CompiledFunction:
        """Another function, which takes turns with this one in the same memory."""
        return CompiledFunction(function, self.workspace, self.precision, self._fallback)

    def at_precision(self, precision: Precision) -> CompiledFunction:
        """The same function at another precision, which takes over this one's memory."""
        with self.workspace.lock:
            self.workspace.clear()
        return CompiledFunction(self.function, self.workspace, precision, self._fallback)

    def signatures(self) -> list[Signature]:
        """Returns the signatures that it was called with or told to remember."""
        return list(self._seen.values())

    def remember(self, signature: Signature) -> None:
        """Counts a signature as seen, without tracing or running."""
        with self.workspace.lock:
            self._seen[_key(signature)] = signature

    def plan(self, signature: Signature) -> Plan:
        """Traces and plans a signature afresh, and allocates nothing."""
        return self._trace_and_plan(signature)[0]

    def prepare(self, signature: Signature, keep: bool = False, whole: bool = False) -> list[Resident]:
        """Binds a signature ahead of its call, and returns the types of its results, or raises
        `OutOfMemoryError`. With `whole`, so does a tensor that is too large for the device."""
        outputs = self.executable(signature, keep, whole).placement.outputs
        return [Resident(view.shape, view.dtype) for view in outputs]

    def executable(self, signature: Signature, keep: bool = False, whole: bool = False) -> Executable:
        """The signature's executable, which may be run for as long as the workspace's lock is held."""
        key = _key(signature)
        with self.workspace.lock:
            if whole and key in self._outlines:
                self._require_whole(self._outlines[key])
            return self._executable(key, signature, keep, whole)

    def _executable(self, key: Hashable, signature: Signature, keep: bool, whole: bool = False) -> Executable:
        argument_bytes = 0
        for item in signature:
            if isinstance(item, Resident):
                argument_bytes += item.dtype.nbytes(math.prod(item.shape))
        executable = self.workspace.find((self._identity, key), argument_bytes, keep)
        if executable is None or key not in self._outlines:
            try:
                with borrowing(self._uploaded):
                    executable = self._bind(signature, argument_bytes, keep, whole)
            except BorrowedArrayChanged:  # the function reuses an array, so each use needs its copy
                executable = self._bind(signature, argument_bytes, keep, whole)
        self._seen[key] = signature
        return executable

    @collector_paused()
    def _bind(self, signature: Signature, argument_bytes: int, keep: bool, whole: bool) -> Executable:
        key, start = _key(signature), time.perf_counter()
        plan, returns_tuple = self._trace_and_plan(signature)
        is_oversized = any(placed.is_oversized for placed in plan.placement.steps)
        outline = _Outline(returns_tuple, plan.footprint(argument_bytes, keep), is_oversized)
        self._outlines[key] = outline
        if whole:
            self._require_whole(outline)
        self._uploaded = frozenset(data.key for data in plan.host_bytes)
        executable = self.workspace.bind((self._identity, key), plan, argument_bytes, keep)
        self._outlines[key] = outline._replace(compile_seconds=time.perf_counter() - start)
        self._familiar = self.workspace.choices()
        self._announce_fallbacks(plan.placement)
        return executable

    @collector_paused()
    def _trace_and_plan(self, signature: Signature) -> tuple[Plan, bool]:
        graph, returns_tuple = trace(self.function, signature)

        def plan(fallback: Device | None = None) -> Plan:
            planner = functools.partial(plan_graph, graph, self.workspace.device, self.precision, fallback)
            return self.workspace.fitting(planner, self._familiar)

        if not self._announced:  # most programs never need the CPU, whose kernels take a while to import
            try:
                return plan(), returns_tuple
            except Declined:
                if not self._fallback:
                    raise
        return plan(open_device("cpu")), returns_tuple

    def _check(self, check: Check, signature: Signature, arrays: list[Argument], keep: bool) -> None:
        """Plans the shape anew, as the CPU needs the constants that binding lets go of."""
        self.executable(signature, keep)
        key, plan = _key(signature), self.plan(signature)
        constants = plan.placement.constant_data()
        argument_bytes = self._outlines[key].footprint.arguments
        check.run(self.workspace.bind((self._identity, key), plan, argument_bytes, keep), arrays, constants)

    def _require_whole(self, outline: _Outline) -> None:
        if outline.is_oversized:
            raise OutOfMemoryError(f"a tensor is too large for {self.device}")
        self.workspace.require(outline.footprint, borrowed=outline.footprint.constants)

    def _announce_fallbacks(self, placement: Placement) -> None:
        for placed in placement.steps:
            if placed.reason and (fallback := (placed.step.op.name, placed.reason)) not in self._announced:
                self._announced.add(fallback)
                notices.warning(
                    "convolt: %s runs on the CPU, as %s declines it: %s",
                    fallback[0],
                    self.device,
                    placed.reason,
                )


def split_arguments(arguments: Sequence[Any]) -> tuple[Signature, list[Argument]]:
    """A call's signature, and the arrays to run on."""
    signature: list[object] = []
    arrays: list[Argument] = []
    for argument in arguments:
        if argument is None or isinstance(argument, (int, float, str)):
            signature.append(argument)
        elif isinstance(argument, DeviceArray):
            signature.append(Resident(argument.shape, argument._dtype))
            arrays.append(argument)
        else:
            data, shape, dtype = host_array(argument)
            signature.append(TensorType(shape, dtype))
            arrays.append(data)
    return signature, arrays


def _form(argument: object) -> Hashable:
    """Tells an array by its kind, shape and type. Anything else has no form."""
    if type(argument) is np.ndarray:
        return argument.shape, argument.dtype
    return (DeviceArray, argument.shape, argument._dtype) if isinstance(argument, DeviceArray) else None


def _key(signature: Signature) -> Hashable:
    return tuple([item if isinstance(item, TensorType) else repr(item) for item in signature])
