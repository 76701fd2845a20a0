"""As much of the Hugging Face Hub as huggingface_hub needs to create, upload and download."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_loopback"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def serve(self):
        hub, path = self.server, self.path.partition("?")[0]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        known = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if hub.drop and hub.drop in path:
            self.close_connection = True
        elif path in hub.pages:
            self.reply(200, hub.pages[path])
        elif path.startswith("/storage/"):
            hub.blobs[hashlib.sha256(body).hexdigest()] = body
            self.reply(200)
        elif found := re.fullmatch(r"/([^/]+/[^/]+)/resolve/[^/]+/(.+)", path):
            self.download(hub.repos.get(found[1]), found[2], known)
        elif self.command != "POST":
            self.reply(404, X_Error_Code="RepoNotFound")
        elif not known:
            self.reply(401, {"error": "Invalid username or password."})
        else:
            self.reply(*self.post(path, body))

    def download(self, repo, name, known):
        if repo is None or (repo["private"] and not known):
            return self.reply(404 if known else 401, X_Error_Code="RepoNotFound")
        commit = hashlib.sha1(b"".join(repo["files"].values())).hexdigest()
        if name not in repo["files"]:
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        content = repo["files"][name]
        self.reply(200, content, X_Repo_Commit=commit, ETag=f'"{hashlib.sha256(content).hexdigest()}"')

    def post(self, path, body):
        hub = self.server
        if found := re.fullmatch(r"/api/models/(.+)/commit/main", path):
            for line in map(json.loads, body.splitlines()):
                if line["key"] in ("file", "lfsFile"):
                    file = line["value"]
                    content = hub.blobs[file["oid"]] if "oid" in file else base64.b64decode(file["content"])
                    hub.repos[found[1]]["files"][file["path"]] = content
            return 200, {"commitUrl": f"{hub.url}/{found[1]}/commit/{'a' * 40}", "commitOid": "a" * 40}
        request = json.loads(body)
        if path == "/api/repos/create":
            name = f"{request.get('organization') or 'me'}/{request['name']}"
            status = 409 if name in hub.repos else 200
            private = request.get("private") or request.get("visibility") == "private"
            hub.repos.setdefault(name, {"private": private, "files": {}})
            return status, {"url": f"{hub.url}/{name}"}
        if "/preupload/" in path:
            modes = {file["path"]: file["path"].endswith(".safetensors") for file in request["files"]}
            files = [{"path": p, "uploadMode": "lfs" if lfs else "regular"} for p, lfs in modes.items()]
            return 200, {"files": [file | {"shouldIgnore": False} for file in files]}
        if path.endswith("/info/lfs/objects/batch"):
            upload = {"actions": {"upload": {"href": f"{hub.url}/storage/new"}}}
            return 200, {"transfer": "basic", "objects": [item | upload for item in request["objects"]]}
        return (200, {}) if path == "/api/validate-yaml" else (404, {})

    do_GET = do_HEAD = do_POST = do_PUT = serve


class LoopbackHub(ThreadingHTTPServer):
    """`pages` maps plain paths to their bytes. A request whose path holds `drop` gets its connection closed."""

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.pages, self.drop = {}, {}, {}, None
        self.env = {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN": TOKEN,
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_OFFLINE": "0",
        }

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()
