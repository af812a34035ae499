"""Asks a running server whether it works."""

import json
from typing import Any

from hostagent.bench.endpoint import Endpoint, RequestFailed, metric
from hostagent.findings import Failure
from hostagent.revision import Revision
from hostagent.runtimes.base import ActivityMetrics

HEALTH_TIMEOUT_S = 3
# A first request may still compile kernels.
FIRST_TOKEN_TIMEOUT_S = 180
# llama-server answers 500 if its only token is half a character, so this invites an English word.
PROMPT = "The"


class Servers:
    def is_healthy(self, revision: Revision) -> bool:
        try:
            _request(revision, revision.health_path, timeout_s=HEALTH_TIMEOUT_S)
        except Failure:
            return False
        return True

    def is_answering(self, url: str) -> bool:
        """Where the health path isn't known: any answer will do, but 503 means that it still loads."""
        try:
            Endpoint(url).fetch("/health", timeout_s=HEALTH_TIMEOUT_S)
        except RequestFailed as failure:
            return failure.status not in (None, 503)
        return True

    def activity(
        self, revision: Revision, metrics: ActivityMetrics, api_key: str | None
    ) -> tuple[float, float]:
        """How many requests are running, and a sum that grows while they progress."""
        text = _request(revision, "/metrics", api_key, timeout_s=HEALTH_TIMEOUT_S).decode(errors="replace")
        return metric(text, metrics.running) or 0, sum(metric(text, name) or 0 for name in metrics.counters)

    def verify(self, revision: Revision, api_key: str | None) -> None:
        """A health check runs no inference, so a model server must also produce something."""
        if revision.probe == "health":
            _request(revision, revision.health_path, api_key)
            return
        try:
            model = json.loads(_request(revision, "/v1/models", api_key))["data"][0]["id"]
            if revision.probe == "embedding":
                answer = _request(revision, "/v1/embeddings", api_key, {"model": model, "input": PROMPT})
                produced = len(json.loads(answer)["data"][0]["embedding"])
            else:
                body = {
                    "model": model,
                    "prompt": PROMPT,
                    "max_tokens": 1,
                    "temperature": 0,
                    "ignore_eos": True,
                }
                answer = _request(revision, "/v1/completions", api_key, body)
                produced = int(json.loads(answer)["usage"]["completion_tokens"])
        except (ValueError, LookupError, TypeError) as error:
            raise _no_answer(revision, "its answer isn't in OpenAI's format") from error
        if produced < 1:
            raise _no_answer(revision, "it produced nothing")


def _request(
    revision: Revision,
    path: str,
    api_key: str | None = None,
    body: dict[str, Any] | None = None,
    timeout_s: float = FIRST_TOKEN_TIMEOUT_S,
) -> bytes:
    try:
        return Endpoint(revision.server_url, api_key).fetch(path, body, timeout_s)
    except RequestFailed as failure:
        raise _no_answer(revision, f"{path} failed: {failure.cause}") from failure


def _no_answer(revision: Revision, cause: str) -> Failure:
    fix = f"See `hostagent logs {revision.profile}`. If it isn't meant to generate, set `probe`."
    return Failure.of("no-answer", f"{revision.profile} started, but {cause}.", fix)
