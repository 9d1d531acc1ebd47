"""A stand-in for vLLM and SGLang around a real `transformers` model, to rehearse a served teacher without a GPU.

    python -m nemo_distill.verify.server hf://HuggingFaceTB/SmolLM2-360M-Instruct [--port 8000] [--max-logprobs 20]

It answers on this machine alone, and only what nemo-distill asks. Requests, replies and refusals have the forms of
vLLM 0.36 (`/v1/completions`) and SGLang 1.0 (`/generate`), as their sources give them. It scores one prompt at a time.
"""

import argparse
import collections
import contextlib
import dataclasses
import json
import threading
import time
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import torch
import transformers

from nemo_distill.hub import HUB, local_folder

Body = dict[str, Any]


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        self.status, self.body = status, {"error": {"message": message, "code": status}}


@dataclasses.dataclass
class StandIn:
    folder: Path
    name: str = "teacher"
    max_logprobs: int = 20
    length: int = 2048
    key: str | None = None
    before: Callable[[str, Body], None] = lambda path, body: None
    """Sees each request first. It may wait, or raise a `Refusal`, or a `ConnectionError` to hang up."""
    asked: collections.Counter[tuple[int, ...]] = dataclasses.field(default_factory=collections.Counter)
    """How often each prompt was scored."""

    def __post_init__(self) -> None:
        self._model = transformers.AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.float32).eval()
        self._tokenizer, self._turn = transformers.AutoTokenizer.from_pretrained(self.folder), threading.Lock()

    @torch.no_grad()
    def _scores(self, prompt: list[int], k: int) -> Iterator[tuple[int, float, int, list[tuple[int, float]]]]:
        """For each token but the first: its id, log-probability and rank, and the k likeliest."""
        self.asked[tuple(prompt)] += 1
        with self._turn:
            logs = self._model(torch.tensor([prompt])).logits[0, :-1].log_softmax(1)
        own, top = logs.gather(1, torch.tensor(prompt[1:])[:, None]), logs.topk(k)
        likeliest = (
            list(zip(*pair, strict=True)) for pair in zip(top.indices.tolist(), top.values.tolist(), strict=True)
        )
        return zip(prompt[1:], own[:, 0].tolist(), (logs >= own).sum(1).tolist(), likeliest, strict=True)

    @torch.no_grad()
    def _answer(self, prompt: list[int], limit: int, settings: Body, seed: int) -> list[int]:
        heat, ends = (
            settings.get("temperature", 1.0),
            [self._tokenizer.eos_token_id, *settings.get("stop_token_ids", ())],
        )
        drawing = (
            {"do_sample": True, "temperature": heat, "top_p": settings.get("top_p", 1.0), "top_k": 0} if heat else {}
        )
        config = transformers.GenerationConfig(max_new_tokens=limit, eos_token_id=ends, pad_token_id=0, **drawing)
        with self._turn, torch.random.fork_rng():
            torch.manual_seed(seed)
            ids = torch.tensor([prompt])
            written = self._model.generate(ids, config, attention_mask=torch.ones_like(ids), use_model_defaults=False)
        return list(written[0, len(prompt) :].tolist())

    def _completions(self, body: Body) -> Body:
        prompt, k, limit = body["prompt"], body.get("prompt_logprobs"), body.get("max_tokens", 16)
        if body.get("model") not in (None, self.name):
            raise Refusal(404, f"There is no model `{body['model']}`.")
        if k and k > self.max_logprobs:
            raise Refusal(400, f"{k} prompt logprobs are more than the {self.max_logprobs} that are allowed")
        if len(prompt) >= self.length:
            raise Refusal(400, f"{len(prompt)} tokens and one more do not fit a context of {self.length}")
        if k is None:
            tokens = self._answer(prompt, min(limit, self.length - len(prompt)), body, body.get("seed", 0))
            choice = {"text": self._tokenizer.decode(tokens), "token_ids": body.get("return_token_ids") and tokens}
            return {"model": self.name, "choices": [choice]}
        positions: list[Body | None] = [None]
        for token, own, rank, top in self._scores(prompt, k):
            # The prompt's own token comes first, and so a position has k or k + 1 entries.
            entries = [(token, own, rank), *((number, value, place + 1) for place, (number, value) in enumerate(top))]
            positions.append(
                {
                    str(n): {"logprob": max(value, -9999.0), "rank": r, "decoded_token": self._text(n)}
                    for n, value, r in entries
                }
            )
        return {"model": self.name, "choices": [{"text": "", "prompt_logprobs": positions}]}

    def _text(self, token: int) -> str:
        return str(self._tokenizer.backend_tokenizer.decode([token], skip_special_tokens=False))

    def _generate(self, body: Body) -> Body:
        prompt, settings = body["input_ids"], body["sampling_params"]
        if len(prompt) > self.length - 7 or len(prompt) + settings["max_new_tokens"] > self.length - 1:
            raise Refusal(400, f"{len(prompt)} tokens are too many for a context of {self.length}")
        if not body.get("return_logprob"):
            tokens = self._answer(prompt, settings["max_new_tokens"], settings, settings.get("sampling_seed", 0))
            return {"text": self._tokenizer.decode(tokens), "output_ids": tokens, "meta_info": {}}

        def entry(token: int, value: float | None) -> list[object]:
            return [value, token, self._text(token) if body.get("return_text_in_logprobs") else None]

        # Both lists start at the token `logprob_start_len`, which itself gets no value.
        scores = list(self._scores(prompt, body["top_logprobs_num"]))[(start := body["logprob_start_len"]) :]
        own = [entry(prompt[start], None), *(entry(token, value) for token, value, _, _ in scores)]
        tops = [None, *([entry(*pair) for pair in top] for *_, top in scores)]
        return {"text": "", "output_ids": [], "meta_info": {"input_token_logprobs": own, "input_top_logprobs": tops}}

    def reply(self, path: str, body: Body, authorization: str | None) -> Body:
        self.before(path, body)
        if self.key and authorization != f"Bearer {self.key}":
            raise Refusal(401, f"{authorization} is not the key")  # Some gateways repeat what they were given.
        if path == "/v1/models":
            return {"object": "list", "data": [{"id": self.name, "object": "model", "max_model_len": self.length}]}
        if path == "/tokenize":
            tokens = self._tokenizer(body["prompt"], add_special_tokens=body.get("add_special_tokens", True)).input_ids
            return {"tokens": tokens, "count": len(tokens), "max_model_len": self.length}
        if path not in ("/v1/completions", "/generate"):
            raise Refusal(404, "Not Found")
        return self._generate(body) if path == "/generate" else self._completions(body)

    def encoded_reply(self, path: str, body: bytes, authorization: str | None) -> tuple[int, bytes]:
        try:
            return 200, json.dumps(self.reply(path, json.loads(body or "{}"), authorization)).encode()
        except Refusal as refusal:
            return refusal.status, json.dumps(refusal.body).encode()

    @contextlib.contextmanager
    def serving(self, port: int = 0) -> Iterator[str]:
        """Gives its URL."""
        stand_in = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                with contextlib.suppress(ConnectionError):
                    status, content = stand_in.encoded_reply(self.path, body, self.headers.get("Authorization"))
                    self.send_response(status)
                    self.send_header("Content-Type", "application/json")
                    self.send_header("Content-Length", str(len(content)))
                    self.end_headers()
                    self.wfile.write(content)

            do_GET = do_POST

            def log_message(self, *_: Any) -> None:
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 256

        with Server(("127.0.0.1", port), Handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            try:
                yield f"http://127.0.0.1:{server.server_port}/v1"
            finally:
                server.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="A folder, or an hf:// name.")
    for option, default in (("port", 8000), ("max-logprobs", 20), ("max-model-len", 2048)):
        parser.add_argument(f"--{option}", type=int, default=default)
    given = parser.parse_args()
    folder, name = local_folder(given.model, "model", weights=True), given.model.removeprefix(HUB)
    with StandIn(folder, name, given.max_logprobs, given.max_model_len).serving(given.port) as url:
        print(f"Serving {name} at {url}; Ctrl-C ends it.", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                time.sleep(3600)
