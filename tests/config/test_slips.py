"""The commonest slips get the fix that mends them."""

import pytest

from tests import samples
from tests.samples import codes

HEAD = "runtime: llamacpp\nimage: ghcr.io/ggml-org/llama.cpp:server\n"


@pytest.fixture
def check(cli, folder):
    def run(text, exit_code=2):
        (folder / "m.gguf").touch()
        model = "" if "model" in text.partition(":")[0].split() else "model: ./m.gguf\n"
        (folder / "x.yaml").write_text(f"{HEAD}{text}\n{model}slots: 1\n")
        return cli("check", "x", "--json", exit_code=exit_code)["findings"]

    return run


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("ctx_size: 4096", "Did you mean context?"),
        ("max-model-len: 4096", "Did you mean context?"),
        ("ngl: 99", "Did you mean gpu_layers?"),
        ("gpu_memory_utilization: 0.9", "Did you mean gpu_memory?"),
        ("contxt: 4096", "Did you mean context?"),
        ("environment: {A: b}", "Did you mean env?"),
        ("port: 8080", "Set port in host.yaml."),
        ("host: 0.0.0.0", "Set listen in host.yaml."),
        ("api_key: abc", "podman secret create"),
        ("temperature: 0.2", "args: [--temperature, VALUE]"),
        ("gpus: all", "nvidia-smi -L"),
        ("args: [--temp 0.2]", "[--temp, VALUE]"),
        ("env: [A]", "[NAME=value]"),
        ("\tcontext: 4096", "Indent with spaces."),
        ("model:/srv/x.gguf", "`key: value`"),
        ("context = 4096", "`key: value`"),
        ("description: note: mine", "single quotes"),
        ('description: "open', "Close the quote"),
    ],
)
def test_a_slip_is_named_at_its_own_line_with_its_own_fix(check, line, fix):
    (finding,) = check(line)
    assert fix in finding["fix"] and finding["line"] == 3
    assert finding["code"] != "yaml-syntax" or finding["message"].endswith(f"| {line}")


def test_a_line_that_may_hold_a_secret_is_not_quoted(check):
    assert "hunter2" not in str(check("api_key:hunter2"))


def test_what_is_valid_but_would_fail_on_this_host_is_only_a_warning(check, cli, folder):
    assert codes(check("model: ./tyny.gguf", exit_code=0)) == ["model-missing"]
    (template := folder / "chat.jinja").touch()
    args = f'args: --chat-template-file {template} --chat-template-kwargs {{"think":false}}'
    unmounted, unquoted = check(args, exit_code=0)
    assert (unquoted["code"], unmounted["line"]) == ("json-unquoted", 3)
    volume = unmounted["fix"].removeprefix("Add to volumes: ")
    assert codes(check(f"{args}\nvolumes: [{volume}]", exit_code=0)) == ["json-unquoted"]

    assert check("env: [A=b=c]", exit_code=0) == [] and "Environment=A=b=c" in cli("render", "x").stdout
    samples.write(folder, other={"runtime": "?"}, host={"gateway": {"paths": ["/"]}})
    assert cli("check", "x", "--json") == {"profiles": ["x"], "findings": []}
