"""Compiles a device's pipelines in parallel, keeps the latest, and tells a waiting user how far it is."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from convolt.backends.gpu.host import Host, Pipeline
from convolt.backends.gpu.launch import PipelineKey
from convolt.forks import unlocked_after_fork
from convolt.notices import notices
from convolt.recent import Recent

MAX_CACHED_PIPELINES = 1024  # recordings keep their own alive beyond this
PATIENCE_SECONDS = 3.0  # before the first word of progress, and between two


class PipelineStore:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._kept: Recent[PipelineKey, Pipeline] = Recent(MAX_CACHED_PIPELINES)
        self._compiling = unlocked_after_fork(threading.Lock())

    def __len__(self) -> int:
        return len(self._kept)

    def __iter__(self) -> Iterator[PipelineKey]:
        return iter(self._kept)

    def get(self, keys: Sequence[PipelineKey]) -> list[Pipeline]:
        with self._compiling:
            found = {key: self._kept.use(key) for key in keys if key in self._kept}
            missing = [key for key in dict.fromkeys(keys) if key not in found]
            told = time.monotonic()
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                created = pool.map(lambda key: self._host.create_pipeline(key[0], dict(key[1])), missing)
                for done, (key, pipeline) in enumerate(zip(missing, created, strict=True), 1):
                    found[key] = self._kept[key] = pipeline
                    if done < len(missing) and time.monotonic() - told > PATIENCE_SECONDS:
                        told = time.monotonic()
                        self._tell(done, len(missing))
            return [found[key] for key in keys]

    def _tell(self, done: int, total: int) -> None:
        info = self._host.info
        if info.kind != "software":  # whose users are tests
            message = "convolt: compiling for %s, which is needed only once: %d of %d pipelines"
            notices.warning(message, info.description, done, total)
