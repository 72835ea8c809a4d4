"""Devices that misbehave. Worker processes import this module."""

import ctypes
import enum
import os
import resource
import time
from dataclasses import replace

import numpy as np

from convolt.backends.base import Refusal
from convolt.backends.cpu.device import CpuDevice
from convolt.errors import DeviceError, UnsupportedError
from convolt.harness.ggml_cases.grammar import parse


class Fault(enum.IntEnum):
    """Each value is the width of the result that brings the fault on."""

    NONE = 10
    SEGFAULT = 11
    HANG = 12
    EXIT = 13
    NAN = 14
    WRONG_VALUE = 15
    WRITE_PAST_END = 16
    WRITE_BEFORE_START = 17
    WRITE_TO_INPUT = 18
    NO_WRITE = 19
    WRONG_AT_F16 = 20
    DECLINES = 21
    DECLINES_AT_F16 = 22
    DECLINES_TOO_LATE = 23
    DEVICE_LOST = 24
    BUG = 25
    CHATTER = 26

    @property
    def case(self):
        return parse(f"CONV_2D(ne_input=[{self.value},5,3,2],ne_kernel=[1,3,3,4])")


class FaultyDevice(CpuDevice):
    is_lost = False

    def __init__(self):
        super().__init__()
        self.info = replace(self.info, description="O'Brien's \"GPU\"'); DROP TABLE test_backend_ops;\n--")
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    def select(self, step, precision, familiar=()):
        fault = Fault(step.output.shape[-1])
        if fault is Fault.DECLINES or (fault is Fault.DECLINES_AT_F16 and precision == "f16"):
            raise Refusal("not today")
        if fault is Fault.WRONG_AT_F16:
            fault = Fault.WRONG_VALUE if precision == "f16" else Fault.NONE
        *others, last = super().select(step, precision)

        def bind(*arrays):
            run = last.bind(*arrays)
            return lambda: self.misbehave(fault, run, arrays[0], arrays[-1])

        return [*others, replace(last, bind=bind)]

    def misbehave(self, fault, run, source, output):
        if fault is not Fault.NO_WRITE:
            run()
        self.is_lost |= fault is Fault.DEVICE_LOST
        if self.is_lost:
            raise DeviceError("the device was lost")
        match fault:
            case Fault.SEGFAULT:
                ctypes.string_at(0)
            case Fault.HANG:
                time.sleep(600)
            case Fault.EXIT:
                os.write(2, b"assertion failed\n")
                os._exit(0)
            case Fault.NAN:
                output[1, 2, 0, 7] = np.nan
            case Fault.WRONG_VALUE:
                output[1, 2, 0, 7] += 0.25
            case Fault.WRITE_PAST_END:
                ctypes.memset(output.ctypes.data + output.nbytes, 0, 4)
            case Fault.WRITE_BEFORE_START:
                ctypes.memset(output.ctypes.data - 4, 0, 4)
            case Fault.WRITE_TO_INPUT:
                ctypes.memset(source.ctypes.data, 0, 4)
            case Fault.DECLINES_TOO_LATE:
                raise UnsupportedError("no pipeline after all")
            case Fault.BUG:
                raise KeyError("pipeline")
            case Fault.CHATTER:
                os.write(1, b"a driver's greeting\n")


class DecliningDevice(CpuDevice):
    def select(self, step, precision, familiar=()):
        raise Refusal("it has no kernels")


class MatrixDevice(CpuDevice):
    def __init__(self):
        super().__init__()
        self.info = replace(self.info, matrix_size=16)
