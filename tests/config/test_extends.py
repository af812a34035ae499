import shutil

import pytest

from hostagent import revision
from hostagent.runtimes import load_configuration
from tests.machine.cache import CHECKOUT
from tests.samples import VLLM, write

BASE = {**VLLM, "context": "8k", "container": "own", "env": {"A": "1", "B": "2"}, "args": ["--x", "--y"]}


def test_a_variant_states_only_what_differs(folder):
    write(folder, base={**BASE, "draft": {"model": "org/d", "tokens": 3}})
    write(folder, middle={"extends": "base", "env": {"A": None, "C": "3"}, "draft": {"tokens": 4}})
    (folder / "last.yaml").write_text("\ufeffExtends: middle.yaml\r\ncontext: null\r\nargs: [--z]\r\n")
    configuration = load_configuration(folder)
    last = configuration.profile("last")

    assert (configuration.findings, last.context, last.container, last.args) == ((), None, None, ("--z",))
    assert (last.env, last.draft.model, last.draft.tokens) == ({"B": "2", "C": "3"}, "org/d", 4)


@pytest.mark.parametrize(
    ("base", "variant", "expected"),
    [
        ("", "slots: many", ("variant", 2, "bad-value")),
        ("slots: many", "", ("base", 5, "bad-value")),
        ("slots: many", "slots: 2", None),
        ("draft:\n  model: org/d\n  tokens: x", "draft: {model: org/e}", ("base", 7, "bad-value")),
        ("draft: {model: org/d}", "draft:\n  tokns: 3", ("variant", 3, "unknown-key")),
        ("args: [--max-num-seqs, 2]", "slots: 2", ("base", 5, "set-twice")),
        ("a: b: c", "", ("base", 5, "yaml-syntax")),
        ("extends: variant", "", ("base", 5, "bad-value")),
        ("extends: nobody", "", ("base", 5, "unknown-profile")),
        ("extends: [a, b]", "", ("base", 5, "bad-value")),
    ],
)
def test_an_error_points_to_the_file_and_the_line_that_has_it(folder, base, variant, expected):
    (folder / "base.yaml").write_text(
        f"# A base.\nruntime: vllm\nimage: {VLLM['image']}\nmodel: org/m\n{base}\n"
    )
    (folder / "variant.yaml").write_text(f"extends: base\n{variant}\n")
    findings = [finding for finding in load_configuration(folder).findings if finding.profile == "variant"]
    places = [(finding.file, finding.line, finding.code) for finding in findings]
    assert places == ([(str(folder / f"{expected[0]}.yaml"), *expected[1:])] if expected else [])


def test_a_chain_has_a_limit(folder):
    write(folder, p0=VLLM, **{f"p{number}": {"extends": f"p{number - 1}"} for number in range(1, 10)})
    assert load_configuration(folder).broken == {"p9"}


def test_the_example_s_variant_has_the_revision_that_it_had_as_a_whole_file(folder):
    shutil.copytree(CHECKOUT / "profiles/rhel-ai", folder, dirs_exist_ok=True)
    configuration = load_configuration(folder)
    revisions = [
        revision.build(name, profile, configuration.host).id
        for name, profile in configuration.profiles.items()
    ]
    assert revisions == ["e5f48f483131", "6a6271236e6f"]
