"""Generated scripts are run by real bash, and imported. Quadlet must then start the same container."""

import argparse
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from hostagent import quadlet
from hostagent.importing import draft, sources
from hostagent.importing.translate import translate
from tests.generator import command_line, generate
from tests.samples import revision_of

IMAGE = "docker.io/vllm/vllm-openai:v0.28.0"
TEXT = st.lists(st.sampled_from([*"ab1 '\"$\\#;&|(){}*=:,%`~é", "$x", "$(y)"]), max_size=5).map(
    lambda pieces: f"v{''.join(pieces)}w"
)
FOLDER = st.sampled_from(["/srv/a", "/srv/with space", "/data/b.c", "/x/é"])
NAME = st.sampled_from(["A", "NCCL_DEBUG", "VLLM_X", "lower"])
OPTIONS = st.one_of(
    st.tuples(st.sampled_from(["-e", "--env"]), st.builds("{}={}".format, NAME, TEXT)),
    st.tuples(
        st.just("-v"), st.builds("{0}:/in{0}{1}".format, FOLDER, st.sampled_from(["", ":ro", ":ro,z"]))
    ),
    st.tuples(
        st.just("--mount"),
        st.builds("type=bind,src={0},dst=/bound{0}{1}".format, FOLDER, st.sampled_from(["", ",ro"])),
    ),
    st.tuples(st.just("--device"), st.sampled_from(["/dev/dri", "/dev/infiniband", "nvidia.com/gpu=1"])),
    st.sampled_from([("--ulimit", "memlock=-1"), ("--cpus", "4"), ("--platform", "linux/amd64"), ("--rm",)]),
)
ARGUMENTS = st.one_of(
    st.tuples(st.sampled_from(["--chat-template", "--served-model-name", "--seed"]), TEXT),
    st.sampled_from([("--max-model-len", "4096"), ("--max-num-seqs", "8"), ("--enforce-eager",)]),
)
# Each gives the lines that come first, and then the word. `{name}` is a variable of its own.
SPELLINGS = [
    ("", "{quoted}"),
    ("", "{double}"),
    ("", "{escaped}"),
    ("", "{coded}"),
    ("{name}={quoted}", '"${name}"'),
    ("OTHER=1 {name}={quoted}  # two at once", '"${name}"'),
    ("export {name}={double}", '"${{{name}}}"'),
    ("{name}={double}", '"${{UNSET:-${name}}}"'),
    ("{name}=(skip {quoted})", '"${{{name}[1]}}"'),
    ("{name}=()\n{name}+=({double})", '"${{{name}[@]}}"'),
    ("declare -A {name}=([k]={quoted})", '"${{{name}[k]}}"'),
    ("{name}=pre{quoted}.post; {name}=${{{name}#pre}}", '"${{{name}%.post}}"'),
    ("{name}=no\nif [ ${name} = no ]; then {name}={quoted}; else {name}=other; fi", '"${name}"'),
    ("case big in small) {name}=1 ;; b*) {name}={quoted} ;; esac", '"${name}"'),
    ('set_{name}() {{ local own="$1"; {name}=$own; }}\nset_{name} {quoted}', '"${name}"'),
    ("for {name} in first {quoted}; do :; done", '"${name}"'),
    ("{name}={quoted}", '"$(echo "${name}")"'),
]
NOISE = [
    "",
    "D=$(dirname $(dirname $(readlink -f $0)))",
    r"X=$'it\'s'",
    'T=$(echo ":)")',
    "cat >/dev/null <<\\EOF\nit's\nEOF",
    "cat >/dev/null <<END-OF-HELP\npodman run nothing\nEND-OF-HELP",
    "(( x = 1 << 20 ))",
    "# it's podman run",
]


@st.composite
def scripts(draw):
    options = draw(st.lists(OPTIONS, max_size=4, unique_by=lambda option: option[-1].split(":")[0]))
    arguments = draw(st.lists(ARGUMENTS, max_size=3, unique_by=lambda argument: argument[0]))
    lines, words = [draw(st.sampled_from(NOISE))], []
    for number, word in enumerate([*sum(options, ()), IMAGE, "org/m", *sum(arguments, ())]):
        forms = {
            "name": f"V{number}",
            "quoted": shlex.quote(word),
            "double": '"' + re.sub(r'([$`"\\])', r"\\\1", word) + '"',
            "escaped": re.sub(r"(\W)", r"\\\1", word),
            "coded": "$'" + re.sub(r"(['\\])", r"\\\1", word) + "'",
        }
        before, spelled = draw(st.sampled_from(SPELLINGS))
        lines.append(before.format(**forms))
        words.append(draw(st.sampled_from([" ", " \\\n  "])) + spelled.format(**forms))
    return "\n".join([*lines, f"podman run{''.join(words)}", ""])


def container_of(words):
    place = words.index(IMAGE)
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for names in (("--env", "-e"), ("--volume", "-v"), ("--mount",), ("--device",)):
        parser.add_argument(*names, action="append", default=[])
    known, others = parser.parse_known_args(words[2:place])
    for mount in known.mount:
        found = re.fullmatch(r"type=bind,src=(.*),dst=([^,]*)(,ro)?", mount)
        known.volume.append(f"{found[1]}:{found[2]}{':ro' * bool(found[3])}")
    known.env = dict(variable.split("=", 1) for variable in known.env)
    known.others, known.args = " ".join(others).replace("=", " ", -1), words[place + 1 :]
    return known


def has_run(words, run):
    return any(words[start : start + len(run)] == run for start in range(len(words)))


@pytest.mark.slow
@given(script=scripts())
def test_arguments_variables_mounts_and_devices_reach_the_container_or_are_named(tmp_path_factory, script):
    shown = subprocess.check_output(["bash", "-c", f"podman() {{ printf '%s\\0' podman \"$@\"; }}\n{script}"])
    original = container_of(shown.decode().split("\0")[:-1])

    launch = sources.choose(sources.read(Path("/x"), script, {}, {}), None)
    written = draft.write(translate(launch, Path("/"), "/", 1), "x")
    assert [finding for finding in written.findings if finding.severity == "error"] == []
    folder = tmp_path_factory.mktemp("units")
    unit = quadlet.render(revision_of(yaml.load(written.text, yaml.BaseLoader)), {}, folder)
    rendered = container_of(command_line(generate(folder, unit)))

    assert original.env.items() <= rendered.env.items()
    assert set(original.volume) == {volume for volume in rendered.volume if not volume.endswith(":/cache:U")}
    assert set(rendered.device) - {"nvidia.com/gpu=0"} == set(original.device)
    for run in re.split("\0(?=--)", "\0".join(original.args)):
        assert has_run(rendered.args, run.split("\0"))
    named = " ".join(finding.message for finding in written.findings)
    for option in re.findall(r"--\w+(?: (?!--)\S+)*", original.others):
        assert option in rendered.others or option.split()[0] in named
