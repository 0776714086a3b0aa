"""Prints the floating-point control state before and after loading the library named on the command line."""

import ctypes
import os
import sys

libm = ctypes.CDLL("libm.so.6")


def control_state() -> str:
    mode = ctypes.create_string_buffer(16)
    libm.feclearexcept(-1)
    libm.fegetmode(mode)
    return mode.raw.hex()


before = control_state()
ctypes.CDLL(os.path.abspath(sys.argv[1]))
print(before, control_state())
