"""The script that the plugin runs. It finds the convolt that it belongs to, even if that is not installed."""

import sys
from pathlib import Path

if __name__ == "__main__":
    if (root := str(Path(__file__).parents[4])) not in sys.path:
        sys.path.insert(0, root)
    from convolt.frontends.ggml.worker.server import serve

    serve()
