"""As much of a W&B server as a run and `wandb sync` need, on loopback. It writes each line at the offset given."""

import gzip
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
        if self.path.endswith("file_stream"):
            if chunk := json.loads(body).get("files", {}).get("wandb-history.jsonl"):
                self.server.history |= dict(enumerate(chunk["content"], chunk["offset"]))
            answer = {}
        else:
            answer = {"data": self.query(json.loads(body)) if self.path == "/graphql" else {}}
        self.answer(answer)

    def do_PUT(self):
        self.server.uploads[unquote(self.path[1:])] = self.rfile.read(int(self.headers["Content-Length"]))
        self.answer({})

    def answer(self, answer):
        content = json.dumps(answer).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def place(self, name):
        return {
            "id": name,
            "name": name,
            "uploadUrl": f"http://{self.headers['Host']}/{quote(name)}",
            "uploadHeaders": [],
        }

    def artifact_query(self, text, given):
        if "createArtifactFiles" in text:
            files = [self.place(f"artifact/{file['name']}") for file in given["input"]["artifactFiles"]]
            return {
                "createArtifactFiles": {
                    "files": {"edges": [{"node": file | {"artifact": {"id": "a"}}} for file in files]}
                }
            }
        for name in ("createArtifactManifest", "updateArtifactManifest"):
            if name in text:
                return {name: {"artifactManifest": {"id": "m", "file": self.place("manifest")}}}
        if "commitArtifact" in text:
            self.server.uploads["committed"] = b""
            return {"commitArtifact": {"artifact": {"id": "a", "digest": "d"}}}
        return {"createArtifact": {"artifact": {"id": "a", "state": "PENDING", "artifactSequence": {"id": "s"}}}}

    def query(self, request):
        text, given = request["query"], request.get("variables")
        if text.split()[0] == "mutation" and "Artifact" in text:
            return self.artifact_query(text, given)
        history, project = self.server.history, {"id": "p", "name": "moco", "entity": {"id": "e", "name": "me"}}
        run = {"id": "r", "name": "r", "displayName": "r", "config": "{}", "historyLineCount": len(history)}
        if "upsertBucket" in text:
            run["name"] = given["name"]  # the client looks for its media under the id that comes back
            return {"upsertBucket": {"bucket": run | {"project": project}, "inserted": not history}}
        if "query ArtifactType" in text:
            return {"project": {"artifact": None}}
        if "RunResumeStatus" in text:
            last = [history[max(history)]] if history else []
            run |= {"historyTail": json.dumps(last), "eventsTail": "[]", "summaryMetrics": "{}"}
            run |= {"logLineCount": 0, "eventsLineCount": 0, "tags": [], "wandbConfig": '{"t": 1}'}
            return {"model": project | {"bucket": run if history else None}}
        if "createRunFiles" in text:
            files = [self.place(name) for name in given["files"]]
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files}}
        return {"viewer": {"id": "u", "entity": "me", "username": "me", "flags": "{}", "teams": {"edges": []}}}

    def log_message(self, *arguments):
        """Keeps requests out of the tests' output."""


@contextmanager
def wandb_server(uploads=None):
    """Yields its address, and the run's history as {offset: line}. `uploads` gains each file, by name."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.history, server.uploads = {}, {} if uploads is None else uploads
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", server.history
        finally:
            server.shutdown()
