"""A real Ray cluster on this machine: a head and two workers, joined only to each other.

Each node has its own network, processes and temporary files, and no route out. Workers see neither
this package nor the user's folder, and their Python has only Ray and Gymnasium. Whatever it
is told, Ray looks up the route to a public address to guess its own. That sends nothing, and fails.
"""

import contextlib
import importlib.metadata
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from pathlib import Path

import psutil
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
_NAMES = ("head", "one", "two", "three", "four")
ADDRESSES = {name: f"10.77.0.{number}" for number, name in enumerate(_NAMES, 1)}
CLUSTER = f"{ADDRESSES['head']}:6379"
_UNSHARE = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc"]
# A node's first process. When its input closes, the kernel ends all the others.
_INIT = (
    "import signal, sys; signal.signal(signal.SIGCHLD, signal.SIG_IGN); print(); sys.stdin.read()"
)


def why_not_here():
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        return f"network namespaces need {missing[0]}"
    trial = [*_UNSHARE, "sh", "-c", "ip link add type veth && ip link add type bridge"]
    done = subprocess.run(trial, capture_output=True, text=True)
    return done.returncode and f"cannot make network namespaces here: {done.stderr.strip()}"


class Node:
    def __init__(self, lab, name):
        self.name, self.address = name, ADDRESSES[name]
        self.python = Path(sys.executable) if name == "head" else lab.bare_python
        command = [*_UNSHARE, sys.executable, "-u", "-c", _INIT]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._holder.stdout.readline()
        self.pid = psutil.Process(self._holder.pid).children()[0].pid
        own = lab.folder / "own"
        self._environment = {
            **{key: os.environ[key] for key in ("PATH", "LANG", "XLA_FLAGS") if key in os.environ},
            **dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR"), str(own)),
            "RAY_AUTH_MODE": "token",
            "RAY_USAGE_STATS_ENABLED": "0",
            # Even then, a head reports once that they are off.
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        }
        hidden = [] if name == "head" else [ROOT / "keras_rl_parallel", ROOT / "tests", *lab.hidden]
        self.shell(
            *(f"mount -t tmpfs none {shlex.quote(str(p))}" for p in [own, "/dev/shm", *hidden]),
            f"mount --bind {lab.folder}/hosts /etc/hosts",
            f"mount --bind {lab.folder}/resolv.conf /etc/resolv.conf",
            # Without this file, a head asks three clouds' metadata services which cloud it is in.
            f"echo '{{}}' > {own}/ray_bootstrap_config.yaml",
            f"mkdir {own}/.ray && printf {lab.token} > {own}/.ray/auth_token",
            f"hostname {name}",
            "ip link set lo up",
        )

    def popen(self, *command, folder="/", environment=None, **options):
        entering = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts", "--pid"]
        entering += ["env", f"--chdir={folder}"]
        return subprocess.Popen(
            [*entering, *map(str, command)],
            env=self._environment | (environment or {}),
            text=True,
            **options,
        )

    def shell(self, *lines):
        process = self.popen("sh", "-ec", "\n".join(lines), stdout=subprocess.PIPE)
        output = process.communicate()[0]
        assert process.returncode == 0, lines
        return output

    def start_ray(self, *flags):
        flags += (f"--node-ip-address={self.address}", "--object-store-memory=200000000")
        command = [self.python, "-m", "ray.scripts.scripts", "start", "--disable-usage-stats"]
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        # With gRPC's fork support, one in four of the client server's forks dies.
        options = {"environment": {"GRPC_ENABLE_FORK_SUPPORT": "0"}}
        self._starting = self.popen(*command, *flags, stdout=self._log, stderr=self._log, **options)

    def await_ray(self):
        with self._log:
            code = self._starting.wait(120)
            self._log.seek(0)
            assert code == 0, self._log.read()

    def processes(self):
        namespace = Path(f"/proc/{self.pid}/ns/pid").readlink()
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if Path(f"/proc/{process.pid}/ns/pid").readlink() == namespace:
                    found.append(process)
        return found

    def commands(self):
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                found.append(" ".join(process.cmdline()))
        return found

    def kill(self):
        """As when its plug is pulled."""
        if self._holder.returncode is None:
            self._holder.communicate()


class Lab:
    """The head offers no CPUs, so whatever Ray places runs on a worker."""

    def __init__(self, hidden=(), cpus=2):
        self.folder = Path(tempfile.mkdtemp(prefix="lab", dir="/tmp"))  # Short, for socket names.
        self.hidden, self.cpus, self.nodes = list(hidden), cpus, {}
        self.token = secrets.token_hex(32)
        (self.folder / "own").mkdir()
        hosts = [f"{address} {name}\n" for name, address in ADDRESSES.items()]
        (self.folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *hosts]))
        (self.folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        self.bare_python = self.folder / "venv/bin/python"
        venv.create(self.folder / "venv", symlinks=True)
        self._packages = next(self.folder.glob("venv/lib/python*/site-packages"))
        _link_distributions(["ray", "gymnasium"], self._packages)

    def __enter__(self):
        try:
            self.head = self.nodes["head"] = head = Node(self, "head")
            head.shell(
                "ip link add switch type bridge",
                f"ip address add {head.address}/24 dev switch",
                "ip link set switch address 02:00:00:00:00:01 up",
            )
            head.start_ray("--head", "--port=6379", "--include-dashboard=false", "--num-cpus=0")
            head.await_ray()
            self.add("one", "two")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for node in self.nodes.values():
            node.kill()
        shutil.rmtree(self.folder)

    def add(self, *names, gpus=0):
        for name in names:
            node = self.nodes[name] = Node(self, name)
            self.head.shell(f"ip link delete to-{name} 2>/dev/null || true")
            # From outside the head's own processes, where the node's has its number.
            joining = ["nsenter", f"--target={self.head.pid}", "--net", "ip", "link", "add"]
            joining += [f"to-{name}", "type", "veth", "peer", "wire", "netns", str(node.pid)]
            subprocess.run(joining, check=True)
            self.head.shell(f"ip link set to-{name} master switch up")
            node.shell(
                f"ip address add {node.address}/24 dev wire",
                f"ip link set wire address 02:00:00:00:00:0{node.address[-1]} up",
            )
            node.start_ray(f"--address={CLUSTER}", f"--num-cpus={self.cpus}", f"--num-gpus={gpus}")
        for name in names:
            self.nodes[name].await_ray()

    def cut(self, name):
        """Its packets vanish, and nothing tells either side."""
        self.head.shell(f"ip link set to-{name} nomaster")

    def mend(self, name):
        self.head.shell(f"ip link set to-{name} master switch")

    @contextlib.contextmanager
    def with_all_packages(self):
        """For processes that start from now on. This package itself is still not among them."""
        file = self._packages / "all.pth"
        file.write_text(sysconfig.get_path("purelib"))
        try:
            yield
        finally:
            file.unlink()

    def start(self, *arguments, **options):
        """Python on the head, in the working folder."""
        paths = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests/support")])}
        options = {"stdout": subprocess.PIPE, "folder": Path.cwd(), "environment": paths} | options
        return self.head.popen(sys.executable, "-u", *arguments, **options)

    def ours_on_workers(self):
        nodes = [node for name, node in self.nodes.items() if name != "head"]
        commands = [command for node in nodes for command in node.commands()]
        return [c for c in commands if "keras_rl_parallel" in c or c.startswith("ray::Relay")]

    def await_idle(self, seconds=30):
        deadline = time.monotonic() + seconds
        while left := self.ours_on_workers():
            assert time.monotonic() < deadline, left
            time.sleep(0.2)


def _link_distributions(names, packages):
    seen = set()
    while names:
        distribution = importlib.metadata.distribution(names.pop())
        if distribution.name not in seen:
            seen.add(distribution.name)
            for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                with contextlib.suppress(FileExistsError):
                    (packages / top).symlink_to(distribution.locate_file(top))
            needs = map(Requirement, distribution.requires or ())
            names += [n.name for n in needs if not n.marker or n.marker.evaluate({"extra": ""})]
