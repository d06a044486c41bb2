"""Mock loopback servers for Cloud Vision, hosted chat models and the Hub."""

import base64
import io
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

from PIL import Image

VERTICES = [{}, {"x": 0.5}, {"x": 0.5, "y": 0.75}, {"y": 0.75}]  # The API omits zero values.
ANNOTATIONS = [
    {"name": name, "score": score, "boundingPoly": {"normalizedVertices": VERTICES}}
    for name, score in (("Dog", 0.9), ("Hat", 0.2))
]


def _decode_image(encoded):
    return Image.open(io.BytesIO(base64.b64decode(encoded)))


class JsonHandler(BaseHTTPRequestHandler):
    def send_json(self, status, body):
        content = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


class CloudVisionHandler(JsonHandler):
    """Each request pops an entry of `server.script`: an HTTP status, or error codes by index."""

    def do_POST(self):
        byte_count = int(self.headers["Content-Length"])
        requests = json.loads(self.rfile.read(byte_count))["requests"]
        step = self.server.script.pop(0) if self.server.script else {}
        is_too_large = len(requests) > 16 or byte_count > 10**7
        if not self.path.startswith("/v1/images:annotate") or is_too_large:
            step = 400
        feature_types = {request["features"][0]["type"] for request in requests}
        if feature_types - {19, "OBJECT_LOCALIZATION"}:
            step = 400
        if isinstance(step, int):
            return self.send_json(step, {"error": {"code": step, "message": "scripted error"}})
        images = [_decode_image(request["image"]["content"]) for request in requests]
        self.server.request_log += [
            image.size for index, image in enumerate(images) if index not in step
        ]
        responses = [
            {"error": {"code": step[index], "message": f"code {step[index]}"}}
            if index in step
            else {"localizedObjectAnnotations": ANNOTATIONS}
            for index in range(len(requests))
        ]
        return self.send_json(200, {"responses": responses})


class ChatHandler(JsonHandler):
    """Each request pops an entry of `server.script`: a status, `(status, body)` or a message.

    When the script is empty, the reply is "Answer: yes".
    """

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.headers = self.headers
        step = self.server.script.pop(0) if self.server.script else {"content": "Answer: yes"}
        if self.path != "/v1/chat/completions":
            step = 404
        if isinstance(step, tuple):
            return self.send_json(*step)
        if isinstance(step, int):
            return self.send_json(step, {"error": {"code": {400: "content_filter"}.get(step)}})
        image, text = request["messages"][0]["content"]
        _decode_image(image["image_url"]["url"].split(",")[1]).load()
        self.server.request_log.append(
            (request["model"], text["text"], self.headers["Authorization"])
        )
        return self.send_json(200, {"choices": [{"message": step}]})


class EmptyHubHandler(JsonHandler):
    def do_GET(self):
        self.server.request_log.append(self.path)
        self.send_json(404, {})

    do_HEAD = do_POST = do_GET


@contextmanager
def run_server(handler):
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        server.script, server.request_log = [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
