"""Runs `flower-supernode` with shorter waits, for tests: `python quick_flower.py flower-supernode ARGUMENTS`.

Each message still gets a new process. It is forked from one that has imported torch, which saves most of its time.
"""

import multiprocessing
import os
import subprocess
import sys
import time
from importlib.metadata import entry_points
from types import SimpleNamespace


def run(command):
    sys.argv = command
    entry_points(group="console_scripts")[command[0]].load()()


def hasten_supernode():
    from flwr.common.constant import HEARTBEAT_MIN_INTERVAL
    from flwr.supernode import start_client_internal as loop

    os.environ["FLWR_SUPEREXEC_TASK_POLL_INTERVAL"] = "0.3"
    loop.time = SimpleNamespace(**vars(time) | {"sleep": lambda seconds: time.sleep(min(seconds, 0.5))})
    loop.subprocess = SimpleNamespace(Popen=lambda command: subprocess.Popen([sys.executable, __file__, *command]))
    # The SuperLink gives a node up after two missed heartbeats.
    for name, module in list(sys.modules.items()):
        if name.startswith("flwr.") and "HEARTBEAT_DEFAULT_INTERVAL" in vars(module):
            module.HEARTBEAT_DEFAULT_INTERVAL = HEARTBEAT_MIN_INTERVAL


def hasten_superexec():
    from flwr.supercore.superexec.executor import subprocess_executor

    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["feddg.flower.apps", "flwr.supernode.cli", "timm", "torch._dynamo"])
    subprocess_executor.subprocess = SimpleNamespace(
        Popen=lambda command: forks.Process(target=run, args=(command,)).start()
    )


if __name__ == "__main__":
    {"flower-supernode": hasten_supernode, "flower-superexec": hasten_superexec}[sys.argv[1]]()
    run(sys.argv[1:])
