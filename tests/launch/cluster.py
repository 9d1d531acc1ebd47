"""A real Slurm of two nodes on the loopback interface, with accounting and two stand-in GPUs on each node."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

from nemo_distill.launch.rendezvous import reserved_port
from tests.launch.processes import until

# Jobs find `nemo-distill` and `python` as they would in an activated environment.
_PATH = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"], "/usr/sbin"])
_PROGRAMS = ("munged", "mungekey", "slurmctld", "slurmd", "slurmdbd", "sbatch", "mariadbd", "mariadb-install-db")
_PACKAGES = "slurmctld slurmd slurm-client slurmdbd munge mariadb-server-core mariadb-client-core"


def obstacle():
    """Why no cluster can start here, if so."""
    if missing := [name for name in _PROGRAMS if not shutil.which(name, path=_PATH)]:
        return f"needs Slurm, and {', '.join(missing)} are missing (Debian: {_PACKAGES})"
    return "needs root to start Slurm" if os.geteuid() else None


def _settings(**values):
    return "".join(f"{name}={value}\n" for name, value in values.items())


class Cluster:
    def __init__(self, folder):
        """`folder` must have a short path, as it holds sockets."""
        self.folder, self._daemons, self._ports = Path(folder), [], contextlib.ExitStack()
        # The nodes' names do not resolve, hence MASTER_ADDR.
        self.environment = {"SLURM_CONF": f"{folder}/slurm.conf", "MASTER_ADDR": "127.0.0.1", "PATH": _PATH}

    def _environment(self):
        return os.environ | self.environment | {"MYSQL_UNIX_PORT": f"{self.folder}/db.sock"}

    def ask(self, *command, check=True):
        answer = subprocess.run(command, env=self._environment(), capture_output=True, text=True)
        assert not (check and answer.returncode), f"{command}: {answer.stdout}{answer.stderr}"
        return answer.stdout.strip()

    def show(self, job, field):
        return self.ask("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={field}:500")

    def active_jobs(self):
        return self.ask("squeue", "--noheader", "--format=%i").split()

    def cancel_all(self):
        if jobs := self.active_jobs():
            self.ask("scancel", *jobs)
            until(lambda: not self.active_jobs())

    def steps_on(self, node):
        """Those whose `slurmstepd` still lives, whatever the controller believes."""
        return [path.name for path in (self.folder / f"spool-{node}").iterdir() if path.is_socket()]

    def _configure(self):
        folder, host = self.folder, socket.gethostname().split(".")[0]
        controller, accounting, *nodes = (self._ports.enter_context(reserved_port("127.0.0.1")) for _ in range(4))
        common = _settings(SlurmUser="root", AuthType="auth/munge", AuthInfo=f"socket={folder}/munge.sock")
        slurm = _settings(
            ClusterName="test",
            SlurmctldHost=f"{host}(127.0.0.1)",
            SlurmctldPort=controller,
            CommunicationParameters="NoCtldInAddrAny,NoInAddrAny",
            StateSaveLocation=folder / "state",
            SlurmdSpoolDir=folder / "spool-%n",
            SlurmctldPidFile=folder / "slurmctld.pid",
            SlurmdPidFile=folder / "slurmd-%n.pid",
            ProctrackType="proctrack/linuxproc",
            TaskPlugin="task/none",
            MpiDefault="none",
            MailProg="/bin/true",
            SelectType="select/cons_tres",
            SelectTypeParameters="CR_CPU",
            SlurmdParameters="config_overrides",
            SchedulerParameters="batch_sched_delay=0,sched_interval=1",
            MessageTimeout=60,
            KillWait=120,
            ReturnToService=1,
            GresTypes="gpu",
            AccountingStorageType="accounting_storage/slurmdbd",
            AccountingStorageHost="127.0.0.1",
            AccountingStoragePort=accounting,
            AccountingStoragePass=folder / "munge.sock",
        )
        for number, port in enumerate(nodes, 1):
            slurm += f"NodeName=n{number} NodeHostname={host} NodeAddr=127.0.0.1 Port={port} "
            slurm += "CPUs=8 RealMemory=16000 Gres=gpu:l4:2\n"
        slurm += "PartitionName=test Nodes=n[1-2] Default=YES MaxTime=INFINITE State=UP\n"
        (folder / "slurm.conf").write_text(common + slurm)
        database = _settings(
            DbdHost="localhost",
            DbdPort=accounting,
            CommunicationParameters="NoInAddrAny",
            PidFile=folder / "slurmdbd.pid",
            StorageType="accounting_storage/mysql",
            StorageHost="localhost",
            StorageUser="root",
        )
        (folder / "slurmdbd.conf").touch(0o600)
        (folder / "slurmdbd.conf").write_text(common + database)
        for number in range(2):
            (folder / f"gpu{number}").symlink_to("/dev/null")
        (folder / "gres.conf").write_text(f"Name=gpu Type=l4 File={folder}/gpu[0-1]\n")
        for name in ("state", "spool-n1", "spool-n2"):
            (folder / name).mkdir()

    def _daemon(self, *command, ready=lambda: True):
        log = self.folder / f"{command[0]}-{len(self._daemons)}.log"
        with log.open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            self._daemons.append(subprocess.Popen(command, env=self._environment(), start_new_session=True, **streams))
        until(lambda: self._daemons[-1].poll() is not None or ready())
        assert self._daemons[-1].poll() is None, log.read_text()

    def start(self):
        folder = self.folder
        self._configure()
        self.ask("mungekey", "--create", f"--keyfile={folder}/munge.key")
        munge = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self._daemon("munged", "-F", "--force", f"-S{folder}/munge.sock", *munge, ready=(folder / "munge.sock").exists)
        database = ("--no-defaults", "--user=root", f"--datadir={folder}/db")
        self.ask("mariadb-install-db", *database, "--skip-test-db")
        local = ("--skip-networking", f"--socket={folder}/db.sock")
        self._daemon("mariadbd", *database, *local, ready=(folder / "db.sock").exists)
        self._daemon("slurmdbd", "-D", ready=lambda: self.ask("sacctmgr", "list", "cluster", check=False))
        self._daemon("slurmctld", "-D", "-c")
        self._daemon("slurmd", "-D", "-N", "n1")
        self._daemon("slurmd", "-D", "-N", "n2", ready=self._is_idle)

    def _is_idle(self):
        return self.ask("sinfo", "--noheader", "--Node", "--format=%t", check=False).split() == ["idle", "idle"]

    def stop(self):
        for daemon in reversed(self._daemons):
            daemon.terminate()
            try:
                daemon.wait(30)
            except subprocess.TimeoutExpired:
                daemon.kill()
        self._ports.close()
