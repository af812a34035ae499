"""`--host`, through real OpenSSH, and LiteLLM in front of what it exports."""

import os
import signal
import socket

import openai
import pytest
import yaml

from tests.machine.operator import llama, sidecar
from tests.machine.vm import free_port
from tests.running import litellm
from tests.samples import codes


@pytest.mark.system
def test_several_hosts_at_once_with_one_that_is_down_and_one_that_is_silent(host, rootless, workstation):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        workstation.add_host("silent", silent.getsockname()[1])
        workstation.add_host("down", free_port())
        hosts = ("--host", "system,silent,down", "--host", "rootless", "--host-timeout", "15")
        answers = workstation.hostagent(*hosts, "list", exit_code=5)["hosts"]
    assert [(it["host"], it["reachable"]) for it in answers] == [
        ("system", True),
        ("silent", False),
        ("down", False),
        ("rootless", True),
    ]
    assert {"name": "a", "state": "serving"}.items() <= answers[0]["profiles"][0].items()
    assert (
        "in time" in answers[1]["findings"][0]["message"]
        and "refused" in answers[2]["findings"][0]["message"]
    )
    assert codes(workstation.hostagent("--host", "down", "list", exit_code=1)) == ["host-unreachable"]
    assert codes(workstation.hostagent("--host", "system", "switch", "absent", exit_code=2)) == [
        "unknown-profile"
    ]


@pytest.mark.matrix
def test_ctrl_c_undoes_a_remote_switch_and_a_dropped_connection_does_not(host, workstation):
    host.run("rm -f /srv/shared/gate")
    host.write_profile("gated", sidecar(env={"GATE": "/shared/gate"}))

    def switching():
        command = workstation.begin("--host", "system", "switch", "gated")
        assert any("Starting gated" in line for line in command.stderr)
        return command

    os.killpg((command := switching()).pid, signal.SIGINT)
    assert workstation.result(command, 4)["outcome"] == "rolled-back"

    command = switching()
    host.run("kill $(ps -o ppid= -p $(pgrep -f 'hostagent [r]elay')); touch /srv/shared/gate")
    assert workstation.result(command, 0)["outcome"] == "done"
    assert "Lost the daemon" in workstation.errors


@pytest.mark.matrix
def test_another_version_is_named(host, workstation):
    # It comes first on the PATH of a session.
    def pretend(script):
        host.machine.write("/usr/local/bin/hostagent", f"#!/bin/sh\n{script}\n", mode="755")

    try:
        pretend('echo Welcome; /usr/bin/hostagent "$@" | sed -u "1s/ .*/ 9.0.0/"')
        assert workstation.hostagent("--host", "system", "status")["groups"][0]["profile"] == "a"
        assert "system has hostagent 9.0.0, and this is" in workstation.errors
        pretend("echo \"Error: No such command 'relay'.\" >&2; exit 2")
        assert codes(workstation.hostagent("--host", "system", "status", exit_code=1)) == ["version-mismatch"]
    finally:
        host.run(f"{host.machine.for_usr} rm /usr/local/bin/hostagent")


@pytest.mark.matrix
@pytest.mark.parametrize("has_gateway", [True, False])
def test_real_litellm_loads_the_export_and_answers_before_and_after_a_switch(
    operator, workstation, tmp_path, has_gateway
):
    def remote(*arguments):
        return workstation.hostagent("--host", "system", *arguments)

    gateway = {"aliases": {"local-qwen-coder": {"profile": "first", "fallback": "active"}}}
    operator.write_profile("host", {"groups": {"chat": {"port": 8020, "gateway": has_gateway and gateway}}})
    for name in ("first", "second"):
        operator.write_profile(name, llama(name, group="chat", args=["--chat-template", "chatml"]))
    remote("switch", "first", "--wait")
    variable = f"HOSTAGENT_{operator.run('uname -n').stdout.strip().upper().replace('-', '_')}_CHAT_KEY"
    key = remote("key", "create", "litellm", "--group", "chat")["key"]
    try:
        with operator.machine.tunnel(8020) as port:
            exported = yaml.safe_dump(remote("export", "litellm")["documents"][0])
            (tmp_path / "litellm.yaml").write_text(exported.replace(":8020/", f":{port}/"))
            with litellm(tmp_path / "litellm.yaml", **{variable: key}) as url:
                client = openai.OpenAI(base_url=url, api_key="sk-master", max_retries=0)
                request = {
                    "messages": [{"role": "user", "content": "Hi"}],
                    "max_tokens": 2,
                    "extra_body": {"grammar": "root ::= [a-z]+"},
                }
                for profile in ("first", "second"):
                    remote("switch", profile)
                    for model in ("chat", profile, *["local-qwen-coder"] * has_gateway):
                        assert (
                            client.chat.completions.create(model=model, **request).usage.completion_tokens
                            == 2
                        )
        assert key not in exported
    finally:
        remote("key", "revoke", "litellm")
        remote("stop", "--group", "chat")
        operator.run("cd /etc/hostagent; rm {host,first,second}.yaml")
