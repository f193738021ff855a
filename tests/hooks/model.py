"""Runs a coding agent against a scripted model, in a network namespace of its own.

    model.py LOG COMMAND...

The prompt is the script: after `run:`, shell commands separated by `;;`. The model asks for them
one by one, and then says that it is done. LOG gets the conversation of each request, as a line.
"""

import json
import socket
import subprocess
import sys
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

PORT = 8000
Json = dict[str, Any]


def next_command(texts: list[str | None]) -> str | None:
    """`texts` has the user's words, and None for each result of a tool."""
    start, prompt = [(at, text) for at, text in enumerate(texts) if text and "run:" in text][-1]
    commands = prompt.split("run:")[-1].split(";;")
    done = texts[start:].count(None)
    return commands[done].strip() if done < len(commands) else None


def gemini(items: list[Json]) -> list[Json]:
    parts = [part for turn in items if turn["role"] == "user" for part in turn["parts"]]
    command = next_command([None if "functionResponse" in p else p.get("text", "") for p in parts])
    call = {"name": "run_shell_command", "args": {"command": command}}
    part = {"functionCall": call} if command else {"text": "It is done."}
    content = {"role": "model", "parts": [part]}
    return [{"candidates": [{"content": content, "finishReason": "STOP"}]}]


def codex(items: list[Json]) -> list[Json]:
    texts: list[str | None] = []
    for item in items:
        if item["type"] == "function_call_output":
            texts.append(None)
        elif item.get("role") == "user":
            texts += [part.get("text", "") for part in item["content"]]
    name = uuid.uuid4().hex
    answer: Json
    if command := next_command(texts):
        answer = {"type": "function_call", "call_id": name, "name": "exec_command"}
        answer["arguments"] = json.dumps({"cmd": command, "login": False, "yield_time_ms": 30000})
    else:
        answer = {"type": "message", "role": "assistant", "id": name}
        answer["content"] = [{"type": "output_text", "text": "It is done."}]
    return [
        {"type": "response.created", "response": {"id": name}},
        {"type": "response.output_item.done", "item": answer},
        {"type": "response.completed", "response": {"id": name}},
    ]


class Model(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if "streamGenerateContent" in self.path:
            conversation, answer = request["contents"], gemini
        elif self.path.endswith("/responses"):
            conversation, answer = request["input"], codex
        else:
            self.send_error(404)
            return
        with Path(sys.argv[1]).open("a") as log:
            print(json.dumps(conversation), file=log)
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in answer(conversation):
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())


def main() -> int:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("this runs only in a network namespace that has nothing but loopback")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    server = ThreadingHTTPServer(("127.0.0.1", PORT), Model)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return subprocess.run(sys.argv[2:], check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
