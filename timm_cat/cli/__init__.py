"""The `timm-cat` command."""

import os
import signal
import sys
from collections.abc import Sequence

from .arguments import parser
from .commands import COMMANDS
from .printing import complain


def run(argv: Sequence[str] | None = None) -> int:
    args = parser().parse_args(argv)
    try:
        return COMMANDS[args.command](args)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it once more on exit.
        return 128 + 13
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        if args.traceback:
            raise
        complain(str(error) or type(error).__name__)
        return 1


def main() -> None:
    # Unwinds the stack, which removes unfinished files.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(run())
