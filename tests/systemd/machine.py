"""A virtual machine with no network, which has this tree and the wheels to install it."""

import base64
import contextlib
import shlex
import socket
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
CACHE = ROOT / ".cache/systemd"

# Seconds. Only reached when something hangs.
PATIENCE = 1500

# `ann` is an administrator, with a clone in her home.
SET_UP = """
mkdir /srv/given && tar -xf /dev/vdb -C /srv/given --no-same-owner
printf '[global]\\nno-index = true\\nfind-links = /srv/given/wheels\\n' >/etc/pip.conf
useradd -m -s /bin/bash ann
echo 'ann ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/ann
cp -r /srv/given/clone /home/ann && chown -R ann: /home/ann
"""


class Machine:
    def __init__(self, port):
        self._port = port

    def attempt(self, script, user=None):
        """The exit status and the output. A `user` runs it in a fresh login, in their clone."""
        if user is not None:
            script = f"runuser -l {user} -c " + shlex.quote(f"set -e; cd clone\n{script}")
        self._port.write(base64.b64encode(script.encode()) + b"\n")
        self._port.flush()
        status, _, output = self._port.readline().partition(b" ")
        return int(status), base64.b64decode(output).decode().strip()

    def run(self, script, user=None):
        status, output = self.attempt(script, user)
        assert status == 0, f"{script}\n{output}\n{self.attempt('journalctl -n 40')[1]}"
        return output

    def write(self, path, text):
        self.run(f"printf %s {shlex.quote(text)} | install -Dm644 /dev/stdin {path}")

    def wait_until(self, condition):
        self.run(f"timeout 300 bash -c {shlex.quote(f'until {condition}; do sleep 1; done')}")


def _pack(archive):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wanted = project["build-system"]["requires"] + project["project"]["dependencies"]
    for extra in ("http", "cluster"):
        wanted += project["project"]["optional-dependencies"][extra]
    # The guest's Python 3.11.2 needs this for redis, but pip goes by ours.
    wanted.append("async-timeout")
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", CACHE / "wheels"]
    download += ["--only-binary=:all:", "--python-version=3.11"]
    download += [f"--platform=manylinux{glibc}_x86_64" for glibc in ("2014", "_2_28", "_2_34")]
    subprocess.run([*download, *wanted], check=True)
    files = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    with tarfile.open(archive, "w") as tar:
        tar.add(CACHE / "wheels", "wheels")
        for name in subprocess.check_output(files, cwd=ROOT, text=True).splitlines():
            tar.add(ROOT / name, f"clone/{name}")


@contextlib.contextmanager
def boot(scratch):
    """Nothing that it does is written to the image. Its console goes to `scratch`."""
    _pack(scratch / "given.tar")
    ours, theirs = socket.socketpair()
    command = f"""
        nice qemu-system-x86_64 -accel tcg -smp 1 -m 1536 -nic none -display none -snapshot
        -kernel vmlinuz -initrd initrd.img -append "root=/dev/vda rw console=ttyS0 quiet"
        -drive file=disk.img,format=raw,if=virtio
        -drive file={scratch}/given.tar,format=raw,if=virtio
        -serial file:{scratch}/console
        -chardev socket,id=port,fd={theirs.fileno()} -serial chardev:port
    """
    with theirs:
        qemu = subprocess.Popen(shlex.split(command), cwd=CACHE, pass_fds=[theirs.fileno()])
    ours.settimeout(PATIENCE)
    with qemu, ours, ours.makefile("rwb") as port:
        try:
            assert port.readline() == b"ready\n", f"see {scratch}/console"
            machine = Machine(port)
            machine.run(SET_UP)
            yield machine
        finally:
            qemu.kill()
