"""A profile's `draft` as vLLM's `--speculative-config`, and back."""

import json
from typing import Any

from hostagent.config.profile import Draft
from hostagent.findings import Invalid
from hostagent.runtimes.base import Surroundings
from hostagent.runtimes.flags import Flags

FLAGS = ("--speculative-config", "-sc")
METHODS = ("model", "auto", "eagle", "eagle3", "mtp", "ngram", "suffix", "dflash", "dspark", "ngram_gpu")
# A key of `draft`, and vLLM's name for it.
_SETTINGS = {
    "tokens": "num_speculative_tokens",
    "quantization": "quantization",
    "lookup_min": "prompt_lookup_min",
    "lookup_max": "prompt_lookup_max",
}


def speculation(draft: Draft, surroundings: Surroundings, tensor_parallel: int) -> str:
    settings: dict[str, object] = {} if draft.method == "auto" else {"method": draft.method}
    if draft.model:
        settings["model"] = surroundings.models[1]
    settings["num_speculative_tokens"] = draft.token_count
    if draft.method == "model":
        if "draft-model" not in surroundings.release.features:
            message = f"vLLM {surroundings.release.version} can't speculate with a draft model."
            raise Invalid.of("release-too-old", message, "Use an image of 0.15 or later, or remove draft.")
        settings |= {"method": "draft_model", "draft_tensor_parallel_size": tensor_parallel}
    settings |= {
        name: value for key, name in _SETTINGS.items() if key != "tokens" and (value := getattr(draft, key))
    }
    return json.dumps(settings, separators=(",", ":"))


def given(flags: Flags) -> dict[str, Any] | None:
    """What the final arguments say. It is empty where that can't be read."""
    if (flag := flags.find(*FLAGS)) is None:
        return None
    try:
        return dict(json.loads(flag.value or ""))
    except (ValueError, TypeError, RecursionError):
        return {}


def adopt(text: str, tensor_parallel: int) -> dict[str, str] | None:
    """None unless the keys would give the same configuration."""
    try:
        config: dict[str, Any] = dict(json.loads(text))
    except (ValueError, TypeError, RecursionError):
        return None
    method = str(config.pop("method", "auto"))
    # vLLM reads each model family's old name for it as plain mtp.
    method = "model" if method == "draft_model" else "mtp" if method.endswith("_mtp") else method
    names = {"model": "model", **_SETTINGS}
    draft = {key: str(config.pop(name)) for key, name in names.items() if name in config}
    if config.pop("draft_tensor_parallel_size", tensor_parallel) != tensor_parallel or config:
        return None
    if "tokens" not in draft or method not in METHODS or Draft.needs_model(method) > ("model" in draft):
        return None
    if "ngram" in method and "model" in draft:
        return None
    return draft if method == "model" else {"method": method, **draft}
