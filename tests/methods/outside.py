"""Running a script of a user's on several processes."""

import os

from helpers import ROOT, finish, start


def on_two_processes(script, *args, cwd):
    launcher = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2)
    path = os.pathsep.join(str(ROOT / part) for part in ("", "tests", "docs/examples"))
    assert "2 x cpu" in finish(start(*launcher, script, *args, env={"PYTHONPATH": path}, cwd=cwd))
