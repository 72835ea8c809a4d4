"""Starts the command line in a process of its own, and makes that start quick."""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Sequence

_MODEL_COMMANDS = ("classify", "upscale", "embed", "depth", "segment", "matte", "vae", "run")
_SWITCH_SECONDS = 0.0005


def main() -> None:
    words = sys.argv[1:]
    if sys.platform != "darwin" and _may_use_a_gpu(words):
        from convolt.backends.vulkan.instance import start_drivers

        # A driver takes as long to start as the imports do. An exit waits for it, as this is no daemon.
        threading.Thread(target=start_drivers, name="convolt-start").start()

    # A thread that returns from a file or a driver waits this long for Python's lock, by default 5 ms.
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.disable()  # imports make many objects and no garbage
    from convolt.cli.main import app_for
    from convolt.cli.main import main as run_command

    app_for(words[0] if words else None)
    gc.freeze()
    gc.enable()
    run_command()


def _may_use_a_gpu(words: Sequence[str]) -> bool:
    """Guesses from the words before they are parsed. A wrong guess costs only time."""
    rule_it_out = (
        word.lower().endswith("cpu") or word.startswith(("-h", "--help", "--ray")) for word in words
    )
    return len(words) > 1 and words[0] in _MODEL_COMMANDS and not any(rule_it_out)


if __name__ == "__main__":
    main()
