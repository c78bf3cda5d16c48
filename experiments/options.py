"""The command line that the experiments share."""

import argparse
import contextlib
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

import jax

import kdjax
from experiments.datasets import cache_dir
from kdjax import runtime

CHECKOUT = Path(__file__).parent.parent


def parser(
    description: str | None, *, full: str | None = None, methods: Collection[str] = ()
) -> argparse.ArgumentParser:
    """`full` describes the flag `--full`, and `methods` are the choices of `--methods`, if any."""
    parser = argparse.ArgumentParser(description=description)
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--quick", action="store_true", help="a small version of everything")
    if full:
        size.add_argument("--full", action="store_true", help=full)
    if methods:
        parser.add_argument(
            "--methods",
            nargs="+",
            choices=list(methods),
            default=list(methods),
            help="run only these, and keep the others' results",
        )
    parser.add_argument(
        "--devices", type=int, help="how many to use (default: all, or a core each)"
    )
    parser.add_argument(
        "--out",
        type=Path,
        help="where experiments/results and docs/results go (default: the checkout, or a cache)",
    )
    return parser


@contextlib.contextmanager
def running(parser: argparse.ArgumentParser) -> Iterator[argparse.Namespace]:
    """Parses the arguments, sets JAX up, and turns a user's mistake into one line."""
    options = parser.parse_args()
    if options.devices:
        jax.config.update("jax_num_cpu_devices", options.devices)
    runtime.use_every_core()
    runtime.cache_compilations()
    options.out = options.out or (cache_dir() / "quick" if options.quick else CHECKOUT)
    options.results = options.out / "experiments" / "results"
    options.docs = options.out / "docs" / "results"
    for folder in (options.results, options.docs / "figures"):
        folder.mkdir(parents=True, exist_ok=True)
    try:
        yield options
    except kdjax.InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
