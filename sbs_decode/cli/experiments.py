"""`sbs-decode diversity` and `sbs-decode estimation`: run an experiment of the paper and draw its figures."""

from argparse import Namespace
from importlib import import_module

from sbs_decode.experiments import runner
from sbs_decode.experiments.config import load_config


def run(args: Namespace) -> None:
    config = load_config(args.config, **{name: getattr(args, name) for name in args.overrides})
    experiment = import_module(f"sbs_decode.experiments.{args.command}").EXPERIMENT
    if args.redraw or runner.decode(experiment, config):
        print(*runner.report(experiment, config), sep="\n")
