"""Small servers on this machine that speak as a web server, GCS and the Hugging Face Hub do."""

import hashlib
import io
import json
import re
import threading
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq


class Server(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.generations, self.faults = {}, {}, []
        self.has_ranges = self.has_versions = True
        self.reset()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def reset(self):
        self.requests = self.listings = self.sent = 0

    def put(self, name, content, **options):
        if not isinstance(content, bytes):
            pq.write_table(pa.table(content), stream := io.BytesIO(), **options)
            content = stream.getvalue()
        self.files[name], self.generations[name] = content, self.generations.get(name, 0) + 1

    def handle_error(self, request, address):
        """Clients hang up once they have the headers."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, address = self.server, urlsplit(self.path)
        path, query = unquote(address.path), parse_qs(address.query)
        server.requests += 1
        if server.faults:
            return self.send(server.faults.pop(0), {"error": {"message": "No"}})
        for pattern, answer in ROUTES.items():
            if match := re.fullmatch(pattern, path):
                return answer(self, match[1].strip("/"), query)
        return self.send(404, {})

    do_HEAD = do_POST = do_GET

    def send(self, status, body, **headers):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        headers |= {"Content_Length": len(content), "Content_Type": "application/octet-stream"}
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def content(self, name, _):
        server = self.server
        if (content := server.files.get(name)) is None:
            return self.send(404, {})
        if span := server.has_ranges and self.headers["Range"]:
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            content = content[first : last + 1]
        server.sent += len(content) * (self.command == "GET")
        versions = {"Last_Modified": formatdate(0, usegmt=True)}
        versions |= {"ETag": f'"{server.generations[name]}"'} if server.has_versions else {}
        return self.send(206 if span else 200, content, **versions)

    def gcs_object(self, name, _=None):
        if name not in self.server.files:
            return self.send(404, {})
        return self.send(200, self.gcs_facts(name))

    def gcs_list(self, _, query):
        self.server.listings += 1
        names = [one for one in self.server.files if one.startswith(query.get("prefix", [""])[0])]
        self.send(200, {"kind": "storage#objects", "items": list(map(self.gcs_facts, names))})

    def gcs_facts(self, name):
        # The etag changes with each request here, as it does there with any change of metadata.
        versions = {"generation": str(self.server.generations[name]), "etag": self.server.requests}
        return {"name": name, "bucket": "bucket", "size": len(self.server.files[name]), **versions}

    def hub_tree(self, folder, _):
        self.server.listings += 1
        if folder:
            return self.send(404, {}, X_Error_Code="EntryNotFound")
        return self.send(200, list(map(self.hub_facts, self.server.files)))

    def hub_paths(self, *_):
        form = self.rfile.read(int(self.headers["Content-Length"])).decode()
        self.send(200, [self.hub_facts(one) for one in self.server.files if one in form])

    def hub_facts(self, name):
        content = self.server.files[name]
        blob = hashlib.sha1(content).hexdigest()
        return {"type": "file", "path": name, "size": len(content), "oid": blob}

    def log_message(self, *_):
        pass


ROUTES = {
    "/web/(.*)": Handler.content,
    "/download/storage/v1/b/bucket/o/(.*)": Handler.content,
    "/storage/v1/b/bucket/o/(.+)": Handler.gcs_object,
    "/storage/v1/b/bucket/o(/?)": Handler.gcs_list,
    "/datasets/shop/clicks/resolve/main/(.*)": Handler.content,
    "/api/datasets/shop/clicks/tree/main(.*)": Handler.hub_tree,
    "/api/datasets/shop/clicks/paths-info/(main)": Handler.hub_paths,
    "/api/datasets/shop/clicks(|/revision/main)": lambda self, *_: self.send(200, {"id": "clicks"}),
}
