"""JSON over HTTP, with retries. The key is read from the environment here, and goes nowhere but into a header."""

import os
import time
import urllib.request
from collections.abc import Callable
from typing import Any

import httpx
import tenacity

from nemo_distill.errors import BadInput, DistillError, RunFailed, Stopped, printable
from nemo_distill.recipe.teacher import Teacher

_CONNECT_SECONDS = 10
_BACKOFF = tenacity.wait_exponential_jitter(initial=0.25, max=30, jitter=0.25)


class ServerError(DistillError):
    """A request got no usable reply."""


class Away(ServerError, Stopped):
    """The server may come back."""


class Refused(ServerError, RunFailed):
    """Asking again would not help."""

    status = 0


class _Busy(Exception):
    wait = 0.0
    """The seconds that the server asked for."""


def api_key(section: Teacher, key: str) -> str | None:
    if not (name := section.api_key_env):
        return None
    if not (secret := os.environ.get(name, "").strip()):
        raise BadInput(f"{key}.api_key_env: the environment variable {name} is not set; export the server's key in it")
    if not (secret.isascii() and secret.isprintable()):
        raise BadInput(f"{key}.api_key_env: {name} holds a character that no key has; export it again")
    return secret


class Connection:
    """Threads may share one. `key` is where the recipe has the teacher."""

    def __init__(self, section: Teacher, key: str, gives_up: Callable[[], bool] = lambda: False) -> None:
        """`gives_up` is asked while it waits for a retry."""
        self.section, self.key, self._gives_up, self._secret = section, key, gives_up, api_key(section, key)
        self.root = (section.url or "").rstrip("/").removesuffix("/completions").removesuffix("/v1")
        self.on_retry: Callable[[str], None] = lambda problem: None
        headers = {"Authorization": f"Bearer {self._secret}"} if self._secret else {}
        try:
            self._client = httpx.Client(headers=headers, limits=httpx.Limits(max_connections=None))
        except (ImportError, ValueError, httpx.InvalidURL) as error:
            raise BadInput(
                f"{key}.url: HTTP_PROXY, HTTPS_PROXY, ALL_PROXY or NO_PROXY cannot be used ({type(error).__name__}); "
                "to reach the server directly, export NO_PROXY='*'"
            ) from None

    def quoted(self, text: str) -> str:
        """What the server said, for a message. Some repeat the key."""
        text = text.replace(self._secret, "[key]") if self._secret else text
        return printable(" ".join(text.split())[:400])

    def refusal(self, problem: str, status: int = 0) -> Refused:
        error = Refused(f"{self.key}.url: {self.root} {problem}")
        error.status = status
        return error

    def _complaint(self, response: httpx.Response) -> str:
        try:
            said = response.json()
            said = said.get("error", said)
            said = said["message"] if isinstance(said, dict) else said
        except (ValueError, AttributeError, KeyError):
            said = response.text
        return f"{response.status_code} ({self.quoted(str(said)) or response.reason_phrase})"

    def _attempt(self, path: str, body: Any, until: float) -> Any:
        left = max(until - time.monotonic(), 1.0)
        timeout = httpx.Timeout(left, connect=min(left, _CONNECT_SECONDS))
        try:
            response = self._client.request(
                "GET" if body is None else "POST", self.root + path, json=body, timeout=timeout
            )
        except httpx.RequestError as error:
            raise _Busy(f"{type(error).__name__}: {self.quoted(str(error))}") from None
        if (status := response.status_code) in (408, 429) or (status >= 500 and status != 501):
            busy, asked = _Busy(f"it answers {self._complaint(response)}"), response.headers.get("Retry-After", "")
            busy.wait = float(asked) if asked.isdecimal() else 0.0
            raise busy
        if status != 200:
            remedy = f"; name its key's variable in {self.key}.api_key_env" if status in (401, 403) else ""
            raise self.refusal(f"answers {path} with {self._complaint(response)}{remedy}", status)
        try:
            return response.json()
        except ValueError:
            raise self.refusal(f"answers {path} with something other than JSON; check the address") from None

    def _sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0 and not self._gives_up():
            time.sleep(min(left, 0.1))

    def ask(self, path: str, body: Any = None) -> Any:
        """A GET, or with a `body` a POST. Raises `Away` once the timeout has passed, and `Refused` at once."""
        started = time.monotonic()
        until = started + self.section.timeout_seconds

        def wait(state: Any) -> float:
            return float(min(max(_BACKOFF(state), state.outcome.exception().wait), max(until - time.monotonic(), 0)))

        def report(state: Any) -> None:
            self.on_retry(str(state.outcome.exception()))

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_Busy),
            stop=lambda _: time.monotonic() >= until or self._gives_up(),
            wait=wait,
            sleep=self._sleep,
            before_sleep=report,
            reraise=True,
        )
        try:
            return retrying(self._attempt, path, body, until)
        except _Busy as error:
            waited = time.monotonic() - started
            has_proxy = urllib.request.getproxies().keys() & {"all", self.root.partition(":")[0]}
            proxy = ". A proxy is set; if the server needs none, name it in NO_PROXY" if has_proxy else ""
            raise Away(f"{self.key}.url: {self.root} gave no answer in {waited:.0f} s ({error}){proxy}") from None
