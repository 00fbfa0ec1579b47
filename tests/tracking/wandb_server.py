"""As much of a W&B server as `wandb sync` needs, on loopback. It writes each line at the offset given."""

import gzip
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
        if self.path.endswith("file_stream"):
            if chunk := json.loads(body).get("files", {}).get("wandb-history.jsonl"):
                self.server.history |= dict(enumerate(chunk["content"], chunk["offset"]))
            answer = {}
        else:
            answer = {"data": self.query(json.loads(body)["query"]) if self.path == "/graphql" else {}}
        content = json.dumps(answer).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def query(self, text):
        history, project = self.server.history, {"id": "p", "name": "moco", "entity": {"id": "e", "name": "me"}}
        run = {"id": "r", "name": "r", "displayName": "r", "config": "{}", "historyLineCount": len(history)}
        if "upsertBucket" in text:
            return {"upsertBucket": {"bucket": run | {"project": project}, "inserted": not history}}
        if "RunResumeStatus" in text:
            last = [history[max(history)]] if history else []
            run |= {"historyTail": json.dumps(last), "eventsTail": "[]", "summaryMetrics": "{}"}
            run |= {"logLineCount": 0, "eventsLineCount": 0, "tags": [], "wandbConfig": '{"t": 1}'}
            return {"model": project | {"bucket": run if history else None}}
        if "createRunFiles" in text:
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}}
        return {"viewer": {"id": "u", "entity": "me", "username": "me", "flags": "{}", "teams": {"edges": []}}}

    def log_message(self, *arguments):
        """Keeps requests out of the tests' output."""


@contextmanager
def wandb_server():
    """Yields its address, and the run's history as {offset: line}."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.history = {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", server.history
        finally:
            server.shutdown()
