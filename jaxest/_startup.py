"""Imported first. While JAX loads, Python's own handling of Ctrl-C can get lost in its callbacks.

So the `jaxest` command, and no other program, just stops until it has set a handler of its own.
"""

import signal
import sys
from pathlib import Path

if Path(*sys.argv[:1]).stem == "jaxest" or sys.orig_argv[1:3] == ["-m", "jaxest"]:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
