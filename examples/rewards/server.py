"""A reward server in OpenRLHF's HTTP form.

python examples/rewards/server.py 5000
reward.fn=http://127.0.0.1:5000/get_reward
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        rows = zip(request["query"], request["prompts"], request["labels"], strict=True)
        rewards = [float(str(label) in query.removeprefix(prompt)) for query, prompt, label in rows]
        reply = json.dumps({"rewards": rewards}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)


class Server(ThreadingHTTPServer):
    request_queue_size = 128  # above reward.concurrency


if __name__ == "__main__":
    Server(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
