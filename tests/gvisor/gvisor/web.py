"""Counts its requests twice: in memory, and as rows of a database."""

import sqlite3
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

database = sqlite3.connect("/work/hits.db", isolation_level=None, check_same_thread=False)
database.executescript("pragma journal_mode=wal; pragma synchronous=off; create table hits(n)")
lock = threading.Lock()
counter = 0


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        global counter
        with lock:
            if self.path == "/hit":
                counter += 1
                database.execute("insert into hits values (?)", (counter,))
            rows, total = database.execute("select count(*), total(n) from hits").fetchone()
            answer = f"{counter} {rows} {total:.0f}"
        self.send_response(200)
        self.end_headers()
        self.wfile.write(answer.encode())


ThreadingHTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
