"""Policies other than our rules: finding them, containing their failures, and freezing their answers."""

import json
import uuid
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from ...storage.errors import CaseError, UsageError
from ...storage.files import digest_json, read_json
from ..results_folder import ResultsFolder
from .guard import Choices
from .plugins import load
from .rules import POLICIES, Policy, PolicyFailed, View


def find_policy(given: str | Policy, llm_url: str | None = None, llm_model: str | None = None) -> Policy:
    """One of ours by name, the language model, `module:name`, or the user's own object."""
    word = given.strip().casefold() if isinstance(given, str) else None
    if word == "llm":
        return import_module(".language_model", __package__).LanguageModel.at(llm_url, llm_model)
    if llm_url or llm_model:
        raise UsageError("--llm-url and --llm-model go with --policy llm. Add that, or drop them.")
    if word in POLICIES:
        return POLICIES[word]
    found: Any = given
    if isinstance(given, type) or (word and ":" in word):
        found = load("policy", given)
    if not (isinstance(name := getattr(found, "name", None), str) and hasattr(found, "choose")) or name in POLICIES:
        ours = ", ".join([*POLICIES, "llm"])
        raise UsageError(f"{given!r} is not a valid policy. Choose {ours}, or one with a name of its own and choose().")
    return found


@dataclass(frozen=True)
class CustomPolicy:
    """Each question is put once. Its answer or failure is kept, so that every step and every rerun sees the same."""

    policy: Policy
    workspace: ResultsFolder | None = None

    @property
    def name(self) -> str:
        return self.policy.name

    def choose(self, view: View, choices: Choices, feedback: str | None) -> object:
        if all(len(options) == 1 for options in choices.values()):
            return {name: options[0] for name, options in choices.items()}
        question = json.loads(json.dumps([view, choices, feedback]))  # a copy, which it cannot change ours through
        if self.workspace is None:
            return _opened(json.loads(self._ask(question)))
        path = self.workspace.cache / "decisions" / digest_json([self.name, getattr(self.policy, "url", ""), question])
        with suppress(OSError, ValueError):
            return _opened(read_json(path))
        reply, temporary = self._ask(question), self.workspace.scratch / uuid.uuid4().hex
        for file in (path, temporary):
            file.parent.mkdir(parents=True, exist_ok=True)
        temporary.write_text(reply)
        temporary.replace(path)
        return _opened(json.loads(reply))

    def _ask(self, question: list[Any]) -> str:
        try:
            return json.dumps({"answer": self.policy.choose(*question)}, default=str)
        except Exception as error:
            cause = str(error) if isinstance(error, PolicyFailed) else f"it raised {type(error).__name__}"
            return json.dumps({"failure": cause})


def _opened(reply: dict[str, Any]) -> object:
    if "failure" in reply:
        raise CaseError("policy", reply["failure"], "Mend it, or use another --policy.", "policy_failure")
    return reply["answer"]


@dataclass(frozen=True)
class Absent:
    """Stands in a replay for the policy that made the original."""

    name: str

    def choose(self, view: View, choices: Choices, feedback: str | None) -> object:
        raise RuntimeError("a replay asks no policy")
