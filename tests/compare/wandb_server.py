"""A stand-in for the W&B server on loopback. `run_online` runs command lines against it in a process of their own.

Each reply has the fields that the operation of that name selects in wandb-core, wandb or wandb-workspaces.

That process can reach no other host. Where Linux allows it, it has a network namespace with only loopback. Everywhere,
Python refuses other addresses, and wandb-core has the stand-in as its server, its proxy and its metadata service.
"""

import json
import os
import re
import shlex
import shutil
import socket
import struct
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

ENTITY = "someone"
_LOOPBACK = "127.0.0.1"
_ISOLATED = ["unshare", "--map-root-user", "--net"]


def run_online(*lines):
    """Return what the command lines printed, and what the server received."""
    isolates = shutil.which("unshare") and subprocess.run([*_ISOLATED, "true"], capture_output=True).returncode == 0
    environment = {key: value for key, value in os.environ.items() if not re.match(r"(?i).*_proxy$|WANDB_MODE", key)}
    environment |= {"HOME": str(Path.cwd()), "PYTHONPATH": str(Path(__file__).parents[2])}  # with no real login
    command = [*(_ISOLATED if isolates else []), sys.executable, __file__, str(bool(isolates)), *lines]
    printed = subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, text=True, check=True, timeout=600
    ).stdout
    return printed, json.loads(Path("received.json").read_text())


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__((_LOOPBACK, 0), Handler)
        self.url = f"http://{_LOOPBACK}:{self.server_port}"
        self.runs, self.views, self.uploads, self.unexpected = {}, [], {}, []

    def reply(self, operation, variables):
        owner = {"id": "entity", "name": ENTITY}
        match operation:
            case "Viewer" | "GetDefaultEntity":
                return {"viewer": {"id": "user", "entity": ENTITY, "username": ENTITY, "teams": {"edges": []}}}
            case "ServerFeaturesQuery" | "ServerFeatures":
                return {"serverInfo": {"features": []}}
            case "RunResumeStatus":
                return {"model": {"id": "project", "entity": owner, "bucket": self.to_resume(variables["name"])}}
            case "UpsertBucket":
                name = variables["name"] or variables["id"]
                run = self.runs.setdefault(name, {"history": []})
                run |= {key: value for key, value in variables.items() if value is not None}
                project = {"id": "project", "name": run["project"], "entity": owner}
                bucket = {"id": name, "name": name, "displayName": run.get("displayName"), "project": project}
                return {"upsertBucket": {"bucket": bucket | {"historyLineCount": len(run["history"])}}}
            case "CreateRunFiles":
                folder = f"{self.url}/upload/{variables['run']}"
                files = [{"name": name, "uploadUrl": f"{folder}/{name}"} for name in variables["files"]]
                return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}
            case "ArtifactType":
                return {"project": {"artifact": None}}
            case "CreateArtifact":  # as for contents that the server has already
                artifact = {"id": "artifact", "state": "COMMITTED", "artifactSequence": {"latestArtifact": None}}
                return {"createArtifact": {"artifact": artifact}}
            case "UpsertView2":
                self.views.append(variables)
                view = {"id": "view", "name": variables["name"], "updatedAt": "2000-01-01T00:00:00"}
                return {"upsertView": {"view": view, "inserted": True}}
        self.unexpected.append(operation)
        return {}

    def to_resume(self, name):
        if name not in self.runs:
            return None
        run = self.runs[name]
        return {
            **{"id": name, "name": name, "config": run["config"], "wandbConfig": '{"t": 1}', "tags": []},
            **{"historyLineCount": len(run["history"]), "logLineCount": 0, "eventsLineCount": 0, "eventsTail": "[]"},
            "historyTail": json.dumps([json.dumps(row) for row in run["history"][-1:]]),
            "summaryMetrics": "{}",
        }


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.read())
        if self.path == "/graphql":
            operation = re.search(r"(?:query|mutation) (\w+)", body["query"])[1]
            self.answer({"data": self.server.reply(operation, body.get("variables"))})
        elif stream := re.fullmatch(r"/files/[^/]+/[^/]+/([^/]+)/file_stream", self.path):
            run, rows = self.server.runs[stream[1]], body.get("files", {}).get("wandb-history.jsonl")
            if rows:
                run["history"][rows["offset"] :] = map(json.loads, rows["content"])
            run["exitcode"] = body.get("exitcode")
            self.answer({"exitcode": None, "limits": {}})
        else:
            self.refuse()

    def do_PUT(self):
        if not self.path.startswith("/upload/"):
            return self.refuse()
        self.server.uploads[self.path] = self.read().decode(errors="replace")
        return self.answer({})

    def refuse(self):
        self.server.unexpected.append(self.requestline)
        self.send_error(403)

    do_GET = do_CONNECT = refuse

    def read(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def answer(self, value):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *args):
        pass


def _refuse_other_hosts(event, args):
    address = args[1] if event in ("socket.connect", "socket.sendto") else args if event == "socket.getaddrinfo" else ""
    if isinstance(address, tuple) and address[0] not in (_LOOPBACK, "localhost"):
        raise PermissionError(f"The tests connect only to loopback, not to {address[0]}.")


def _serve_and_run(is_isolated, *lines):
    if is_isolated == "True":  # a new namespace starts with loopback down
        import fcntl

        with socket.socket() as handle:
            fcntl.ioctl(handle, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
    sys.addaudithook(_refuse_other_hosts)
    server = Server()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    addresses = ("WANDB_BASE_URL", "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL", "HTTP_PROXY", "HTTPS_PROXY")
    os.environ.update(dict.fromkeys(addresses, server.url), NO_PROXY=_LOOPBACK, WANDB_API_KEY="0" * 40)
    os.environ.update(WANDB_ERROR_REPORTING="false", WANDB_X_DISABLE_MACHINE_INFO="true", WANDB_X_DISABLE_STATS="true")
    from rgc_lightning.cli import main

    try:
        for line in lines:
            main(shlex.split(line))
    finally:
        received = {name: getattr(server, name) for name in ("url", "runs", "views", "uploads", "unexpected")}
        Path("received.json").write_text(json.dumps(received))


if __name__ == "__main__":
    _serve_and_run(*sys.argv[1:])
