"""A language model as a policy, through an OpenAI-compatible endpoint that the user names."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from ...storage.errors import UsageError
from .guard import Choices
from .rules import PolicyFailed, PolicyUnavailable, View

KEY_VARIABLE = "CTPREP_LLM_KEY"
TIMEOUT_SECONDS = 120
RETRIES = 4
_CONNECT_SECONDS = 10
_ERROR_CHARACTERS = 300
_ANSWER_CHARACTERS = 8192
"""The answer is looked for in this much of the end of a reply."""
_END_OF_THOUGHTS = re.compile(r"[<\[]/(?:think|thinking|thought|reasoning)[>\]]", re.IGNORECASE)
_START_OF_THOUGHTS = re.compile(r"\s*[<\[](?:think|thinking|thought|reasoning)[>\]]", re.IGNORECASE)

_BRIEF = """You choose how CT scans are prepared for training a segmentation network.
You get facts and, for each question, a list of options. Reply with one JSON object. Its keys are the questions, each \
with one option, then "confidence" (low, medium or high) and "rationale" (one sentence)."""
_MEANINGS = {
    "geometry": "fixed is 1.5 mm; planner_isotropic follows the training scans' median spacing.",
    "intensity": "global_zscore standardises clipped HU; hu leaves them; the others are windows for what they name.",
    "series": "Each is one CT series of a study. Rank 1 is best by the usual rules; same_as marks identical ones.",
}


@dataclass(frozen=True)
class LanguageModel:
    """Asks `model` at `url`, the address that `/chat/completions` is appended to."""

    url: str
    model: str

    @staticmethod
    def at(url: str | None, model: str | None) -> "LanguageModel":
        """Check the user's --llm-url and --llm-model."""
        if not (url and model):
            raise UsageError("--policy llm needs --llm-url and --llm-model. There is no default host.")
        try:
            parts = urlsplit(url.strip())
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username
        except ValueError:
            parts, is_valid = urlsplit(""), False
        if not is_valid:
            raise UsageError(f"Write --llm-url like http://localhost:8080/v1, and put any key in {KEY_VARIABLE}.")
        path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        return LanguageModel(parts._replace(path=path, fragment="").geturl(), model)

    @property
    def name(self) -> str:
        return f"llm:{self.model}"

    def choose(self, view: View, choices: Choices, feedback: str | None) -> object:
        """The model's answer, or None if its reply holds none, which the guard finds malformed."""
        question = {"facts": view, "options": choices} | ({"your_last_answer_failed_by": feedback} if feedback else {})
        brief = "\n".join([_BRIEF, *(f"{name}: {_MEANINGS[name]}" for name in choices if name in _MEANINGS)])
        messages = [{"role": "system", "content": brief}, {"role": "user", "content": json.dumps(question)}]
        return self.complete(messages, _response_format(choices), {*choices, "quarantine"})

    def complete(self, messages: list[Any], response_format: dict[str, Any], keys: set[str]) -> dict[str, Any] | None:
        """The JSON object in the model's reply that has any of `keys`, or None if there is none."""
        reply = self._post(messages, {"temperature": 0, "response_format": response_format})
        try:
            (completion, *_) = json.loads(reply)["choices"]
            content, was_cut = completion["message"].get("content"), completion.get("finish_reason") == "length"
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise PolicyFailed(f"the endpoint sent no chat completion ({self._quote(reply)})") from None
        if was_cut:
            raise PolicyFailed("the model reached the endpoint's limit on tokens before it answered")
        return _answer_in(content, keys)

    def _post(self, messages: list[Any], optional: dict[str, Any]) -> str:
        """The body of the reply. Each `optional` parameter that the endpoint refuses by name is left out.

        No limit on tokens is sent: endpoints disagree on its name, and a model's thoughts count towards it.
        """
        import openai

        address, hooks = urlsplit(self.url), {"request": [partial(_set_headers, _key())]}
        with openai.OpenAI(
            base_url=address._replace(query="").geturl(),
            default_query=dict(parse_qsl(address.query)),
            api_key="unused",
            timeout=openai.Timeout(TIMEOUT_SECONDS, connect=_CONNECT_SECONDS),
            max_retries=RETRIES,
            http_client=openai.DefaultHttpxClient(follow_redirects=False, event_hooks=hooks),
        ) as client:
            while True:
                try:
                    body = {"model": self.model, "messages": messages, **optional}
                    return client.post("/chat/completions", body=body, cast_to=str)
                except openai.APIConnectionError as error:
                    cause = self._quote(str(error.__cause__ or "") or error.message)
                    raise PolicyUnavailable(f"the endpoint did not answer ({cause})") from None
                except openai.APIStatusError as error:
                    status, text = error.status_code, error.response.text
                    kept = {name: value for name, value in optional.items() if name not in text.casefold()}
                    if status not in (400, 422) or kept == optional:
                        failure = PolicyUnavailable if status == 429 or status >= 500 else PolicyFailed
                        raise failure(f"the endpoint answered with HTTP {status} ({self._quote(text)})") from None
                    optional = kept

    def _quote(self, text: str) -> str:
        """An error's text on one line. It is stored with the results, so the key and the address are taken out."""
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            text = str(json.loads(text)["error"]["message"])
        address = urlsplit(self.url)
        for secret in filter(None, (_key(), address.query, address.hostname)):
            text = text.replace(secret, "...")
        line = " ".join(text[: 10 * _ERROR_CHARACTERS].split())
        return "".join(filter(str.isprintable, line))[:_ERROR_CHARACTERS] or "no text"


def _key() -> str:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise PolicyFailed(f"{KEY_VARIABLE} holds a line break or another character that no key has")
    return key


def _set_headers(key: str, request: Any) -> None:
    """Replace all of a request's headers. The client fills some from OPENAI_* variables, which are for another host."""
    request.headers.clear()
    request.headers.update({"Host": request.url.netloc.decode(), "User-Agent": "ctprep", "Accept": "application/json"})
    request.headers.update({"Content-Type": "application/json", "Content-Length": str(len(request.content))})
    if key:
        request.headers["Authorization"] = f"Bearer {key}"


def _response_format(choices: Choices) -> dict[str, Any]:
    """A JSON schema that admits only the offered options."""
    fields: dict[str, Any] = {name: {"type": "string", "enum": list(options)} for name, options in choices.items()}
    fields["confidence"] = {"type": "string", "enum": ["low", "medium", "high"]}
    fields["rationale"] = {"type": "string", "maxLength": 200}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    return {"type": "json_schema", "json_schema": {"name": "choice", "strict": True, "schema": schema}}


def _answer_in(content: object, keys: set[str]) -> dict[str, Any] | None:
    """The last JSON object that has any of `keys`. Drafts among the model's thoughts do not count."""
    if isinstance(content, list):  # typed parts, of which thoughts are one type
        content = "".join(str(p.get("text")) for p in content if isinstance(p, dict) and p.get("type") == "text")
    if not isinstance(content, str):
        return None
    text = _END_OF_THOUGHTS.split(content)[-1]
    if _START_OF_THOUGHTS.match(text):
        return None
    text = text[-_ANSWER_CHARACTERS:]
    for brace in reversed(list(re.finditer("{", text))):
        with suppress(ValueError, RecursionError):
            found = json.JSONDecoder().raw_decode(text, brace.start())[0]
            if found.keys() & keys:
                return found
    return None
