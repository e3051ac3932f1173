"""Tiny chat models that servers can run, and ways to make a right server a wrong one."""

import contextlib
import http.server
import itertools
import json
import threading

import httpx
import torch
import transformers

from tests.targets.gguf import kit as gguf
from tests.targets.gguf.kit import verify
from weightship.inference.chat import render

__all__ = ["verify"]

TEMPLATE = (
    "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.arguments | tojson }}"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_talker(folder, reply, template=TEMPLATE):
    """A model that gives `reply` to any question, and then stops."""
    tokenizer = gguf.bpe("Qwen2Tokenizer", template)
    tokenizer.add_tokens(["<think>", "</think>"])
    settings = {"head_dim": 16, "max_position_embeddings": 2048}
    gguf.save_model(folder, "qwen3", tokenizer, torch.float32, **settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    answer = tokenizer.encode(reply + tokenizer.eos_token)
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    words = " ".join(gguf.CORPUS).split()
    for step in range(60):
        question = {"role": "user", "content": " ".join(words[3 * step :][: 1 + step % 6])}
        prompt = tokenizer.encode(render(tokenizer, [question]))
        labels = torch.tensor([[-100] * len(prompt) + answer])
        model(torch.tensor([prompt + answer]), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return folder


@contextlib.contextmanager
def gateway(url, edit=lambda path, body: None, others=()):
    """A server in front of ours. `edit` may change a request's body, or refuse it with a status.

    With the URLs of `others`, it gives each connection to the next server in turn.
    """
    replicas = itertools.cycle([url, *others])

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def setup(self):
            super().setup()
            self.replica = next(replicas)

        def do_GET(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            status, content = edit(self.path, body), b"{}"
            if not status:
                theirs = client.request(self.command, self.replica + self.path, json=body or None)
                status, content = theirs.status_code, theirs.content
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with (
        httpx.Client(trust_env=False, timeout=300) as client,
        http.server.HTTPServer(("127.0.0.1", 0), Handler) as server,
    ):
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
