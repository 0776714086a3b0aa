"""A worker's main loop: reads pickled calls from standard input, and writes their outcomes."""

import faulthandler
import os
import pickle
import signal
import sys

from eaves._bench.errors import ContenderError, one_line

_GRACE_SECONDS = 10


def serve() -> None:
    # A kernel that prints or reads must reach neither these pipes nor the command's own output.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the command's to handle

    while requests.peek(1):
        function, arguments, seconds = pickle.load(requests)
        # The command ends a call that hangs. This ends it if the command itself was killed.
        faulthandler.dump_traceback_later(seconds + _GRACE_SECONDS, exit=True, file=nowhere)
        try:
            outcome = function(*arguments)
        except ContenderError as error:
            outcome = error
        except BaseException as error:  # sys.exit too
            outcome = ContenderError("raised", f"it raised {one_line(error)}")
        faulthandler.cancel_dump_traceback_later()
        sys.stdout.flush()
        pickle.dump(outcome, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()
    os._exit(0)  # without waiting for threads that a kernel left behind
