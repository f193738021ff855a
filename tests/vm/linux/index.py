"""Serves a package index with one wheel, whose command is a server that counts its visitors."""

import http.server
import io
import socketserver
import zipfile

WHEEL = "counter-1-py3-none-any.whl"
FILES = {
    "counter.py": """\
import itertools, socket
def main():
    server = socket.create_server(("127.0.0.1", 5000))
    for count in itertools.count(1):
        with server.accept()[0] as client:
            client.sendall(b"%d" % count)
""",
    "counter-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: counter\nVersion: 1\n",
    "counter-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    "counter-1.dist-info/entry_points.txt": "[console_scripts]\ncounter = counter:main\n",
    "counter-1.dist-info/RECORD": "",
}


class Index(http.server.BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        body = io.BytesIO()
        if self.path.endswith(WHEEL):
            with zipfile.ZipFile(body, "w") as wheel:
                for name, text in FILES.items():
                    wheel.writestr(name, text)
        else:
            body.write(f'<!DOCTYPE html><a href="/{WHEEL}">{WHEEL}</a>'.encode())
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(body.getvalue())


socketserver.TCPServer(("", 80), Index).serve_forever()
