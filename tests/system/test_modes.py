"""The main cases as root and as an ordinary user. Their reboot is in `test_upgrade_and_removal.py`."""

import pytest

from tests.machine.operator import llama
from tests.samples import codes

pytestmark = pytest.mark.portable


@pytest.mark.system
def test_a_real_model_answers_after_a_switch_and_a_rollback_brings_back_the_one_before(either):
    either.write_profile("smol", llama("smol", "smol", context=256))
    assert either.hostagent("switch", "smol")["outcome"] == "done"
    answer = either.http(
        "/v1/completions", {"prompt": "The capital of France is", "max_tokens": 1, "temperature": 0}
    )
    assert (answer["model"], answer["choices"][0]["text"]) == ("smol", " Paris")
    assert either.http("/props")["default_generation_settings"]["n_ctx"] == 256
    assert either.active() == either.boot_choices() == ["smol"]

    assert either.hostagent("rollback")["profile"] == either.answering() == "a"


@pytest.mark.system
def test_a_broken_profile_rolls_back_with_the_cause_from_its_own_run(either):
    either.write_profile("broken", llama("broken", args=["--no-such-flag"]))
    result = either.hostagent("switch", "broken", exit_code=4)

    assert codes(result) == ["start-failed", "bad-argument"]
    assert "--no-such-flag" in result["findings"][1]["message"]
    assert either.answering() == "a"
    assert either.active() == either.boot_choices() == ["a"]


@pytest.mark.matrix
def test_a_user_s_own_hub_cache_is_used_and_doctor_knows_about_lingering(rootless):
    commit = "c" * 40
    rootless.run(
        f"""
        mkdir -p ~/.cache/huggingface/hub/models--own--tiny-GGUF; cd $_
        mkdir -p blobs refs snapshots/{commit}
        cp /srv/models/tiny.gguf blobs/1; ln -sf ../../blobs/1 snapshots/{commit}/tiny-Q8_0.gguf
        printf {commit} > refs/main
        systemctl set-environment HF_ENDPOINT=http://127.0.0.1:9; systemctl restart hostagent
        """
    )
    rootless.write_profile("cached", {**llama("cached"), "model": "own/tiny-GGUF:Q8_0"})
    rootless.hostagent("switch", "cached")
    assert rootless.answering() == "cached"

    rootless.machine.run(f"mv /var/lib/systemd/linger/{rootless.user} /root/linger")
    try:
        findings = rootless.hostagent("doctor", exit_code=1)["findings"]
    finally:
        rootless.machine.run(f"mv /root/linger /var/lib/systemd/linger/{rootless.user}")
    assert [it["code"] for it in findings if it["severity"] == "error"] == ["not-lingering"]
