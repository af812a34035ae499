import pytest

from hostagent.config import editing

SLOTS, THREADS = {"slots": "4"}, {"args": ["-t", "2", "-ub", "512"]}


@pytest.mark.parametrize(
    ("before", "edits", "after"),
    [
        ("slots: 1  # why\n", SLOTS, "slots: 4  # why\n"),
        ("Slots:\n", SLOTS, "Slots: 4\n"),
        ("slots: null\n", SLOTS, "slots: 4\n"),
        ("a: b  # why\r\n\r\n# The end.\r\n", SLOTS, "a: b  # why\r\nslots: 4\r\n\r\n# The end.\r\n"),
        ("a: |\n  b\n...\n", SLOTS, "a: |\n  b\nslots: 4\n...\n"),
        ("{a: b}", SLOTS, "{a: b, slots: 4}"),
        ("args: [-t, '1']  # why\n", THREADS, "args: [-t, '2', -ub, 512]  # why\n"),
        (
            "args:\n  - -t\n  - 1  # why\na: b\n",
            THREADS,
            "args:\n  - -t\n  - 2  # why\n  - -ub\n  - 512\na: b\n",
        ),
        ("args:\n- -t\n- 1\n", THREADS, "args:\n- -t\n- 2\n- -ub\n- 512\n"),
        ("args: -t 1\n", THREADS, "args: [-t, 2, -ub, 512]\n"),
        ("args:\n- --eager\n- --x\na: b\n", {"args": ["--x"]}, "args: [--x]\na: b\n"),
        ("args: [--eager]\n", {"args": []}, "args: []\n"),
        ("draft: {model: d}\n", {"draft.tokens": "3"}, "draft: {model: d, tokens: 3}\n"),
        ("draft:\n  model: d\na: b\n", {"draft.tokens": "3"}, "draft:\n  model: d\n  tokens: 3\na: b\n"),
        ("extends: base\n", {"draft.tokens": "3", **SLOTS}, "extends: base\ndraft: {tokens: 3}\nslots: 4\n"),
        ("a: b\n", {"args": ["a, b", "#", "null", "x: y"]}, 'a: b\nargs: ["a, b", "#", "null", "x: y"]\n'),
    ],
)
def test_an_edit_changes_nothing_else(tmp_path, before, edits, after):
    (file := tmp_path / "x.yaml").write_bytes(before.encode())
    assert editing.edited(file, edits).decode() == after
