"""Running a program in this process's place."""

import os
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

if sys.platform == "win32":
    import ctypes
    import subprocess

    def stand_in_for(command: Sequence[str], environment: Mapping[str, str]) -> int:
        """Windows has no exec. This waits for the program, which ends if this process is killed."""
        # The console sends these to both. The program would inherit SIG_IGN.
        for number in (signal.SIGINT, signal.SIGBREAK):
            signal.signal(number, lambda *_: None)
        kernel, extended_limits = ctypes.WinDLL("kernel32"), 9
        kernel.CreateJobObjectW.restype = kernel.OpenProcess.restype = ctypes.c_void_p
        job, limits = ctypes.c_void_p(kernel.CreateJobObjectW(None, None)), (ctypes.c_uint32 * 36)()
        limits[4] = 0x3000  # KILL_ON_JOB_CLOSE and SILENT_BREAKAWAY_OK, in LimitFlags
        kernel.SetInformationJobObject(job, extended_limits, limits, ctypes.sizeof(limits))
        with subprocess.Popen(command, env=environment, close_fds=False) as program:
            handle = kernel.OpenProcess(0x101, False, program.pid)  # to set its quota and to terminate it
            kernel.AssignProcessToJobObject(job, ctypes.c_void_p(handle))
        return ctypes.c_int32(program.returncode).value  # sys.exit takes a signed one


def become(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """So that a supervisor's signals reach it."""
    if sys.platform == "win32":
        sys.exit(stand_in_for(command, environment))
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execve(command[0], list(command), environment)
