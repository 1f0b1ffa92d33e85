"""`configs/serve.yaml`, over HTTP."""

import contextlib
import http.client
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.monitor.jobs import eventually, look
from tests.support import LIMIT

datasets = pytest.importorskip("sklearn.datasets")
pytest.importorskip("uvicorn")
pytestmark = pytest.mark.usefixtures("runtime_dir")

SERVE = Path(__file__).parents[2] / "configs/serve.yaml"
BLANK = json.dumps({"pixels": [0] * 64})
BAD_BODIES = {
    "": "not JSON",
    "\xff": "not JSON",
    "[" * 60_000: "not JSON",
    "[1]": 'expected {"pixels"',
    '{"pixels": [1, 2]}': "not 2",
    BLANK.replace("0", "NaN", 1): "pixel 0 is not a number",
    BLANK.replace("0]", "true]"): "pixel 63",
    BLANK.replace("0]", "255]"): "from 0 to 16",
    " " * 70_000 + BLANK: "longer than",
}


class Server:
    def __init__(self, cli, **args):
        settings = [f"--set=args.{name}={value}" for name, value in {"port": 0, **args}.items()]
        self.job = cli.start("run", SERVE, "--json", *settings)
        line = self.job.process.stdout.readline().decode()
        assert line.startswith("listening on http://127.0.0.1:"), (line, self.job.finish())
        self.port = int(line.rpartition(":")[2])

    def send(self, body, path="/predict"):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=LIMIT)
        connection.request("GET" if body is None else "POST", path, body)
        return connection

    def ask(self, body, path="/predict"):
        return answer(self.send(body, path))

    def batcher(self):
        (session,) = look("streams", self.job.process.pid)
        return session["batchers"][0]

    def stop(self, number):
        self.job.signal(number)
        done = self.job.finish()
        assert (done.code, done.json["status"]) == (128 + number, "interrupted")
        assert done.err == f"error: the job was interrupted by {number.name}\n"


def answer(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def test_it_trains_serves_and_stops_then_loads_and_sheds_load(cli):
    server = Server(cli, model="digits.safetensors", epochs=6)
    listening = psutil.Process(server.job.process.pid).net_connections("inet")
    assert {each.laddr.ip for each in listening} == {"127.0.0.1"}
    digits = datasets.load_digits()
    bodies = [json.dumps({"pixels": row.tolist()}) for row in digits.data[:200]]
    with ThreadPoolExecutor(16) as pool:
        answers = [reply["digit"] for _, reply in pool.map(server.ask, bodies)]
    assert (answers == digits.target[:200]).mean() >= 0.93
    example = json.dumps(server.ask(None, "/example")[1])
    status, seven = server.ask(example)
    assert (status, seven["digit"]) == (200, 7)
    for body, complaint in BAD_BODIES.items():
        status, reply = server.ask(body)
        assert status == 400 and complaint in reply["error"]
    with socket.create_connection(("127.0.0.1", server.port)) as half_sent:
        half_sent.sendall(b"POST /predict HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{")
    assert server.ask(None, "/health") == (200, {"status": "ok"})
    taken = cli("run", SERVE, f"--set=args.port={server.port}")
    assert taken.code == 1 and taken.err.startswith(f"error: cannot listen on port {server.port}")
    server.stop(signal.SIGINT)

    server = Server(cli, model="digits.safetensors", epochs=1, max_wait=600, max_queue=3)
    leaver, *waiting = [server.send(example) for _ in range(3)]
    eventually(lambda: server.batcher()["queued"] == 3)
    status, reply = server.ask(example)
    assert status == 503 and "max_queue" in reply["error"]
    leaver.close()
    eventually(lambda: (batcher := server.batcher())["cancelled"] == 1 and batcher["queued"] == 2)
    server.stop(signal.SIGTERM)
    assert [answer(each) for each in waiting] == [(200, pytest.approx(seven, abs=1e-4))] * 2


def test_a_file_that_is_no_model_is_one_line(cli):
    (cli.folder / "notes.txt").write_text("these are no weights")
    done = cli("run", SERVE, "--set=args.port=0", "--set=args.model=notes.txt")
    assert done.code == 1 and "notes.txt" in done.err and done.err.count("\n") == 1
