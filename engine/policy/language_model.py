"""A language model as a policy, through an OpenAI-compatible endpoint that the user names."""

import json
import os
from dataclasses import dataclass
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from ...storage.errors import UsageError
from .guard import Choices
from .rules import PolicyFailed, View

KEY_VARIABLE = "CTPREP_LLM_KEY"
TIMEOUT_SECONDS = 120
_MAX_REPLY_BYTES = 2**20
_MAX_TOKENS = 1024

_BRIEF = """You choose how CT scans are prepared for training a segmentation network.
You get facts and, for each question, a list of options. Reply with one JSON object: an option for each question, \
your confidence, and a rationale of one sentence."""
_MEANINGS = {
    "geometry": "fixed is 1.5 mm; planner_isotropic follows the training scans' median spacing.",
    "intensity": "global_zscore standardises clipped HU; hu leaves them; the others are windows for what they name.",
    "series": "Each is one CT series of a study. Rank 1 is best by the usual rules; same_as marks identical ones.",
}


class _NoRedirects(HTTPRedirectHandler):
    """The view and the key go to the host that was named, and to no other."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


@dataclass(frozen=True)
class LanguageModel:
    url: str
    model: str

    @staticmethod
    def at(url: str | None, model: str | None) -> "LanguageModel":
        if not (url and model):
            raise UsageError("--policy llm needs --llm-url and --llm-model. There is no default host.")
        try:
            parts = urlsplit(url.strip())
        except ValueError:
            parts = urlsplit("")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
            raise UsageError(f"Write --llm-url like http://localhost:8080/v1, and put any key in {KEY_VARIABLE}.")
        path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        return LanguageModel(parts._replace(path=f"{path}/chat/completions").geturl(), model)

    @property
    def name(self) -> str:
        return f"llm:{self.model}"

    def choose(self, view: View, choices: Choices, feedback: str | None) -> object:
        key = os.environ.get(KEY_VARIABLE, "").strip()
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        request = Request(self.url, json.dumps(self._body(view, choices, feedback)).encode(), headers)
        try:
            with build_opener(_NoRedirects).open(request, timeout=TIMEOUT_SECONDS) as response:
                reply = response.read(_MAX_REPLY_BYTES)
        except HTTPError as error:
            raise PolicyFailed(f"the endpoint answered with HTTP status {error.code}") from None
        except OSError as error:
            cause = getattr(error, "reason", error)
            raise PolicyFailed(f"the endpoint did not answer ({getattr(cause, 'strerror', None) or cause})") from None
        try:
            text = json.loads(reply)["choices"][0]["message"]["content"]
            return json.loads(text[text.index("{") : text.rindex("}") + 1])
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return None  # which the guard finds malformed

    def _body(self, view: View, choices: Choices, feedback: str | None) -> dict[str, Any]:
        fields: dict[str, Any] = {name: {"type": "string", "enum": list(options)} for name, options in choices.items()}
        fields["confidence"] = {"type": "string", "enum": ["low", "medium", "high"]}
        fields["rationale"] = {"type": "string", "maxLength": 200}
        schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
        question = {"facts": view, "options": choices} | ({"your_last_answer_failed_by": feedback} if feedback else {})
        brief = "\n".join([_BRIEF, *(f"{name}: {_MEANINGS[name]}" for name in choices if name in _MEANINGS)])
        return {
            "model": self.model,
            "temperature": 0,
            "max_tokens": _MAX_TOKENS,
            "messages": [{"role": "system", "content": brief}, {"role": "user", "content": json.dumps(question)}],
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "choice", "strict": True, "schema": schema},
            },
        }
