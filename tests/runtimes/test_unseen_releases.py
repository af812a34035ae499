"""A release that hostagent has never seen is at worst unknown."""

import pytest

from hostagent.revision import Image
from hostagent.runtimes import RUNTIMES
from hostagent.runtimes.vllm.releases import FIRST_RELEASE_WITH, FIRST_RELEASE_WITH_FLAG
from tests.samples import VLLM, revision_of

vllm, llama = RUNTIMES["vllm"], RUNTIMES["llamacpp"]
*FLAGS_OF_AUTUMN, NEWEST_FLAG = FIRST_RELEASE_WITH_FLAG


def described(version, flags):
    return vllm.read_release("nightly", "\n".join([f"vllm {version}", *flags]))


@pytest.mark.parametrize("version", ["0.3.1.dev35+gfe284ea17", "0.1.dev20073", "0.11.1.dev9", "unknown"])
def test_a_nightly_with_a_wrong_number_is_dated_by_its_flags(version):
    release = described(version, FLAGS_OF_AUTUMN)
    assert release.version is None
    assert set(FIRST_RELEASE_WITH) - set(release.features) == {"extensible-kv-cache", "large-blocks"}
    revision = revision_of({**VLLM, "draft": {"model": "org/small"}}, image=Image("x", release=release))
    assert "--speculative-config" in revision.args


@pytest.mark.parametrize(
    ("version", "flags", "shown", "is_extensible"),
    [
        ("0.3.1.dev35", [], None, True),
        ("0.33.1rc1.dev301", [*FLAGS_OF_AUTUMN, NEWEST_FLAG], "0.33.1rc1.dev301", True),
        ("0.33.1rc1.dev2", FLAGS_OF_AUTUMN, "0.33.1rc1.dev2", False),
        ("1.0.0", [], "1.0.0", True),
    ],
)
def test_a_nightly_may_be_ahead_of_its_number(version, flags, shown, is_extensible):
    release = described(version, flags)
    assert (release.version, "extensible-kv-cache" in release.features) == (shown, is_extensible)


def test_a_flag_that_hostagent_adds_unasked_is_left_out_where_a_release_has_dropped_it():
    release = described("0.50.0", ["--max-model-len"])
    assert "--shutdown-timeout" not in revision_of(VLLM, image=Image("x", release=release)).args


def test_a_reworded_help_does_not_bring_back_llama_server_s_old_flags():
    def features(*lines):
        return set(llama.read_release("server", "\n".join(["--ctx-size N", *lines])).features)

    assert features("--flash-attn MODE", "--spec-draft-n-max COUNT") == {
        "flash-attn-value",
        "spec-draft-flags",
    }
    old = [
        "-fa, --flash-attn   enable Flash",
        "--draft-max, --draft, --draft-n N   number of tokens to draft",
    ]
    assert features(*old) == set()


@pytest.mark.parametrize(
    ("rows", "backend"),
    [
        (
            [
                "36 | GDN_ATTN | model.layers.[0-46 (36)].linear_attn",
                "12 | FLASHINFER | model.layers.[3-47 (12)].attn",
            ],
            "flashinfer",
        ),
        (
            ["36 | MAMBA2_ATTN | model.layers.[0-35].mixer", "4 | FLASH_ATTN | model.layers.[36-39].attn"],
            "flash_attn",
        ),
        (
            ["36 | NEXT_STATE | model.layers.[0-35].mixer", "4 | FLASH_ATTN | model.layers.[36-39].attn"],
            "flash_attn",
        ),
        (["64 | MAMBA2_ATTN | backbone.layers.[0-63].mixer"], None),
        (
            ["60 | FLASH_ATTN | visual.blocks.[0-23].attn.attn, language_model.model.layers.[0-35].attn"],
            "flash_attn",
        ),
        (
            [
                "30 | FLASH_ATTN | visual.blocks.[0-26].attn, language_model.layers.[5, 11, 17].attn",
                "15 | TRITON_ATTN | language_model.layers.[0-16 (15)].attn",
            ],
            "triton_attn",
        ),
        (["12 | FLASH_ATTN | encoder.layer.[0-11].attention.self.attn"], "flash_attn"),
        (["12 ; FLASH_ATTN ; a table of another form"], None),
    ],
)
def test_the_table_of_backends_gives_the_language_model_s_attention(rows, backend):
    log = ["Backends selected for Model (/models/target):", *(f"  attention | {row}" for row in rows)]
    log += [
        "Backends selected for Head (/models/draft):",
        "  attention | 1 | FLEX_ATTENTION | layers.[0].attn",
    ]
    facts = vllm.read_log(log)
    assert (facts.attention_backend, facts.draft_attention_backend) == (backend, "flex_attention")


@pytest.mark.parametrize(
    ("lines", "backend"),
    [
        (["resolve_fused_ops: Flash Attention enabled"], "flash_attn"),
        (["resolve_fused_ops: Flash Attention not supported, set to disabled"], "standard"),
        (
            ["Flash Attention enabled", "Flash Attention over K/V rows not supported, set to disabled"],
            "flash_attn",
        ),
        (["llama_context: flash_attn    = auto", "Flash Attention over K/V rows enabled"], None),
    ],
)
def test_llama_server_s_flash_attention_in_each_wording(lines, backend):
    assert llama.read_log(lines).attention_backend == backend
