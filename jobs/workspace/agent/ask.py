"""The agent's loop: a model chooses calls, the skills answer them, and ctprep words the answer."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from typing import Any

from ....engine.policy.language_model import LanguageModel
from ....engine.policy.rules import PolicyFailed, PolicyUnavailable
from ....storage.errors import UsageError
from ..skills.declaring import DECLINE
from ..skills.registry import Skills
from .aliases import Aliases
from .answers import Answer, Call, Part
from .calling import Ended, carry_out
from .narrowing import fitting
from .prompt import MOST_CALLS, REASONS, Message, compact, opening, response_format
from .wording import Line, lines

URL_VARIABLE, MODEL_VARIABLE = "CTPREP_LLM_URL", "CTPREP_LLM_MODEL"
MOST_ROUNDS = 6
LONGEST_QUESTION = 2000
_REMEMBERED = 3
"""How many earlier questions the model is given."""
_UNREADABLE = f'Reply with one JSON object, {{"calls":[...]}}, that has from 1 to {MOST_CALLS} calls.'
_UNFINISHED = "The model did not finish its answer. Ask in other words, or run a skill yourself."


class Agent:
    """Answers questions in words, [from the results of skills alone](skills.md#the-agent).

    Args:
        skills: What it may call.
        url: An OpenAI-compatible endpoint. By default `CTPREP_LLM_URL`. Any key goes in `CTPREP_LLM_KEY`.
        model: The model's name there. By default `CTPREP_LLM_MODEL`.
    """

    def __init__(self, skills: Skills, url: str | None = None, model: str | None = None) -> None:
        url, model = url or os.environ.get(URL_VARIABLE), model or os.environ.get(MODEL_VARIABLE)
        self._skills, self._model = skills, LanguageModel.at(url, model) if url and model else None

    @property
    def is_configured(self) -> bool:
        """Whether it has an endpoint and a model's name."""
        return self._model is not None

    def ask(
        self,
        question: str,
        case: str | None = None,
        history: Sequence[Mapping[str, str]] = (),
        on_call: Callable[[Call], object] | None = None,
    ) -> Answer:
        """Answer a question. UsageError says if there is no model, or if its endpoint fails.

        Args:
            question: Up to 2,000 characters.
            case: The name of the case that is open, if one is.
            history: The earlier "question" and "answer" texts, oldest first.
            on_call: Called with each call as it ends, in the thread that asked.
        """
        if not self._model:
            remedy = f"Give --llm-url and --llm-model, or set {URL_VARIABLE} and {MODEL_VARIABLE}."
            raise UsageError(f"No language model is set, and there is no default host. {remedy}")
        if not question.strip() or len(question) > LONGEST_QUESTION:
            raise UsageError(f"The question is empty or too long. Ask it in up to {LONGEST_QUESTION:,} characters.")
        skills, columns = self._skills.offered, self._skills.columns
        said, aliases = self._disguise(question, case, history[-_REMEMBERED:])
        messages = [*opening(skills, columns), {"role": "user", "content": said}]
        ended: list[Ended] = []
        tried: list[Any] = []
        for _ in range(MOST_ROUNDS):
            offered = skills if tried else fitting(skills, said)
            asked = _next_calls(self._model, messages, response_format(offered, columns, [*aliases.cases], said))
            reasons = [str(call.get("reason")) for call in asked if call.get("skill") == DECLINE]
            wanted = [call for call in asked if call.get("skill") != DECLINE]
            if wanted and not reasons and all(call in tried for call in wanted):
                break
            tried += wanted
            ended += (latest := self._run_at_once(wanted, aliases, question, on_call))
            if reasons:
                return _answer(ended, REASONS.get(reasons[0], REASONS["failed"]))
            if latest and all(each.shown for each in latest):
                return _answer(ended, "")
            feedback = [_feedback(each, aliases) for each in latest] or [{"error": _UNREADABLE}]
            messages.append({"role": "assistant", "content": compact({"calls": asked})})
            messages.append({"role": "user", "content": compact(feedback)})
            said += f" {compact(feedback)}"
        return _answer(ended, _UNFINISHED)

    def _disguise(self, question: str, case: str | None, history: Sequence[Mapping[str, str]]) -> tuple[str, Aliases]:
        """The question as the model gets it. Of earlier answers, it gets only which cases the last one named."""
        workspace = self._skills.workspace
        earlier = [str(turn.get("question", ""))[:LONGEST_QUESTION] for turn in history]
        cases = [] if (cohort := workspace.cohort) is None else [outcome.case for outcome in cohort.outcomes]
        aliases = Aliases(" ".join([question, *earlier]))
        opened = aliases.case(workspace.outcome(case).case) if case else ""
        for text in (question, *earlier):
            aliases.hide(text, cases)
        answered = aliases.hide(str(history[-1].get("answer", "")), cases) if history else ""
        classes = [*self._classes(aliases.cases.values())]
        context = [f"Earlier question: {aliases.hide(text, cases, classes)}" for text in earlier]
        if len(aliases.cases) > 1:
            named = [alias for alias in aliases.cases if alias in answered]
            context += [f"The last answer named {', '.join(named)}."] if named else []
            context += [f"The open case is {opened}."] if opened else []
        said = "\n".join([*context, aliases.hide(question.strip(), cases, classes)])
        said = said.encode(errors="replace").decode()  # a command line may hold bytes that are no text
        return said.replace(next(iter(aliases.cases)), "this case") if len(aliases.cases) == 1 else said, aliases

    def _classes(self, cases: Iterable[str]) -> Iterable[str]:
        for name in cases:
            with suppress(UsageError, OSError):
                yield from self._skills.workspace.case(name).classes.values()

    def _run_at_once(
        self, asked: list[dict[str, Any]], aliases: Aliases, question: str, on_call: Callable[[Call], object] | None
    ) -> list[Ended]:
        with ThreadPoolExecutor(MOST_CALLS) as pool:
            futures = [pool.submit(carry_out, self._skills, call, aliases, question) for call in asked]
            for future in as_completed(futures) if on_call else ():
                on_call(future.result().call)  # type: ignore
        return [future.result() for future in futures]


def _next_calls(model: LanguageModel, messages: list[Message], schema: dict[str, Any]) -> list[dict[str, Any]]:
    """Empty if the reply is unreadable."""
    try:
        calls = (model.complete(messages, schema, {"calls"}) or {}).get("calls")
    except (PolicyFailed, PolicyUnavailable) as error:
        raise UsageError(f"The model gave no reply: {error}. Check its address, its name and its key.") from None
    is_readable = isinstance(calls, list) and len(calls) <= MOST_CALLS and all(isinstance(c, dict) for c in calls)
    return list({compact(call): call for call in calls or ()}.values()) if is_readable else []


def _feedback(ended: Ended, aliases: Aliases) -> Any:
    if not (ended.result and ended.skill):
        return {"error": aliases.hide(ended.for_model, (), [*aliases.names.values()])}
    return "shown" if ended.shown else aliases.view(ended.result.data, ended.skill.result_schema)


def _answer(ended: list[Ended], ending: str) -> Answer:
    """What was shown, then what could not be had. `ending` is left out if an error already says why."""
    found: list[Line] = []
    for each in ended:
        if each.result and each.skill and each.shown:
            found += lines(each.result, each.skill.result_schema, each.shown)
    errors = list(dict.fromkeys(each.for_user for each in ended if each.for_user))
    warnings = [line for line in found if line[0].text == "Check: "]
    found = [line for line in found if line not in warnings]
    found += {"".join(part.text for part in line): line for line in warnings}.values()
    found += ([Part(text=text)] for text in errors or filter(None, [ending]))
    parts = [part for line in found for part in (*line, Part(text="\n"))][:-1]
    return Answer(text="".join(part.text for part in parts), parts=parts, calls=[each.call for each in ended])
