"""The command line: arguments in, public functions called, results printed."""

import gc
import sys

from senet_gluon.cli.commands import commands
from senet_gluon.errors import SenetError, escape_control_characters


def main() -> None:
    # Importing MXNet creates many long-lived objects, which each garbage collection would traverse.
    gc.set_threshold(100_000)
    try:
        commands(prog_name="senet-gluon")
    except (SenetError, OSError) as error:
        sys.exit("Error: " + "\n".join(map(escape_control_characters, str(error).split("\n"))))
    finally:
        gc.freeze()  # skips that traversal at exit
