"""Sees the connections of a command and of all that it starts, whatever language they are written in."""

import re
import shutil
import socket
import subprocess

import pytest

_ADDRESS = re.compile(r'sin6?_port=htons\((\d+)\).*?"([^"]*)"')


def outside_connections(command, trace, **options):
    """The (address, port) of each try to reach anything but a port that the command itself listens on.

    Looking a name up counts, as it asks a name server. The command must end well.
    """
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    calls = "trace=connect,sendto,sendmsg,sendmmsg,bind,getsockname"
    strace = ["strace", "--follow-forks", "--seccomp-bpf", "--quiet=all", "--signal=none", "-e", calls, "-o", trace]
    done = subprocess.run([*strace, *command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    own, tried = set(), set()
    for line in trace.read_text().splitlines():
        for port, address in _ADDRESS.findall(line):
            (own if re.search("bind|getsockname", line) else tried).add((address, int(port)))
    ports = {port for _, port in own}
    return {(address, port) for address, port in tried if port not in ports or not re.search(r"127\.|::1$", address)}


def knock(port):
    socket.create_connection(("127.0.0.1", port)).close()
