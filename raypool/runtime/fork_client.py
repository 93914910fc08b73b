"""The fork client, which Ray runs in place of Python. It asks the fork server for a worker.

It is a script that needs only the standard library, and it lasts as long as its worker. If the
server is gone or slow, the client becomes the worker itself.
"""

import os
import pickle
import socket
import struct
import sys
from itertools import dropwhile
from pathlib import Path

FORKED = b"f"
STANDARD_FILES = (0, 1, 2)
_PATIENCE_S = 40
"""How long to wait for the server. Ray waits 60 s for a worker that it has started."""
_CREDENTIALS = struct.Struct("iII")


def is_same_user(peer: socket.socket) -> bool:
    """Whether the peer runs as this user. An abstract Unix socket has no file permissions."""
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(credentials)[1] == os.geteuid()


def _run_forked(name: str, argv: list[str]) -> bool:
    with socket.socket(socket.AF_UNIX) as server:
        server.settimeout(_PATIENCE_S)
        try:
            server.connect(f"\0{name}")
            if not is_same_user(server) or server.recv(1) != FORKED:
                return False
        except OSError:
            return False
        server.settimeout(None)
        socket.send_fds(server, [FORKED], STANDARD_FILES)
        script = [*dropwhile(lambda word: word.startswith("-"), argv)]  # Ray may pass Python's -s
        server.sendall(pickle.dumps((script, dict(os.environ), Path.cwd())))
        server.recv(1)  # returns when the worker has ended
        return True


if __name__ == "__main__" and not _run_forked(sys.argv[1], sys.argv[2:]):
    os.execv(sys.executable, [sys.executable, *sys.argv[2:]])
