"""Two emulated Slurm nodes, each claiming four GPUs, in a network namespace that has only loopback."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from helpers import BIN, ROOT, command, wait_until

PROGRAMS = ("slurmctld", "slurmd", "munged", "ip", "unshare", "nsenter")
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.sock,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
GresTypes=gpu
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port=16821 CPUs=32 Gres=gpu:a100:4
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port=16822 CPUs=32 Gres=gpu:a100:4
PartitionName=debug Nodes=n1,n2 Default=YES State=UP
"""


def missing():
    """Why no cluster can be started here, if so."""
    if os.geteuid() != 0 or not all(map(shutil.which, PROGRAMS)):
        return "needs root, and Debian's slurm-wlm, munge and iproute2"
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        return "needs permission to make a network namespace"
    return None


@contextmanager
def cluster():
    """Yield a function that runs a command on the cluster, from the repository's root."""
    folder = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))  # short, and munge wants every parent public
    folder.chmod(0o755)
    for name in ("state", "n1", "n2"):
        (folder / name).mkdir()
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, host=socket.gethostname().partition(".")[0]))
    for number in range(4):
        os.mknod(folder / f"gpu{number}", 0o20600, os.makedev(1, 3))
    gpus = f"Name=gpu Type=a100 File={folder}/gpu[0-3] Flags=amd_gpu_env\n"  # the flag hides nothing from CUDA
    (folder / "gres.conf").write_text(gpus)
    holder = subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
    wait_until(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != os.readlink("/proc/self/ns/net"))
    environment = {
        "SLURM_CONF": f"{folder}/slurm.conf",
        "GLOO_SOCKET_IFNAME": "lo",
        "PATH": f"{BIN}:{os.environ['PATH']}",
    }

    def run(*words, env=None, status=0):
        inside = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
        return command(*words, prefix=inside, env=environment | (env or {}), cwd=ROOT, status=status).stdout.strip()

    try:
        run("ip", "link", "set", "lo", "up")
        run("ip", "addr", "add", "127.0.0.2/8", "dev", "lo")  # with only one address, Slurm's getaddrinfo fails
        run("mungekey", "-c", "-k", folder / "munge.key")
        files = {"key-file": "key", "socket": "sock", "pid-file": "pid", "log-file": "log", "seed-file": "seed"}
        run("munged", *(f"--{option}={folder}/munge.{suffix}" for option, suffix in files.items()))
        run("slurmctld", "-c")
        run("slurmd", "-N", "n1")
        run("slurmd", "-N", "n2")
        wait_until(lambda: run("sinfo", "-h", "-o", "%t %D") == "idle 2", seconds=60, pause=0.5)
        yield run
    finally:
        namespace = os.readlink(f"/proc/{holder.pid}/ns/net")
        for link in Path("/proc").glob("[0-9]*/ns/net"):
            with suppress(OSError):
                if os.readlink(link) == namespace:
                    os.kill(int(link.parts[2]), signal.SIGKILL)
        holder.wait()
        shutil.rmtree(folder, ignore_errors=True)
