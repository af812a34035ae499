import pytest

from hostagent.config.profile import ModelReference
from hostagent.findings import Refused
from hostagent.host import weights

GGUFS = [
    "m-Q4_K_M.gguf", "m-Q4_K.gguf", "m-UD-Q4_K_XL.gguf", "m.iq4_nl.gguf", "m-BF16.gguf", "mmproj-F16.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf", "m-Q6_K-00001-of-00002.gguf",
]  # fmt: skip


def select(names, quantization=None, weight_format="gguf"):
    return list(
        weights.select(names, ModelReference("org/m", quantization, projector=False), weight_format).names
    )


@pytest.mark.parametrize(
    ("quantization", "expected"),
    [
        ("Q4_K_M", GGUFS[:1]),
        ("Q4_K", GGUFS[1:2]),
        ("Q4_K_XL", GGUFS[2:3]),
        ("IQ4_NL", GGUFS[3:4]),
        ("Q8_0", GGUFS[6:8]),
    ],
)
def test_a_quantisation_picks_its_files(quantization, expected):
    assert select(GGUFS, quantization) == expected


@pytest.mark.parametrize(
    ("quantization", "words"),
    [(None, "has 7 GGUFs"), ("F16", "no GGUF with F16"), ("Q6_K", "lacks m-Q6_K-00002-of-00002.gguf")],
)
def test_a_missing_or_ambiguous_gguf_is_refused(quantization, words):
    with pytest.raises(Refused, match=words):
        select(GGUFS, quantization)


def test_a_checkpoint_leaves_out_other_formats_and_needs_every_shard():
    needed = ["chat_template.jinja", "config.json", "model.safetensors"]
    others = ["pytorch_model.bin", "original/params.json", "onnx/model.onnx", ".gitattributes", "README.md"]
    assert select([*needed, *others], weight_format="safetensors") == needed
    with pytest.raises(Refused, match="1 of its 2 shards"):
        select(["config.json", "model-00001-of-00002.safetensors"], weight_format="safetensors")


def test_a_projector_or_a_head_is_taken_only_for_its_own_model():
    names = ["eyes-Q8_0.gguf", "mmproj-eyes-F16.gguf", "mtp-eyes-Q8_0.gguf", "words-Q4_0.gguf"]
    for reference, expected in [
        (ModelReference("/m", "Q8_0"), names[:2]),
        (ModelReference("/m", "Q4_0"), names[3:]),
        (ModelReference("/m", head="mtp"), names[2:3]),
    ]:
        assert weights.select(names, reference, "gguf").names == expected


def test_a_family_means_its_newest_gguf_repository():
    names = ["granite-4.1-3b-GGUF", "granite-4.10-3b-GGUF", "granite-3.3-3b-GGUF"]
    others = ["granite-5.0-8b-GGUF", "granite-5.0-3b-base-GGUF", "granite-5.0-3b"]
    assert weights.newest_of_family("ibm/granite-3b", names + others) == [names[1], names[0], names[2]]
    assert weights.newest_of_family("ibm/granite-4.1-3b", names + others) == [names[0]]
