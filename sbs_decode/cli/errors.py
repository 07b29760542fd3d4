"""How a command ends: with one line that names the cause, or quietly when it is told to stop."""

import argparse
import os
import re
import sys
from typing import NoReturn

from sbs_decode.errors import SbsDecodeError
from sbs_decode.extras import naming_extras

# torch's allocators raise a plain RuntimeError on some devices.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
_INTERRUPTED, _PIPE_CLOSED = 130, 141  # as a shell reports SIGINT and SIGPIPE


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"sbs-decode: error: {message} (see {self.prog} --help)\n")


def run_guarded(args: argparse.Namespace) -> int:
    """Run a subcommand and return the exit status. Only a fault of the program leaves a traceback."""
    try:
        with naming_extras():
            args.run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit
        return _PIPE_CLOSED
    except Exception as error:
        if (cause := _cause(error, args)) is None:
            raise
        print("sbs-decode: error:", *cause.split(), file=sys.stderr)
        return 1
    return 0


def _cause(error: Exception, args: argparse.Namespace) -> str | None:
    match error:
        case SbsDecodeError():
            return _with_flags(str(error), args.help_text())
        case MemoryError() | RuntimeError() if _is_out_of_memory(error):
            settings = "batch_size or k in the config" if "config" in args else "--batch-size, or else -k"
            return f"out of memory: lower {settings}"
        case OSError(filename=str(path), strerror=str(reason)):
            return f"{path}: {reason}"
        case OSError():
            return str(error)
    return None


def _with_flags(message: str, help_text: str) -> str:
    """Spell a parameter that the library names, such as `max_new_tokens`, as the command's flag for it."""
    flags = {flag.lstrip("-").replace("-", "_"): flag for flag in re.findall(r"(?<= )--?\w[\w-]*", help_text)}
    return re.sub(r"`(\w+)`", lambda match: flags.get(match[1], match[0]), message)


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or any(phrase in str(error) for phrase in _OUT_OF_MEMORY)
