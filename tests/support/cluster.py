"""A real two-node Slurm cluster on loopback, with its own configuration, key and state."""

import getpass
import os
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

from samples import require_dependency, require_programs, wait_until

MAX_ARRAY_SIZE = 3
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={directory}/munge.socket,cred_expire=5
StateSaveLocation={directory}
SlurmdSpoolDir={directory}/spool-%n
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
KillWait=2
ReturnToService=2
MaxArraySize={max_array_size}
GresTypes=gpu,scratch
NodeName=cpu0 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2 RealMemory=100000
NodeName=gpu0 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2 RealMemory=100000 Gres=gpu:2,scratch:9
PartitionName=main Nodes=ALL Default=YES State=UP
PartitionName=down Nodes=ALL State=DOWN
"""
# Slurm accepts any character device as a GPU.
GRES = """
NodeName=gpu0 Name=gpu File=/dev/null
NodeName=gpu0 Name=gpu File=/dev/zero
NodeName=gpu0 Name=scratch Count=9
"""


def run_slurm_command(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def _find_free_ports():
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(3)]


@contextmanager
def start_two_node_cluster():
    """Start the daemons, and yield the controller's process."""
    require_programs("munged", "slurmctld", "slurmd", "sbatch")
    require_dependency(os.geteuid() == 0, "root, to start Slurm")
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        host = socket.gethostname().partition(".")[0]
        config_values = {
            "host": host,
            "ports": _find_free_ports(),
            "user": getpass.getuser(),
            "max_array_size": MAX_ARRAY_SIZE,
        }
        (directory / "slurm.conf").write_text(CONFIG.format(directory=directory, **config_values))
        (directory / "gres.conf").write_text(GRES)
        (directory / "munge.key").write_bytes(os.urandom(128))
        (directory / "munge.key").chmod(0o600)
        stack.enter_context(mock.patch.dict(os.environ, SLURM_CONF=str(directory / "slurm.conf")))

        def start_daemon(*command):
            log = stack.enter_context((directory / f"{command[0]}.log").open("a"))
            daemon = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(daemon.terminate)
            return daemon

        suffixes = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        munge_flags = [f"--{flag}={directory}/munge.{suffix}" for flag, suffix in suffixes.items()]
        start_daemon("munged", "--foreground", "--force", *munge_flags)
        wait_until((directory / "munge.socket").exists, 30)
        controller = start_daemon("slurmctld", "-D")
        for node in ("cpu0", "gpu0"):
            start_daemon("slurmd", "-D", "-N", node)
        wait_until(lambda: run_slurm_command("sinfo", "--noheader", "--partition=main", "--format=%t") == "idle", 60)
        try:
            yield controller
        finally:
            run_slurm_command("scancel", f"--user={config_values['user']}")
            wait_until(lambda: not run_slurm_command("squeue", "--noheader", "--all"), 60)
