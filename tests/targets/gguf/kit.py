"""Tiny chat models with tokenizers of the kinds that llama.cpp knows, and its programs."""

import contextlib
import http.server
import io
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import threading

import httpx
import pytest
import tiny
import torch
import transformers
from click.testing import CliRunner
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from weightship.cli import commands
from weightship.inference import chat
from weightship.targets.gguf import chat as chat_kind
from weightship.targets.gguf import (
    dry_run,
    installation,
    ollama_answers,
    pictures,
    predictions,
    servers,
    target,
)

CHATML = (
    "{% for m in messages %}{% if loop.first and m.role != 'system' %}"
    '<|im_start|>system\nBe "brief".<|im_end|>\n{% endif %}'
    "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
INSTRUCT = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% elif m.role == 'assistant' %}{{ m.content }}{{ eos_token }}"
    "{% else %}{{ raise_exception('Only user and assistant.') }}{% endif %}{% endfor %}"
)
CORPUS = chat._PROBE_TURNS


def llama_cpp():
    if not (installation.find_converter() and installation.find_llama_cpp()):
        pytest.skip("missing program: llama.cpp (`weightship setup gguf` installs it)")
    return installation.find_llama_cpp()


def older_llama_cpp():
    """The prefix of conda-forge's build 9222, in which released files must still run."""
    prefix = installation.set_up_folder() / "llama.cpp-9222"
    if not (prefix / "bin/llama-server").exists():
        pytest.skip("missing program: llama.cpp build 9222 (.ci/run installs it)")
    return prefix


def ollama():
    found = installation.find_ollama()
    return found or pytest.skip("missing program: ollama (`weightship setup gguf` installs it)")


def bpe(kind="GPT2Tokenizer", template=CHATML):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=448,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<over>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(CORPUS, trainer)
    model = json.loads(backend.to_str())["model"]
    return getattr(transformers, kind)(
        vocab=model["vocab"],
        merges=[tuple(pair) for pair in model["merges"]],
        eos_token="<|im_end|>",
        extra_special_tokens=["<|im_start|>", "<over>"],
        chat_template=template,
    )


def sentencepiece(folder, kind="LlamaTokenizer", template=INSTRUCT, **options):
    """Leaves its tokenizer.model in the folder."""
    from sentencepiece import SentencePieceTrainer

    written = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=written, vocab_size=448, model_type="bpe",
        byte_fallback=True, normalization_rule_name="identity", remove_extra_whitespaces=False,
        num_threads=1, minloglevel=2, **options,
    )  # fmt: skip
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.model").write_bytes(written.getvalue())
    return getattr(transformers, kind).from_pretrained(
        folder, chat_template=template, add_bos_token=True
    )


def save_model(folder, family="llama", tokenizer=None, dtype=torch.bfloat16, **settings):
    tokenizer = tokenizer or bpe()
    sizes = {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "initializer_range": 0.1,
    }
    roles = {f"{r}_token_id": getattr(tokenizer, f"{r}_token_id") for r in ("bos", "eos", "pad")}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes | roles | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():  # Norms start as ones and biases as zeros, which would hide their loss.
        for vector in (each for each in model.parameters() if each.ndim == 1):
            vector.add_(0.1 * torch.randn_like(vector))
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_model_to_serve(folder, **settings):
    """It never says half a character, which the servers answer with an error."""
    tokenizer = bpe()
    tokenizer.pad_token = "<|endoftext|>"
    halves = [index for index in range(len(tokenizer)) if not tokenizer.decode([index]).isascii()]

    def mute(tensors):
        tensors["lm_head.weight"][halves] *= 0.01

    save_model(folder, tokenizer=tokenizer, **settings)
    tiny.edit_tensors(folder / "model.safetensors", mute)
    return folder


def release(checkpoint, output, types=("F16",), **recipe):
    recipe = {
        "name": "chat",
        "gguf": {"types": list(types)},
        "verify": {"behaviour": False},
    } | recipe
    return tiny.release(checkpoint, output, **recipe)


def checks(release):
    return {check.name: check for check in release.checks}


def in_a_fork(function, *arguments, without=(), meanwhile=lambda: None):
    """In place of run_isolated: a new process would spend seconds on importing torch."""

    def work():
        if function.__name__ == "convert":
            for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
                del sys.modules[name]
        try:
            writing.send((function(*arguments), None))
        except Exception as error:
            writing.send((None, error))

    reading, writing = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    writing.close()
    result, error = reading.recv()
    process.join()
    meanwhile()
    if error:
        raise error
    return result


def fork_workers(monkeypatch):
    """Puts `in_a_fork` in place of run_isolated, wherever the GGUF target calls that."""
    for module in (target, chat_kind, dry_run, ollama_answers, pictures, predictions):
        monkeypatch.setattr(module, "run_isolated", in_a_fork)


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextlib.contextmanager
def llama_server(*command, options="--no-warmup --fit off -c 512 -np 1"):
    """Yields the URL."""
    port = _free_port()
    options += f" --host 127.0.0.1 --port {port} --offline -t 1"
    with (
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client,
        servers.running_server([*command, *options.split()], os.environ, client, "/health"),
    ):
        yield f"http://127.0.0.1:{port}"


@contextlib.contextmanager
def ollama_server(home):
    """Yields the URL, and a function that runs a command line against it."""
    address = f"127.0.0.1:{_free_port()}"
    home.mkdir(exist_ok=True)
    settings = {"HOME": str(home), "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
    environment = {k: v for k, v in os.environ.items() if not k.startswith("OLLAMA_")} | settings

    def run(*command):
        subprocess.run(command, env=environment, check=True, capture_output=True)

    with (
        httpx.Client(base_url=f"http://{address}", trust_env=False) as client,
        servers.running_server([ollama(), "serve"], environment, client, "/api/version"),
    ):
        yield f"http://{address}", run


@contextlib.contextmanager
def relay(url, edit):
    """A server in front of ours. `edit` takes a request and its answer, and may change that."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            theirs = httpx.request(
                self.command, url + self.path, content=body, trust_env=False, timeout=300
            )
            answer = theirs.json()
            self.send_response(edit(self, answer) or theirs.status_code)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def without_odds(request, answer):
    for choice in answer.get("choices", ()):
        choice.pop("logprobs", None)


def verify(release, url, *options):
    """The exit status, and the status of each finding."""
    place = getattr(release, "path", release)
    arguments = ["verify", str(place), "--server", url, "--json", *options]
    result = CliRunner().invoke(commands, arguments)
    assert result.stdout, repr(result.exception)
    found = [
        each for each in json.loads(result.stdout)["checks"] if each["name"].startswith("server")
    ]
    print(*found, sep="\n")
    statuses = {each["name"].removeprefix("server "): each["status"] for each in found}
    return result.exception.exit_status if result.exception else 0, statuses
