"""Runs a program as both processes of a ``jax.distributed`` job on loopback."""

import contextlib
import os
import pathlib
import socket
import subprocess
import sys


def run_pair(*arguments):
    """What each printed. Python gets ``arguments``, the process's number and the coordinator's address."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    options = {"stdout": subprocess.PIPE, "text": True, "cwd": pathlib.Path(__file__).parent.parent}
    options["env"] = os.environ | {"JAX_PLATFORMS": "cpu"}
    with contextlib.ExitStack() as stack:
        children = []
        for number in "01":
            command = [sys.executable, *arguments, number, address]
            children.append(stack.enter_context(subprocess.Popen(command, **options)))
            stack.callback(children[-1].kill)
        printed = [child.communicate(timeout=120)[0] for child in children]
    assert [child.returncode for child in children] == [0, 0]
    return printed
