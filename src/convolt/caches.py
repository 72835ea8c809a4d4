"""Says where convolt keeps what it can make or fetch again."""

from __future__ import annotations

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    import platformdirs

    return Path(os.environ.get("CONVOLT_CACHE_DIR") or platformdirs.user_cache_dir("convolt"), name)
