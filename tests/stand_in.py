"""An OpenAI-compatible server whose times, token counts, power and faults are known.

A word is one token, unless --tokens-per-word says otherwise. Each request is a line of the file that --log names.
"""

import argparse
import itertools
import json
import os
import threading
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

CHAT_TEMPLATE_TOKENS = 13
PULSE_NS = 2_000_000

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("address", metavar="HOST:PORT")
parser.add_argument("--ttft-ms", type=float, default=0)
parser.add_argument("--gap-ms", type=float, default=0)
parser.add_argument("--slots", type=int, default=1000, help="how many it serves at once; the others wait")
parser.add_argument("--tokens-per-chunk", type=int, default=1)
parser.add_argument("--tokens-per-word", type=int, default=1)
parser.add_argument(
    "--joules", type=float, help="what each token costs the job's first fake GPU, which is otherwise off"
)
parser.add_argument("--key")
parser.add_argument("--lacks", nargs="*", default=[], choices=["ids", "tokenize", "usage", "ignore_eos"])
parser.add_argument("--fault", choices=["no-stream", "broken", "cut", "error", "quote", "hang", "drop"])
parser.add_argument("--every", type=int, help="only every Nth of the replies with over two tokens has the fault")
parser.add_argument("--log", type=Path)
options = parser.parse_args()

slots = threading.Semaphore(options.slots)
lock = threading.Lock()
long_replies = itertools.count(1)


class Gpu:
    def __init__(self):
        self.power = Path(os.environ["NVML"], os.environ["BERTH_GPU_IDS"].split()[0], "power")
        self.busy_until = 0
        self.burn(0)

    def burn(self, joules):
        with lock, self.power.open("a") as file:
            start = max(time.time_ns(), self.busy_until + 1)
            self.busy_until = start + PULSE_NS
            file.write(f"{start} {round(joules * 1e9 / PULSE_NS)}\n{self.busy_until} 0\n")


gpu = Gpu() if options.joules else None


def count_tokens(request):
    if "messages" in request:
        words = sum(len(message["content"].split()) for message in request["messages"])
        return words * options.tokens_per_word + CHAT_TEMPLATE_TOKENS
    prompt = request["prompt"]
    return len(prompt) if isinstance(prompt, list) else len(prompt.split()) * options.tokens_per_word


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self, status, value):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def refuse(self, status, message):
        self.answer(status, {"error": {"message": message}})

    def has_the_key(self):
        given = self.headers.get("Authorization")
        if options.key and given != f"Bearer {options.key}":
            self.refuse(401, f"Incorrect API key: {given}")
            return False
        return True

    def send_event(self, data):
        event = f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n".encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(event), event))

    def do_GET(self):
        if self.path == "/health" or self.has_the_key():
            self.answer(200, {"data": [{"id": "stand-in"}]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.has_the_key():
            return
        if self.path == "/tokenize" and "tokenize" not in options.lacks:
            self.answer(200, {"tokens": [zlib.crc32(word.encode()) % 50_000 for word in request["prompt"].split()]})
        elif self.path not in ("/v1/completions", "/v1/chat/completions"):
            self.refuse(404, "Not Found")
        elif "ids" in options.lacks and isinstance(request.get("prompt"), list):
            self.refuse(400, "prompt must be a string")
        elif "ignore_eos" in options.lacks and "ignore_eos" in request:
            self.refuse(400, "Unrecognized request argument supplied: ignore_eos")
        else:
            with slots:
                self.complete(request)

    def complete(self, request):
        wanted = request.get("max_tokens") or request["max_completion_tokens"]
        is_faulty = options.every is None or (wanted > 2 and next(long_replies) % options.every == 0)
        fault = options.fault if is_faulty else None
        if options.log and wanted > 2:
            with lock, options.log.open("a") as log:
                print(json.dumps({"input_tokens": count_tokens(request), **request}), file=log)
        if fault == "no-stream":
            self.answer(200, {"choices": [{"text": "all at once"}]})
        elif fault == "quote":
            self.refuse(400, f"can't serve {request.get('prompt')!r} for {self.headers.get('Authorization')}")
        elif fault == "drop":
            self.close_connection = True
        elif fault == "hang":
            threading.Event().wait()
        else:
            self.stream(request, wanted, fault)

    def stream(self, request, wanted, fault):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        if "messages" in request:
            self.send_event({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        tokens = wanted if request.get("ignore_eos") else max(1, wanted // 2)
        for sent in range(0, tokens, options.tokens_per_chunk):
            time.sleep((options.gap_ms if sent else options.ttft_ms) / 1000)
            if sent and fault:
                break
            if gpu:
                gpu.burn(options.joules * options.tokens_per_chunk)
            self.send_event({"choices": [{"text": "é", "delta": {"content": "é"}}]})
        if fault == "broken":
            self.send_event("{oops")
        elif fault == "error":
            self.send_event({"error": {"message": "the engine has died"}})
        elif fault is None and "usage" not in options.lacks:
            self.send_event(
                {"choices": [], "usage": {"prompt_tokens": count_tokens(request), "completion_tokens": tokens}}
            )
        if fault != "cut":
            self.send_event("[DONE]")
        self.wfile.write(b"0\r\n\r\n")


class Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, *_):
        """A client may hang up on a fault."""


host, port = options.address.split(":")
with Server((host, int(port)), Handler) as server:
    print("listening", flush=True)
    server.serve_forever()
