"""How a command ends: with one line that names the cause, or quietly when it is told to stop."""

import argparse
import os
import sys
from typing import NoReturn

_EXTRAS = {
    "metrics": ("fastchrf", "sacrebleu"),
    "experiments": ("accelerate", "datasets", "matplotlib", "pydantic", "yaml"),
}
# torch's allocators raise a plain RuntimeError on some devices.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
_INTERRUPTED, _PIPE_CLOSED = 130, 141  # as a shell reports SIGINT and SIGPIPE


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"sbs-decode: error: {message} (see {self.prog} --help)\n")


def run_guarded(args: argparse.Namespace) -> int:
    """Run a subcommand and return the exit status. Only a fault of the program leaves a traceback."""
    try:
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
        case ModuleNotFoundError(name=str(name)) if extra := _extra_with(name):
            return f'{name} is not installed: run `pip install ".[{extra}]"` in the sbs-decode source folder'
        case MemoryError() | RuntimeError() if _is_out_of_memory(error):
            settings = "batch_size or k in the config" if "config" in args else "--batch-size, or else -k"
            return f"out of memory: lower {settings}"
        case OSError(filename=str(path), strerror=str(reason)):
            return f"{path}: {reason}"
        case OSError() | ValueError() | NotImplementedError() | ImportError():
            return str(error)
    return None


def _extra_with(module: str) -> str | None:
    return next((extra for extra, modules in _EXTRAS.items() if module.partition(".")[0] in modules), None)


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or any(phrase in str(error) for phrase in _OUT_OF_MEMORY)
