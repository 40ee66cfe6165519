"""A two-node SLURM on loopback. ``python -m tests.slurm.daemons COMMAND...`` runs a command beside it.

It needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2. The daemons and the command
run in new network, mount and PID namespaces: they reach no other host, and none outlives the command.
"""

import os
import shutil
import socket
import stat
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROGRAMS = ("unshare", "ip", "munged", "slurmctld", "slurmd", "srun")
NODES = ("n1", "n2")
GPUS_PER_NODE = 4
SETTINGS = """\
ClusterName=loopback
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
# A requeued job is held back until its old credential has expired.
AuthInfo=socket={folder}/munge.socket,cred_expire=10
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2,batch_sched_delay=0
SlurmdParameters=config_overrides
MessageTimeout=60
GresTypes=gpu
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port=17001 CPUs=64 Gres=gpu:{gpus}
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port=17002 CPUs=64 Gres=gpu:{gpus}
PartitionName=all Nodes=n1,n2 Default=YES MaxTime=INFINITE State=UP
"""


def configure(folder):
    host = socket.gethostname().split(".")[0]
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # With 127.0.0.1 as the only address, getaddrinfo resolves nothing for SLURM.
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
    (folder / "hosts").write_text(f"127.0.0.1 localhost {socket.gethostname()} {host} {' '.join(NODES)}\n")
    subprocess.run(["mount", "--bind", folder / "hosts", "/etc/hosts"], check=True)
    # SLURM hands out any character device as a GPU. These are copies of /dev/null.
    gres = []
    for number in range(len(NODES) * GPUS_PER_NODE):
        os.mknod(folder / f"nvidia{number}", stat.S_IFCHR | 0o600, os.makedev(1, 3))
        gres.append(f"NodeName={NODES[number // GPUS_PER_NODE]} Name=gpu File={folder}/nvidia{number}\n")
    (folder / "gres.conf").write_text("".join(gres))
    (folder / "slurm.conf").write_text(SETTINGS.format(host=host, folder=folder, gpus=GPUS_PER_NODE))
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")


def start(folder):
    log = folder / "daemons.log"

    def wait_until(ready):
        deadline = time.monotonic() + 90
        while not ready():
            if time.monotonic() > deadline:
                sys.exit(f"SLURM did not start:\n{log.read_text()}")
            time.sleep(0.2)

    def nodes_are_idle():
        states = subprocess.run(["sinfo", "--noheader", "--Node", "--format=%T"], capture_output=True)
        return states.stdout.split() == [b"idle"] * len(NODES)

    with log.open("w") as output:
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        munged = ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files]
        subprocess.Popen(munged, stdout=output, stderr=output)
        wait_until((folder / "munge.socket").exists)
        for command in (["slurmctld", "-D", "-c"], *(["slurmd", "-D", "-N", node] for node in NODES)):
            subprocess.Popen(command, stdout=output, stderr=output)
    wait_until(nodes_are_idle)


def main(command):
    if os.getpid() == 1:
        # When the first process of a PID namespace ends, the kernel kills all the others.
        folder, *command = command
        configure(Path(folder))
        start(Path(folder))
        child = subprocess.Popen(command)
        # It also inherits orphans, and SLURM waits until a job's processes have been reaped.
        while (ended := os.wait())[0] != child.pid:
            pass
        return os.waitstatus_to_exitcode(ended[1])
    if os.geteuid() or not all(map(shutil.which, PROGRAMS)):
        return "Run this as root, after: apt-get install slurmctld slurmd slurm-client munge iproute2"
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:
        unshare = ["unshare", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"]
        return subprocess.call([*unshare, sys.executable, "-m", __spec__.name, folder, *command])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
