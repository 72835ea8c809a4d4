"""Runs cases on our own devices. There is no fallback, so a pass is always the named device's."""

from __future__ import annotations

import math
from typing import Any

from convolt.backends.base import DeviceInfo, Precision
from convolt.formats.quantized import Quantized
from convolt.harness.ggml_cases.accuracy import CaseProblem
from convolt.harness.ggml_cases.case import Case, Data, require_holdable
from convolt.harness.ggml_cases.engines.base import Description, Engine, EngineTarget, Output
from convolt.harness.ggml_cases.graphs import case_graph
from convolt.harness.ggml_cases.references import Array
from convolt.harness.hardware import own_versions
from convolt.harness.stored_values import decoded
from convolt.harness.timing import Repeater
from convolt.runtime.devices import open_device
from convolt.runtime.inspection.measure import Stopwatch, run_guarded
from convolt.runtime.placement import Placement
from convolt.runtime.plan import plan_graph


class NativeEngine(Engine):
    def __init__(self, target: EngineTarget) -> None:
        assert not isinstance(target.device, DeviceInfo)
        self._device = open_device(target.device) if isinstance(target.device, str) else target.device()
        versions = own_versions(self._device.info)
        self.description = Description(self._device.info, versions, ("f32", "f16"))

    def select(self, case: Case, precision: Precision | None) -> str:
        weights = [each for each in case.allocations() if each.use == "weight"]
        require_holdable(sum(math.prod(each.shape) for each in weights))
        placement = self._place(
            case, {each.name: each.zeros() for each in weights}, precision, will_run=False
        )
        return "+".join(dict.fromkeys(kernel for placed in placement.steps for kernel in placed.kernels))

    def run(self, problem: CaseProblem, precision: Precision | None) -> Output:
        (output,), stray_writes = run_guarded(*self._load(problem, precision))
        return Output(_values(output, problem.case), stray_writes)

    def prepare(self, problem: CaseProblem, precision: Precision | None) -> tuple[Output, Repeater]:
        stopwatch = Stopwatch(*self._load(problem, precision))
        if not problem.case.result().is_dense:  # only a guarded run reads such a result in its own layout
            return self.run(problem, precision), stopwatch.repeated
        return Output(_values(stopwatch.outputs[0], problem.case)), stopwatch.repeated

    def _load(self, problem: CaseProblem, precision: Precision | None) -> tuple[Placement, list[Array]]:
        allocations, data = problem.case.allocations(), problem.data
        weights = {each.name: data[each.name] for each in allocations if each.use == "weight"}
        inputs = [data[each.name] for each in allocations if each.use == "input"]
        return self._place(problem.case, weights, precision), inputs

    def _place(
        self, case: Case, weights: Data, precision: Precision | None, will_run: bool = True
    ) -> Placement:
        graph = case_graph(case, weights)
        return plan_graph(graph, self._device, precision or "f32", will_run=will_run).placement


def _values(output: Any, case: Case) -> Array:
    return decoded(output.data if isinstance(output, Quantized) else output, case.result().dtype)
