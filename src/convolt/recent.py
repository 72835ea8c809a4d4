"""A mapping that forgets what was used longest ago."""

from __future__ import annotations

from collections import OrderedDict
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class Recent(OrderedDict[Key, Value]):
    """Keeps the `size` entries that were set or used last, the latest at the end."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size

    def __setitem__(self, key: Key, value: Value) -> None:
        super().__setitem__(key, value)
        self.move_to_end(key)
        if len(self) > self._size:
            self.drop_oldest()

    def use(self, key: Key) -> Value:
        """Returns the entry, which then counts as the latest."""
        self.move_to_end(key)
        return self[key]

    def drop_oldest(self) -> None:
        self.popitem(last=False)
