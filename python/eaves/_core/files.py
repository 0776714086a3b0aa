"""Writing a file so that a failure half way leaves the earlier one."""

import contextlib
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[BinaryIO]:
    """A new file beside `target`, which takes its place and its permissions if the block ends well."""
    draft = target.with_name(f".eaves-{os.urandom(8).hex()}.partial")
    try:
        with draft.open("xb") as file:
            # Windows has only the read-only flag, and neither replaces nor deletes a file that has it.
            if target.exists() and sys.platform != "win32":
                draft.chmod(stat.S_IMODE(target.stat().st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(target)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
