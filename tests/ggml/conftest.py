import os
import subprocess

import pytest
from ggml.running import HOST_WORKER, PATIENCE, command_for, our_lines, tool_folder

from convolt.frontends.ggml.launcher.environment import plugin_variables
from convolt.frontends.ggml.settings import BackendSettings


@pytest.fixture
def program_environment(tmp_path):
    """For a program with the plugin's variables alone, and the host worker."""
    return (
        os.environ
        | plugin_variables(BackendSettings())
        | {
            "CONVOLT_GGML_WORKER": str(HOST_WORKER),
            "CONVOLT_CACHE_DIR": str(tmp_path / "cache"),
            "WORKER_LOG": str(tmp_path / "worker.jsonl"),
            "GGML_FOLDER": str(tool_folder("CONVOLT_GGML")),
            "GGML_DISABLE_VULKAN": "1",
        }
    )


@pytest.fixture
def run_as_program(program_environment):
    """Runs a function that asserts for itself, and returns convolt's lines. None removes a variable."""

    def run(function, **variables):
        environment = {
            name: str(it) for name, it in (program_environment | variables).items() if it is not None
        }
        done = subprocess.run(
            command_for(function), env=environment, capture_output=True, text=True, timeout=2 * PATIENCE
        )
        assert done.returncode == 0, done.stderr
        return our_lines(done.stderr)

    return run
