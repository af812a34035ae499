"""An operator's own computer, whose `ssh` knows the test machine as `system`, and its user as `rootless`."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.machine.disk import USER


class Workstation:
    def __init__(self, machine, folder):
        machine.run(f"usermod --password '*' {USER}")
        self.folder = folder
        (folder / "config").write_text(
            f"""
            Host rootless
                User {USER}
            Host system rootless
                Port {machine.ssh_port}
            Host *
                HostName 127.0.0.1
                User root
                IdentityFile {machine.disk_folder / "key"}
                StrictHostKeyChecking no
                UserKnownHostsFile /dev/null
                LogLevel ERROR
            """
        )
        # ssh takes its configuration from the account's home, whatever HOME says.
        (folder / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {folder}/config "$@"\n')
        (folder / "ssh").chmod(0o755)
        self.variables = {**os.environ, "PATH": f"{folder}:{os.environ['PATH']}", "HOME": str(folder)}

    def add_host(self, name, port):
        config = self.folder / "config"
        config.write_text(f"Host {name}\nPort {port}\n{config.read_text()}")

    def begin(self, *arguments):
        command = [Path(sys.executable).with_name("hostagent"), *arguments, "--json"]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, env=self.variables, text=True, process_group=0, **pipes)

    def hostagent(self, *arguments, exit_code=0):
        return self.result(self.begin(*arguments), exit_code)

    def result(self, command, exit_code):
        output, self.errors = command.communicate(timeout=300)
        assert command.returncode == exit_code, output + self.errors
        return json.loads(output)
