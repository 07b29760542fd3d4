"""How a command ends: with one line that names the cause, or quietly when it is told to stop."""

import argparse
import gc
import os
import re
import signal
import sys
from importlib import import_module
from types import ModuleType

from sbs_decode.cli.signals import stopping_on_signals
from sbs_decode.errors import SbsDecodeError
from sbs_decode.extras import naming_extras

_SIGNALLED = 128  # plus the signal's number, as a shell reports it
_PIPE_CLOSED = 141


def run_guarded(args: argparse.Namespace) -> int:
    """Run a subcommand and return the exit status. Only a fault of the program leaves a traceback."""
    try:
        with stopping_on_signals(), naming_extras():
            _imported(f"sbs_decode.cli.{args.module}").run(args)
        sys.stdout.flush()
    except KeyboardInterrupt as stop:
        return _SIGNALLED + (stop.args or [signal.SIGINT])[0]
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit
        return _PIPE_CLOSED
    except Exception as error:
        if (cause := _cause(error, args)) is None:
            raise
        print("sbs-decode: error:", *cause.split(), file=sys.stderr)
        return 1
    return 0


def _imported(name: str) -> ModuleType:
    """Collecting among the objects of torch and transformers, now and at exit, would take over a second."""
    if "torch" in sys.modules or not gc.isenabled():  # the process is someone else's
        return import_module(name)
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def note(message: str) -> None:
    print("sbs-decode: note:", message, file=sys.stderr)


def _cause(error: Exception, args: argparse.Namespace) -> str | None:
    match error:
        case SbsDecodeError():
            return _with_flags(str(error), args.help_text())
        case OSError(filename=str(path), strerror=str(reason)):
            return f"{path}: {reason}"
        case OSError():
            return str(error)
    from sbs_decode.jobs.memory import is_out_of_memory

    if is_out_of_memory(error):  # batches have been halved already
        settings = "the sizes in the config" if "config" in args else "-k or --max-new-tokens"
        return f"out of memory: lower {settings}, or use a smaller model or dtype"
    return None


def _with_flags(message: str, help_text: str) -> str:
    """Spell a parameter that the library names, such as `max_new_tokens`, as the command's flag for it."""
    flags = {flag.lstrip("-").replace("-", "_"): flag for flag in re.findall(r"(?<= )--?\w[\w-]*", help_text)}
    flags |= {f"{name[3:]}=False": flag for name, flag in flags.items() if name.startswith("no_")}
    if "set" in flags:
        message = re.sub(r"`(\w+)=None`", r"--set \1=null", message)
    return re.sub(r"`([\w=]+)`", lambda match: flags.get(match[1], match[0]), message)
