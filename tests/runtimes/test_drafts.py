import json

import pytest
import yaml

from hostagent.findings import Invalid
from hostagent.runtimes.flags import Flags
from tests.samples import LLAMA, VLLM, codes, revision_of

VLLM_DRAFTS = [
    (
        {"method": "EAGLE3", "model": "org/head"},
        {"method": "eagle3", "model": "org/head", "num_speculative_tokens": 3},
    ),
    ({"method": "mtp"}, {"method": "mtp", "num_speculative_tokens": 1}),
    (
        {"method": "auto", "model": "org/head", "tokens": 4},
        {"model": "org/head", "num_speculative_tokens": 4},
    ),
    (
        {"method": "n-gram", "lookup_min": 2, "lookup_max": 4},
        {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_min": 2, "prompt_lookup_max": 4},
    ),
]


@pytest.mark.parametrize(("draft", "expected"), VLLM_DRAFTS)
def test_vllm_gets_each_method_and_import_takes_it_back(cli, draft, expected):
    revision = revision_of({**VLLM, "draft": draft})
    config = Flags(revision.args).value("--speculative-config")
    assert (json.loads(config), len(revision.models)) == (expected, 1 + ("model" in draft))

    script = f"podman run {VLLM['image']} org/model --speculative-config '{config}'"
    imported = yaml.safe_load(cli("import", "-", "--json", stdin=script)["profile"])
    assert "args" not in imported
    assert Flags(revision_of(imported).args).value("--speculative-config") == config


def test_a_method_of_a_later_release_is_passed_on():
    revision = revision_of({**VLLM, "draft": {"method": "lookahead"}})
    assert '"method":"lookahead"' in Flags(revision.args).value("--speculative-config")


@pytest.mark.parametrize(
    ("draft", "expected"),
    [
        ({"method": "mtp", "tokens": 2}, "--spec-draft-n-max 2 --spec-type draft-mtp"),
        (
            {"method": "eagle3", "model": "/m/head.gguf"},
            "--model-draft /models/draft/head.gguf --spec-draft-n-max 3 --spec-type draft-eagle3",
        ),
        ({"method": "ngram", "lookup_max": 4}, "--spec-ngram-simple-size-n 4 --spec-type ngram-simple"),
    ],
)
def test_llama_server_gets_each_method(draft, expected):
    assert expected in " ".join(revision_of({**LLAMA, "gpus": [], "draft": draft}).args)


@pytest.mark.parametrize(
    ("settings", "code"),
    [
        ({**VLLM, "draft": {"tokens": 3}}, "missing-key"),
        ({**VLLM, "draft": {"method": "eagle"}}, "missing-key"),
        ({**VLLM, "draft": {"method": "eagel3", "model": "org/head"}}, "bad-value"),
        ({**VLLM, "draft": {"method": "ngram", "model": "org/head"}}, "bad-value"),
        ({**VLLM, "draft": {"method": "mtp", "lookup_max": 3}}, "bad-value"),
        ({**VLLM, "mmproj": True}, "unsupported-key"),
        ({**LLAMA, "draft": {"method": "eagle", "model": "/m/head.gguf"}}, "bad-value"),
        ({**LLAMA, "draft": {"method": "mtp"}, "args": ["--spec-type", "ngram-mod"]}, "set-twice"),
    ],
)
def test_a_draft_that_cannot_work_is_a_mistake_in_the_file(settings, code):
    with pytest.raises(Invalid) as error:
        revision_of(settings)
    assert codes(error.value.findings) == [code]
