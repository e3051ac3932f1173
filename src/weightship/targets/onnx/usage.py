"""Writes the code on the card of `onnx/`, and runs it for the checks.

The code for a task defines a function from raw input to final answer, and ends with an example
that sets `answer`. The checks call that function, so the card cannot differ from what is proven.
A value from the model's files enters the code only as a literal, through `repr`.
"""

import ast
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from weightship.checkpoints.files.known_names import CARD
from weightship.model.model import Json
from weightship.targets.onnx.runtime import GRAPH, import_onnxruntime

_SESSION = f"""import numpy as np
import onnxruntime
import transformers

folder = "."
session = onnxruntime.InferenceSession(f"{{folder}}/{GRAPH}")"""
_BATCH = 'padding=True, truncation=True, return_tensors="np"'
_QUERY = '"Why does bread rise?"'
_DOCUMENTS = '"Yeast gives off gas.", "The ferry leaves at nine."'

_PROMPT_LENGTH = """
    # The pooling leaves out the prompt's tokens.
    ids = tokenizer(prompt)["input_ids"]
    length = len(ids) - (ids[-1] in tokenizer.all_special_ids) if prompt else 0
    inputs["prompt_length"] = np.array([length], np.int64)"""
_ACTIVATIONS = {
    "none": "logits",
    "sigmoid": "np.exp(-np.logaddexp(0, -logits))",
    "softmax": "np.exp(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))",
}
_SCORE_A_CHAT = f"""messages = [
    {{"role": "user", "content": {_QUERY}}},
    {{"role": "assistant", "content": "Yeast gives off gas."}},
]
answer = classify(
    [tokenizer.apply_chat_template(messages, tokenize=False)], add_special_tokens=False
)"""
_SPANS = """
    for token, index in zip(found, indices):
        token["start"], token["end"] = inputs.token_to_chars(index)
        if token["word"] == tokenizer.unk_token:
            token["word"] = text[token["start"] : token["end"]]"""

_GENAI = """import json

import numpy as np
import onnxruntime_genai as genai{imports}

folder = "."
model = genai.Model(folder)
tokenizer = {tokenizer}"""
_CHAT_BY_GENAI = """def encode(messages, tools=None, **variables):
    tokenizer.update_options(chat_template_kwargs=json.dumps(variables))
    options = {"tools": json.dumps(tools)} if tools else {}
    return tokenizer.encode(tokenizer.apply_chat_template(json.dumps(messages), **options))"""
_CHAT_BY_TRANSFORMERS = """def encode(messages, tools=None, **variables):
    return tokenizer.apply_chat_template(
        messages, tools=tools, add_generation_prompt=True, **variables
    )["input_ids"]"""
_TEXT_BY_GENAI = """def encode(text):
    tokenizer.update_options(add_special_tokens="true")
    return tokenizer.encode(text)"""
_TEXT_BY_TRANSFORMERS = """def encode(text):
    return tokenizer.encode(text)"""
_BY_GENAI = {True: _CHAT_BY_GENAI, False: _TEXT_BY_GENAI}
_BY_TRANSFORMERS = {True: _CHAT_BY_TRANSFORMERS, False: _TEXT_BY_TRANSFORMERS}
_GENERATE = """def generate(ids, max_new_tokens=64):
    options = genai.GeneratorParams(model)
    options.set_search_options(max_length=min(len(ids) + max_new_tokens, {context}))
    generator = genai.Generator(model, options)
    generator.append_tokens(np.array(ids, np.int32))
    while not generator.is_done():
        generator.generate_next_token()
    return tokenizer.decode(generator.get_sequence(0)[len(ids) :]{decoding})"""


@dataclass(frozen=True)
class Prompting:
    """How sentence-transformers turns an embedder's or a reranker's input into token ids.

    Attributes:
        prompts: The texts that may go before an input, by name.
        default: The name of the prompt that is used unless another is asked for.
        chat_format: "flat" or "structured" if the input goes through the chat template, as messages
            whose content is a text or a list of parts.
        variables: What else `apply_chat_template` is given.
        skips_prompt: Whether the pooling leaves out the prompt's tokens.
    """

    prompts: Mapping[str, str]
    default: str | None
    chat_format: str | None
    variables: Json
    skips_prompt: bool


def for_embedder(prompting: Prompting, trusted: bool) -> str:
    """Returns code whose `embed(texts, prompt_name)` equals `SentenceTransformer.encode`."""
    steps = _tokenize(prompting, "prompt + text", '[message("user", text)]', "text in texts")
    query = ', "query"' * ("query" in prompting.prompts)
    return _program(
        _prompted_setup(prompting, trusted),
        f"""def embed(texts, prompt_name={prompting.default!r}):
    {steps}{_PROMPT_LENGTH * prompting.skips_prompt}
    return session.run(["sentence_embedding"], dict(inputs))[0]""",
        f"answer = embed([{_QUERY}]{query})",
    )


def for_reranker(prompting: Prompting, trusted: bool) -> str:
    """Returns code whose `score(pairs)` equals `CrossEncoder.predict`."""
    chat = '[message("query", query), message("document", text)]'
    steps = _tokenize(prompting, "(prompt + query, text)", chat, "query, text in pairs")
    return _program(
        _prompted_setup(prompting, trusted),
        f"""def score(pairs, prompt_name={prompting.default!r}):
    {steps}
    return session.run(["scores"], dict(inputs))[0]""",
        f"answer = score([({_QUERY}, text) for text in ({_DOCUMENTS})])",
    )


def for_text_classifier(activation: str, scores_chats: bool, trusted: bool) -> str:
    """Returns code whose `classify(texts)` gives each text's or pair's labels, best first.

    `activation` is "softmax", "sigmoid" or "none". The example is a chat if `scores_chats`.
    """
    return _program(
        _labelled_setup("tokenizer", "AutoTokenizer", trusted),
        f"""def classify(texts, **options):
    inputs = tokenizer(texts, {_BATCH}, **options)
    {_ranked_labels(activation)}""",
        _SCORE_A_CHAT if scores_chats else f"answer = classify([{_QUERY}])",
    )


def for_image_classifier(activation: str, trusted: bool) -> str:
    """Returns code whose `classify(picture)` gives the labels, scored after `activation`."""
    return _program(
        _labelled_setup("processor", "AutoImageProcessor", trusted),
        f"""def classify(picture):
    inputs = processor(transformers.image_utils.load_image(picture), return_tensors="np")
    {_ranked_labels(activation)}[0]""",
        'answer = classify("photo.jpg")[:5]',
    )


def for_token_classifier(has_spans: bool, trusted: bool) -> str:
    """Returns code whose `label(text)` labels each token, with its place if `has_spans`."""
    return _program(
        _labelled_setup("tokenizer", "AutoTokenizer", trusted),
        f"""def label(text):
    inputs = tokenizer(text, truncation=True, return_special_tokens_mask=True, return_tensors="np")
    indices = np.flatnonzero(inputs.pop("special_tokens_mask")[0] == 0).tolist()
    words = tokenizer.convert_ids_to_tokens(inputs["input_ids"][0].tolist())
    logits = session.run(["logits"], dict(inputs))[0][0]
    scores = {_ACTIVATIONS["softmax"]}
    found = [
        {{"word": words[i], "entity": labels[scores[i].argmax()], "score": scores[i].max()}}
        for i in indices
    ]{_SPANS * has_spans}
    return found""",
        'answer = label("Anna left Zürich for São Paulo.")',
    )


def for_speech_recogniser(trusted: bool) -> str:
    """Returns code whose `transcribe(sound)` gives a CTC model's text, by way of `listen`."""
    extractor = _load("extractor", "AutoFeatureExtractor", trusted)
    return _program(
        f"{_SESSION}\n{extractor}\n{_load('tokenizer', 'AutoTokenizer', trusted)}",
        """def listen(sound):
    inputs = extractor(sound, sampling_rate=extractor.sampling_rate, return_tensors="np")
    return session.run(["logits"], dict(inputs))[0][0]""",
        """def transcribe(sound):
    return tokenizer.decode(listen(sound).argmax(axis=-1))""",
        "answer = transcribe(sound)  # One channel of floats, at extractor.sampling_rate.",
    )


def for_unknown_task(input_names: list[str]) -> str:
    """Returns code that runs the graph on arrays, for a model of no known task."""
    return (
        f'import onnxruntime\n\nsession = onnxruntime.InferenceSession("{GRAPH}")\n'
        f"outputs = session.run(None, inputs)  # NumPy arrays named {', '.join(input_names)}."
    )


def for_decoder(*, is_chat: bool, by_genai: bool, context: int, trusted: bool) -> str:
    """Returns code whose `generate(encode(...))` replies to a chat, or continues a text.

    Args:
        by_genai: Whether onnxruntime-genai's own tokenizer makes the prompt, and not transformers'.
        context: The most tokens that the model takes.
    """
    loaded = _load("tokenizer", "AutoTokenizer", trusted).partition(" = ")[2]
    setup = _GENAI.format(
        imports="" if by_genai else "\nimport transformers",
        tokenizer="genai.Tokenizer(model)" if by_genai else loaded,
    )
    request = f'[{{"role": "user", "content": {_QUERY}}}]' if is_chat else '"Bread rises because"'
    return _program(
        setup if is_chat and by_genai else setup.removeprefix("import json\n\n"),
        (_BY_GENAI if by_genai else _BY_TRANSFORMERS)[is_chat],
        _GENERATE.format(
            context=int(context), decoding="" if by_genai else ", skip_special_tokens=True"
        ),
        f"answer = generate(encode({request}))",
    )


def encoder_of(tokenizer: Any, *, is_chat: bool) -> Callable[..., Any]:
    """Returns the `encode` of a decoder's card, around a tokenizer of onnxruntime-genai."""
    names = {"json": json, "tokenizer": tokenizer}
    exec(_BY_GENAI[is_chat], names)
    return names["encode"]


def load_card(folder: Path) -> dict[str, Any]:
    """Runs the code on the card in `folder`, but for its example, and returns what it defines.

    Call it in a worker process, and only on a folder that this run has written.
    """
    block = re.search(r"(?ms)^(`{3,})python\n(.*?)^\1$", (folder / CARD).read_text("utf-8"))
    assert block
    program = ast.parse(block[2])
    program.body = [each for each in program.body if not _assigns(each, "folder", "answer")]
    import_onnxruntime()
    names: dict[str, Any] = {"folder": str(folder)}
    exec(compile(program, CARD, "exec"), names)
    return names


def _assigns(statement: ast.stmt, *names: str) -> bool:
    """Tells whether a statement is an assignment to one of these variables."""
    return isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) in names


def _program(*parts: str) -> str:
    """Joins top-level parts of a program."""
    return "\n\n\n".join(parts)


def _load(variable: str, loader: str, trusted: bool) -> str:
    """Returns a statement that loads part of the folder with an auto class of transformers."""
    options = ", trust_remote_code=True" * trusted
    return f"{variable} = transformers.{loader}.from_pretrained(folder{options})"


def _labelled_setup(variable: str, loader: str, trusted: bool) -> str:
    """Returns the code that loads a classifier's graph, its preprocessor and its labels."""
    labels = _load("labels", "AutoConfig", trusted)
    return f"{_SESSION}\n{_load(variable, loader, trusted)}\n{labels}.id2label"


def _ranked_labels(activation: str) -> str:
    """Returns the end of a function that runs a classifier's graph on `inputs`."""
    return f"""logits = session.run(["logits"], dict(inputs))[0]
    scores = {_ACTIVATIONS[activation]}
    return [
        [{{"label": labels[i], "score": float(row[i])}} for i in np.argsort(-row)] for row in scores
    ]"""


def _prompted_setup(prompting: Prompting, trusted: bool) -> str:
    """Returns the code that loads an embedder's or a reranker's graph, tokenizer and prompts."""
    session = _SESSION if prompting.skips_prompt else _SESSION.removeprefix("import numpy as np\n")
    tokenizer = _load("tokenizer", "AutoTokenizer", trusted)
    setup = f"{session}\n{tokenizer}\nprompts = {dict(prompting.prompts)!r}"
    if prompting.chat_format is None:
        return setup
    content = "text" if prompting.chat_format == "flat" else '[{"type": "text", "text": text}]'
    message = f'def message(role, text):\n    return {{"role": role, "content": {content}}}'
    return _program(setup, message)


def _tokenize(prompting: Prompting, as_text: str, as_chat: str, loop: str) -> str:
    """Returns the start of a function that makes `inputs` from a batch, with the named prompt.

    `as_text` and `as_chat` are expressions for one member of the batch, over which `loop` goes.
    """
    prompt = 'prompt = prompts[prompt_name] if prompt_name else ""'
    if prompting.chat_format is None:
        return f"""{prompt}
    batch = [{as_text} for {loop}]
    inputs = tokenizer(batch, {_BATCH})"""
    variables = f", **{prompting.variables!r}" if prompting.variables else ""
    return f"""{prompt}
    system = [message("system", prompt)] if prompt else []
    batch = [system + {as_chat} for {loop}]
    inputs = tokenizer.apply_chat_template(
        batch, {_BATCH}{variables}
    )"""
