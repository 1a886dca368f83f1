"""Language models and users' own policies: finding one by name, and keeping its answers."""

import json
import shutil
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...storage.errors import CaseError, UsageError
from ...storage.files import digest_json, read_json
from ..results_folder import ResultsFolder
from .guard import Choices
from .language_model import LanguageModel
from .plugins import load
from .rules import POLICIES, Policy, PolicyFailed, PolicyUnavailable, View

_ANSWERS = Path("decisions")
_FAILURES = _ANSWERS / "failed"


def find_policy(given: str | Policy, llm_url: str | None = None, llm_model: str | None = None) -> Policy:
    """The policy that `given` names: built-in rules, `llm`, `module:name`, or the user's own object or class."""
    word = given.strip().casefold() if isinstance(given, str) else None
    if word == "llm":
        return LanguageModel.at(llm_url, llm_model)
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
    """Wraps a language model or a user's policy, so that each question is asked once.

    An answer is kept for every later run. A failure is kept only until `forget_failures`, so that all steps of one run
    agree and the next run asks again.
    """

    policy: Policy
    results: ResultsFolder | None = None
    """Where answers and failures are kept. With None, nothing is."""

    @property
    def name(self) -> str:
        return self.policy.name

    def choose(self, view: View, choices: Choices, feedback: str | None) -> object:
        if all(len(options) == 1 for options in choices.values()):
            return {name: options[0] for name, options in choices.items()}
        question = json.loads(json.dumps([view, choices, feedback]))  # a copy, so the policy cannot change ours
        answer_file, failure_file = self._file(_ANSWERS, question), self._file(_FAILURES, view)
        outage_file = self._file(_FAILURES, "unavailable")
        if "answer" in (reply := self._read(answer_file)):
            return reply["answer"]
        reply = self._read(failure_file) or self._read(outage_file) or self._ask(question, outage_file)
        self._write(answer_file if "answer" in reply else failure_file, reply)
        if "failure" in reply:
            remedy = "Run the command again once the policy works, or use another --policy."
            raise CaseError("policy", reply["failure"], remedy, "policy_failure")
        return reply["answer"]

    def has_failed(self, view: View) -> bool:
        """Whether the policy failed to answer a question about `view` in this run."""
        return bool(self._read(self._file(_FAILURES, view)))

    def _ask(self, question: list[Any], outage_file: Path) -> dict[str, Any]:
        try:
            return json.loads(json.dumps({"answer": self.policy.choose(*question)}, default=str))
        except PolicyFailed as error:
            if isinstance(error, PolicyUnavailable):  # or every study would wait through the retries in turn
                self._write(outage_file, {"failure": str(error)})
            return {"failure": str(error)}
        except Exception as error:
            return {"failure": f"it raised {type(error).__name__}: {error}"[:300]}

    def _file(self, folder: Path, subject: object) -> Path:
        return folder / digest_json([self.name, getattr(self.policy, "url", ""), subject])

    def _read(self, file: Path) -> dict[str, Any]:
        if self.results is not None:
            with suppress(OSError, ValueError):
                return read_json(self.results.cache / file)
        return {}

    def _write(self, file: Path, reply: dict[str, Any]) -> None:
        if self.results is not None:
            path, temporary = self.results.cache / file, self.results.scratch / uuid.uuid4().hex
            for folder in (path.parent, temporary.parent):
                folder.mkdir(parents=True, exist_ok=True)
            temporary.write_text(json.dumps(reply))
            temporary.replace(path)


def forget_failures(results: ResultsFolder) -> None:
    """Have policies asked again what they failed to answer. Call it when a run starts, not at its later steps."""
    shutil.rmtree(results.cache / _FAILURES, ignore_errors=True)


@dataclass(frozen=True)
class Absent:
    """Carries the name of the original's policy through a replay, which never asks it."""

    name: str

    def choose(self, view: View, choices: Choices, feedback: str | None) -> object:
        raise RuntimeError("a replay asks no policy")
