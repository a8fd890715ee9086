import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

LOOPBACK = "lo" if sys.platform == "linux" else "lo0"


@pytest.fixture(scope="session")
def launch(tmp_path_factory):
    """Runs `python ARGUMENTS FOLDER`, and returns what each of two ranks wrote in that folder."""

    def run(*arguments):
        folder = tmp_path_factory.mktemp("job")
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = str(free.getsockname()[1])
        environment = os.environ | {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
            "GLOO_SOCKET_IFNAME": LOOPBACK,
            "OMP_NUM_THREADS": "1",
            "HF_HUB_OFFLINE": "1",
        }
        command = [sys.executable, *(each.format(port=port) for each in arguments), folder]
        root = Path(__file__).parents[2]
        with subprocess.Popen(command, cwd=root, env=environment) as job:
            try:
                assert job.wait(240) == 0
            except subprocess.TimeoutExpired:
                job.terminate()  # The launcher ends its ranks.
                raise
        return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]

    return run
