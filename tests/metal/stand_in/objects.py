"""What the stand-in's Objective-C objects share. A selector that is not defined is an AttributeError."""

import contextlib
import threading
from typing import NamedTuple

_thread = threading.local()


class Misuse(AssertionError):
    """A call that Apple's validation layer would abort on, or that would leak or be undefined."""


def require(condition, problem):
    if not condition:
        raise Misuse(problem)


@contextlib.contextmanager
def autorelease_pool():
    _thread.pools = getattr(_thread, "pools", 0) + 1
    try:
        yield
    finally:
        _thread.pools -= 1


class NSObject:
    def __new__(cls, *_):
        require(getattr(_thread, "pools", 0), f"a {cls.__name__} is made outside an autorelease pool")
        return super().__new__(cls)

    def respondsToSelector_(self, selector):
        return hasattr(self, selector.decode().replace(":", "_"))

    @classmethod
    def new(cls):
        return cls()


class NSError(NSObject):
    def __init__(self, text):
        self._text = text

    def localizedDescription(self):
        return self._text


class MTLSize(NamedTuple):
    width: int
    height: int
    depth: int


class Enums:
    """With the values in PyObjC's metadata."""

    MTLBarrierScopeBuffers = 1
    MTLCommandBufferStatusNotEnqueued = 0
    MTLCommandBufferStatusCommitted = 2
    MTLCommandBufferStatusCompleted = 4
    MTLCommandBufferStatusError = 5
    MTLDataTypeInt = 29
    MTLDispatchTypeConcurrent = 1
    MTLDispatchTypeSerial = 0
    MTLGPUFamilyApple5 = 1005
    MTLGPUFamilyApple7 = 1007
    MTLGPUFamilyMac2 = 2002
    MTLGPUFamilyMetal3 = 5001
    MTLLanguageVersion3_0 = 196608
    MTLPipelineOptionNone = 0
    MTLResourceStorageModeShared = 0
    MTLResourceUsageRead = 1
    MTLResourceUsageWrite = 2
