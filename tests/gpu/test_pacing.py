"""Submissions follow the time that their parts were seen to take. The clock here is a pretence."""

from types import SimpleNamespace

import pytest

from convolt.backends.gpu import pacing
from convolt.backends.gpu.pacing import Pace, PacedRecording, RecordedPart, execute_paced


@pytest.fixture
def gpu_that_takes(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(pacing, "time", SimpleNamespace(perf_counter=lambda: clock[0]))

    def run(recording, seconds_each):
        def submit(commands):
            submissions.append(commands)
            clock[0] += seconds_each * sum(isinstance(command, int) for command in commands)

        submissions = []
        execute_paced(["upload", recording, "download"], Pace(1, 1, budget=0.25), submit)
        return submissions

    return run


def test_a_fast_gpu_gets_one_submission_from_the_second_run_on(gpu_that_takes):
    recording = PacedRecording([RecordedPart(number, 0.2) for number in range(3)], (), {})
    assert gpu_that_takes(recording, 0.001) == [["upload", 0], [1], [2, "download"]]
    assert gpu_that_takes(recording, 0.001) == [["upload", 0, 1, 2, "download"]]


def test_a_gpu_that_slows_down_gets_short_submissions_again(gpu_that_takes):
    recording = PacedRecording([RecordedPart(number, 0.001) for number in range(4)], (), {})
    assert len(gpu_that_takes(recording, 0.1)) == 1
    assert gpu_that_takes(recording, 0.1) == [["upload", 0, 1], [2, 3, "download"]]
