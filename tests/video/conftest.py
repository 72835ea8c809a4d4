import pytest
from safetensors.numpy import save_file
from support.commands import run_command
from support.upscalers import nearest_tensors


@pytest.fixture(scope="session")
def doubler(tmp_path_factory):
    """An upscaler that repeats each pixel, so that the right result is known."""
    save_file(nearest_tensors(2), path := tmp_path_factory.mktemp("doubler") / "doubler.safetensors")
    return path


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def upscale(doubler, capsys, caplog):
    """Runs the command, checks its exit status, and returns all that it told the user besides its model."""

    def upscale(*arguments, status=0, command="upscale", model=doubler):
        caplog.clear()
        code, _, err = run_command(capsys, command, "-m", model, "-b", "cpu", *arguments)
        assert code == status, err
        return "\n".join([line for line in err.splitlines() if " on cpu (" not in line] + caplog.messages)

    return upscale
