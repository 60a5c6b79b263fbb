"""Enough of the Hub's HTTP interface to download and upload a model, on the loopback address."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class MockHub:
    def __init__(self):
        self.reset()
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.hub = self
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.url = f"http://127.0.0.1:{server.server_port}"

    def reset(self):
        self.repositories, self.downloads, self.tokens = {}, [], set()
        self.files, self.requests = {}, []  # bytes to serve at any path, and each path that was asked for

    def publish(self, repository, folder):
        files = (file for file in folder.rglob("*") if file.is_file())
        self.repositories[repository] = {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}

    def commit(self, repository):
        return digest(b"".join(digest(data).encode() for data in self.repositories[repository].values()))


def digest(data):
    return hashlib.sha1(data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(key.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        hub.tokens.add(self.headers.get("Authorization"))
        hub.requests.append(path)
        if path in hub.files:
            return self.reply(hub.files[path])
        match = re.fullmatch(r"(?:/api(?:/models)?)?/((?:datasets/)?[^/]+/[^/]+)(?:/(\w+)/([^/]+)/?(.*))?", path)
        if not match or match[1] not in hub.repositories:
            return self.reply({"error": "not found"}, 404, X_Error_Code="RepoNotFound")
        repository, action, revision, name = match.groups()
        files, commit = hub.repositories[repository], hub.commit(repository)
        if revision not in (None, "main", commit):
            return self.reply({"error": "not found"}, 404, X_Error_Code="RevisionNotFound")
        if action == "tree":
            return self.reply([{"type": "file", "path": f, "size": len(d), "oid": digest(d)} for f, d in files.items()])
        if action != "resolve":
            siblings = [{"rfilename": file, "size": len(data)} for file, data in files.items()]
            return self.reply({"id": repository, "sha": commit, "siblings": siblings})
        if name not in files:
            return self.reply({"error": "not found"}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        data, status, headers = files[name], 200, {"ETag": f'"{digest(files[name])}"', "X_Repo_Commit": commit}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            start, part = int(span[1]), data[int(span[1]) : int(span[2]) + 1]
            headers["Content_Range"] = f"bytes {start}-{start + len(part) - 1}/{len(data)}"
            data, status = part, 206
        elif self.command == "GET":
            hub.downloads.append(name)
        return self.reply(data, status, **headers)

    do_HEAD = do_GET

    def do_POST(self):
        hub, path = self.server.hub, urlsplit(self.path).path
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if path == "/api/repos/create":
            repository = "{organization}/{name}".format(**json.loads(body))
            hub.repositories.setdefault(repository, {})
            return self.reply({"url": f"{hub.url}/{repository}"})
        if "/preupload/" in path:
            files = json.loads(body)["files"]
            return self.reply({"files": [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in files]})
        if match := re.fullmatch(r"/api/models/(.+)/commit/main", path):
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    hub.repositories[match[1]][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del hub.repositories[match[1]][line["value"]["path"]]
            commit = hub.commit(match[1])
            return self.reply({"commitUrl": f"{hub.url}/{match[1]}/commit/{commit}", "commitOid": commit})
        return self.reply({})
