import shlex
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from hostagent.importing import draft, sources
from hostagent.importing.translate import translate
from hostagent.runtimes.flags import Flags
from tests import samples
from tests.samples import codes, revision_of

CASES = yaml.safe_load(Path(__file__).with_name("published_commands.yaml").read_text())
RUN = "podman run --name m -p 9000:8000 --gpus all docker.io/vllm/vllm-openai:latest org/m"


@pytest.fixture
def imported(cli, tmp_path):
    def run(text, *options, exit_code=0):
        (tmp_path / "source").write_bytes(text if isinstance(text, bytes) else text.encode())
        return cli("import", tmp_path / "source", *options, "--json", exit_code=exit_code)

    return run


@pytest.mark.parametrize("case", CASES, ids=[case["kind"] for case in CASES])
def test_commands_as_people_publish_them(imported, tmp_path, monkeypatch, case):
    monkeypatch.setenv("HOME", "/home/someone")
    monkeypatch.delenv("SUDO_UID", raising=False)
    expected = case.get("codes", [])
    result = imported(case["text"], exit_code=int("unresolved-variable" in expected))

    text = result["profile"].replace(str(tmp_path), "HERE").replace("/home/someone", "HOME")
    profile = yaml.load(text, yaml.BaseLoader)
    assert {key: profile.get(key) for key in case["want"]} == case["want"]
    serious = [it for it in result["findings"] if it["severity"] != "info" and it["code"] != "port-differs"]
    assert codes(serious) == expected
    assert all(result[key] == case[key] for key in ("port", "listen", "name") if key in case)
    assert not any(secret in str(result) for secret in ("token-abc123", "hunter2"))
    assert (
        imported(
            case["text"].replace("\n", "\r\n").encode("utf-16"),
            exit_code=int("unresolved-variable" in expected),
        )
        == result
    )


def test_nothing_is_run(imported, tmp_path):
    mark = tmp_path / "ran"
    result = imported(f"touch {mark}\n{RUN} --seed $(touch {mark}) --dtype `touch {mark}`", exit_code=1)
    assert "$(touch…)" in result["findings"][-2]["message"]
    assert not mark.exists()


def test_a_variable_can_be_given_and_a_server_picked(imported):
    script = f"{RUN} --seed $SEED\n{RUN.replace('name m', 'name other')}"
    assert "Use one of: m, other" in imported(script, exit_code=2)["findings"][0]["fix"]
    assert "- --seed\n- 7\n" in imported(script, "--pick", "m", "--set", "SEED=7")["profile"]


def test_saving_writes_a_configuration_that_checks_and_never_overwrites(imported, cli, folder):
    token = "hf_" + "x" * 34
    assert (
        len(
            imported(RUN.replace("run", f"run -v /data/cache:/root/.cache -e HF_TOKEN={token}", 1), "--save")[
                "written"
            ]
        )
        == 2
    )
    assert ((checked := cli("check", "--json"))["profiles"], samples.errors(checked)) == (["m"], [])
    assert "PublishPort=0.0.0.0:9000:8000" in cli("render", "m").stdout
    files = {file: file.read_text() for file in folder.iterdir()}
    assert "\nhub_token_secret: hf-token" in files[folder / "host.yaml"] and token not in str(files)

    assert '\nhub_cache: "/data/cache/huggingface/hub"' in files[folder / "host.yaml"]

    assert codes(imported(RUN, "--save", exit_code=3)) == ["file-exists"]
    assert imported(f"{RUN} $X", "--save", "--name", "n", exit_code=1)["written"] == []
    assert {file: file.read_text() for file in folder.iterdir()} == files


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("", "nothing-to-import"),
        ("docker run --gpus all", "nothing-to-import"),
        ("\ndocker run 'x", "shell-syntax"),
        ("docker run –gpus all x", "shell-syntax"),
        ("services: [1]", "bad-value"),
        ("services:\n\ta: b", "yaml-syntax"),
        ("models: {a: {}}", "bad-value"),
        ('[{"Id": ' + "[" * 100_000, "bad-value"),
        ("A=xxxxxxxx\n" + "A=$A$A$A\n" * 50, "file-too-large"),
        ("x" * 300_000, "file-too-large"),
        ("$(" * 100_000, "shell-syntax"),
    ],
    ids=lambda it: it[:20],
)
def test_bad_input_is_named(imported, text, code):
    assert codes(imported(text, exit_code=2)) == [code]


WORD = st.text(st.characters(exclude_categories=("C",)), min_size=1, max_size=12).filter(
    lambda it: it[0] != "-" and it != ";"
)
COUNT = st.integers(1, 8).map(str)
SERVERS = {
    "docker.io/vllm/vllm-openai:latest --model org/m": {
        ("--max-model-len", "--max_model_len"): st.sampled_from(["4096", "32k", "32K", "-1", "auto"]),
        ("--max-num-seqs",): COUNT,
        ("--tensor-parallel-size", "-tp"): COUNT,
        ("--gpu-memory-utilization",): st.sampled_from(["0.9", "0.123456", "0.85"]),
        ("--quantization", "-q"): st.sampled_from(["awq", "compressed-tensors", "FP8"]),
        ("--served-model-name",): WORD,
        ("--attention-backend",): st.just("FLASHINFER"),
        ("--tool-call-parser",): st.just("hermes"),
        ("--enable-auto-tool-choice",): st.none(),
        ("--enforce-eager",): st.none(),
        ("--chat-template",): WORD,
    },
    "ghcr.io/ggml-org/llama.cpp:server -m /m/a.gguf": {
        ("--ctx-size", "-c"): st.sampled_from(["8400", "840", "4097", "0"]),
        ("--parallel", "-np"): st.sampled_from(["2", "3", "4", "1", "-1"]),
        ("--kv-unified", "-kvu"): st.none(),
        ("--cache-type-k", "-ctk"): st.sampled_from(["q8_0", "f16"]),
        ("--cache-type-v", "-ctv"): st.sampled_from(["q8_0", "f16"]),
        ("--n-gpu-layers", "-ngl"): COUNT,
        ("--alias", "-a"): WORD,
        ("--fit",): st.just("on"),
        ("--chat-template",): WORD,
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("server", SERVERS)
@given(data=st.data())
def test_import_then_render_keeps_the_effective_arguments(server, data):
    flags, words, typed = SERVERS[server], [], {}
    # Each flag is absent, given or repeated, so that those that depend on each other often meet.
    chosen = [names for names in flags for _ in range(data.draw(st.integers(0, 2)))]
    for names in data.draw(st.permutations(chosen)):
        name, value = data.draw(st.sampled_from(names)), data.draw(flags[names])
        words += [name] if value is None else data.draw(st.sampled_from([[name, value], [f"{name}={value}"]]))
        typed[names] = value
    script = f"docker run --gpus all {server} " + " \\\n ".join(map(shlex.quote, words))

    launch = sources.choose(sources.read(Path("/x"), script, {}, {}), None)
    written = draft.write(translate(launch, Path("/"), "/", 1), "x")
    rendered = Flags(revision_of(yaml.load(written.text, yaml.BaseLoader)).args)

    notes = " ".join(it.message for it in written.findings)
    for names in flags:
        found = rendered.find(*names)
        if names in typed:
            assert found and found.value == typed[names]
        else:
            assert not found or f"{found.name} {found.value}" in notes
