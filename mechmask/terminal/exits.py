"""How a command ends: an exit code, and any error as one line."""

import errno
import os
import sys
from collections.abc import Callable
lazy import traceback

from mechmask.errors import InputError
from mechmask.terminal.text import visible, visible_lines

FAILED = 2
"""Exit code 1 is kept for a finding."""
INTERRUPTED = 130
"""What a shell gives for Ctrl-C."""


def guarded(command: Callable[[], int | None]) -> int:
    """Run a command, and return its exit code. What the user can mend is one line, not a traceback."""
    try:
        return command() or 0
    except BrokenPipeError:  # as in `mechmask preview ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        print("\nStopped. The same command resumes from the last finished step.", file=sys.stderr)
        return INTERRUPTED
    except Exception as error:
        # torch and safetensors report a failed write in exceptions of their own.
        signs = (os.strerror(errno.ENOSPC), os.strerror(errno.EFBIG), "unexpected pos", "file write failed")
        if any(sign in str(error) for sign in signs):
            print("error: the disk is full; free some space, and the same command resumes", file=sys.stderr)
        elif isinstance(error, InputError | OSError):
            print(f"error: {visible(str(error))}", file=sys.stderr)
        else:
            print(visible_lines(traceback.format_exc()), end="", file=sys.stderr)
        return FAILED
