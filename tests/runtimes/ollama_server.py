"""A private Ollama server on the loopback address, with its own home and models folder and no outside contact."""

import json
import os
import select
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass

import psutil

from tests.runtimes.programs import ollama

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Ollama:
    environment: dict

    def shell(self, command, folder, text=""):
        """Run a command line as a user would, with `text` as its input, and return its output."""
        done = subprocess.run(
            command,
            shell=True,
            cwd=folder,
            env=self.environment,
            input=text,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == 0, done.stderr[-2000:]
        return done.stdout

    def post(self, path, **request):
        address = f"http://{self.environment['OLLAMA_HOST']}/api/{path}"
        with _DIRECT.open(address, json.dumps({"stream": False, **request}).encode(), timeout=600) as response:
            return json.load(response)


@contextmanager
def ollama_server(home):
    # Cloud features are off. Any other request would go to this proxy, which never answers.
    with socket.create_server(("127.0.0.1", 0)) as proxy, (home / "server.log").open("w") as log:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        environment = {
            "PATH": os.pathsep.join([str(ollama().parent), os.defpath]),
            "HOME": str(home),
            "OLLAMA_MODELS": str(home / "models"),
            "OLLAMA_HOST": f"127.0.0.1:{port}",
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_CONTEXT_LENGTH": "512",
            **dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), f"http://127.0.0.1:{proxy.getsockname()[1]}"),
        }
        server = psutil.Popen([ollama(), "serve"], env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            _wait_until_listening(server, port, home / "server.log")
            yield Ollama(environment)
        finally:
            if server.poll() is None:
                runners = server.children(recursive=True)
                server.terminate()
                for process in psutil.wait_procs([server, *runners], timeout=20)[1]:
                    process.kill()
        assert not select.select([proxy], [], [], 0)[0], "Ollama tried to reach another host"


def _wait_until_listening(server, port, log):
    for _ in range(600):
        assert server.poll() is None, log.read_text()
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.1)
    raise TimeoutError(log.read_text())
