"""Clients that stream from a port of the test machine, through the official library."""

import collections
import threading

import openai

TOKENS = 16


class StreamingClients:
    def __init__(self, machine, port, count, model, pause_s=0.5):
        self.answers, self.failures = collections.Counter(), []
        self._tunnel, self._model, self._pause_s = machine.tunnel(port), model, pause_s
        self._done = threading.Event()
        self._threads = [threading.Thread(target=self._run, daemon=True) for _ in range(count)]

    def __enter__(self):
        self._url = f"http://127.0.0.1:{self._tunnel.__enter__()}/v1"
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *error):
        self._done.set()
        for thread in self._threads:
            thread.join()
        self._tunnel.__exit__(*error)

    def _run(self):
        with openai.OpenAI(base_url=self._url, api_key="none", max_retries=0, timeout=600) as client:
            while not self._done.is_set():
                try:
                    self.answers[whole_stream(client, self._model, TOKENS)] += 1
                except Exception as error:
                    self.failures.append(repr(error))
                self._done.wait(self._pause_s)


def whole_stream(client, model, tokens):
    """The name of the model that gave every token."""
    # Letters only: llama-server breaks off at half a character, which a generated model may well give.
    extra = {"ignore_eos": True, "grammar": "root ::= [a-z]+"}
    chunks = list(
        client.completions.create(
            model=model,
            prompt="The",
            max_tokens=tokens,
            stream=True,
            stream_options={"include_usage": True},
            extra_body=extra,
        )
    )
    assert chunks[-1].usage.completion_tokens == tokens, "cut short"
    return chunks[-1].model
