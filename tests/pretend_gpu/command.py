"""The `moco` command on the pretend GPU. Ranks that it spawns import this module too, and so pretend as well.

A step that makes the host wait for the device is an error here.
"""

import atexit
import os

from moco import cli
from moco.engine.step import EagerStep
from pretend_gpu import gpu


@atexit.register
def fail_on_faults():
    if gpu.faults:
        print(*gpu.faults, sep="\n", flush=True)
        os._exit(1)


def forbid_waiting(run):
    def strict(*args):
        gpu.local.may_not_wait = True
        try:
            return run(*args)
        finally:
            gpu.local.may_not_wait = False

    return strict


EagerStep.run = forbid_waiting(EagerStep.run)

if __name__ == "__main__":
    raise SystemExit(cli.main())
