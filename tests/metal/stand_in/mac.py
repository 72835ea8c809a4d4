"""A Mac with one GPU, as Python sees it."""

import contextlib
import platform
import sys
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

from metal.stand_in import shaders
from metal.stand_in.commands import MTLBuffer, MTLCommandQueue, MTLResidencySet, MTLResidencySetDescriptor
from metal.stand_in.objects import Enums, MTLSize, NSError, NSObject, autorelease_pool, require


@dataclass
class Mac:
    """By default, with the limits of an M1."""

    name: str = "Stand-in GPU"
    macos: int = 14
    families: tuple = (Enums.MTLGPUFamilyApple7, Enums.MTLGPUFamilyMetal3)
    lanes: int = 32
    threadgroup_bytes: int = 32768
    max_buffer_bytes: int = 2**32
    pipeline_threads: int = 1024  # the most that a pipeline fits when it is asked to
    executed: set = field(default_factory=set)  # the source of each kernel that has run
    wired: set = field(default_factory=set)  # the buffers that residency sets keep in memory

    @contextlib.contextmanager
    def running(self):
        """While this lasts, the Metal backend finds this Mac's GPU. What it opens goes on working."""
        sys.modules.update(Metal=_METAL, objc=_OBJC)
        try:
            with (
                mock.patch.object(_METAL, "MTLCopyAllDevices", lambda: [MTLDevice(self)]),
                mock.patch.object(_OBJC, "macos_available", lambda major, minor: self.macos >= major),
                mock.patch.object(platform, "system", lambda: "Darwin"),
                mock.patch.object(platform, "machine", lambda: "arm64"),
                mock.patch.object(platform, "mac_ver", lambda: (f"{self.macos}.0", ("", "", ""), "arm64")),
            ):
                yield self
        finally:
            del sys.modules["Metal"], sys.modules["objc"]


class MTLDevice(NSObject):
    def __init__(self, mac):
        self._mac = mac
        if mac.macos >= 15:
            self.newResidencySetWithDescriptor_error_ = lambda _, error: (MTLResidencySet(mac.wired), None)

    def name(self):
        return self._mac.name

    def supportsFamily_(self, family):
        return family in self._mac.families

    def maxThreadgroupMemoryLength(self):
        return self._mac.threadgroup_bytes

    def maxThreadsPerThreadgroup(self):
        return MTLSize(1024, 1024, 1024)

    def maxBufferLength(self):
        return self._mac.max_buffer_bytes

    def recommendedMaxWorkingSetSize(self):
        return 5 * 2**30

    def newCommandQueue(self):
        return MTLCommandQueue(self._mac.executed)

    def newBufferWithLength_options_(self, length, options):
        require(length > 0, "a buffer cannot be empty")
        require(options == Enums.MTLResourceStorageModeShared, "only shared, tracked buffers are modelled")
        return MTLBuffer(length) if length <= self._mac.max_buffer_bytes else None

    def newLibraryWithSource_options_error_(self, source, options, error):
        require(error is None, "PyObjC takes None for an output")
        try:
            return shaders.MTLLibrary(source, options), None
        except SyntaxError as diagnostics:
            return None, NSError(str(diagnostics))

    def newComputePipelineStateWithDescriptor_options_reflection_error_(self, descriptor, options, *outputs):
        require(options == Enums.MTLPipelineOptionNone and outputs == (None, None), "there is no reflection")
        if (needed := descriptor._function._threadgroup_bytes) > self._mac.threadgroup_bytes:
            return None, NSError(f"{needed} bytes of threadgroup memory are over the limit")
        # A descriptor that names no size promises nothing beyond one SIMD group.
        threads = min(descriptor._threads or self._mac.lanes, self._mac.pipeline_threads)
        return shaders.MTLComputePipelineState(descriptor._function, threads, self._mac.lanes), None


_OBJC = SimpleNamespace(autorelease_pool=autorelease_pool, macos_available=None)
_METAL = SimpleNamespace(
    **{name: value for name, value in vars(Enums).items() if name.startswith("MTL")},
    MTLCompileOptions=shaders.MTLCompileOptions,
    MTLComputePipelineDescriptor=shaders.MTLComputePipelineDescriptor,
    MTLCopyAllDevices=None,
    MTLFunctionConstantValues=shaders.MTLFunctionConstantValues,
    MTLResidencySetDescriptor=MTLResidencySetDescriptor,
    MTLSize=MTLSize,
)
