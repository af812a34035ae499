"""Runs inside the test machine. Prints, as JSON, the seconds that each way of switching takes."""

import http.client
import itertools
import json
import re
import shlex
import subprocess
import sys
import time

FLOOR_PORT = 8100
POLL_S = 0.01
# Podman's API service exits after five idle seconds, so each switch pays for its start, as in real use.
SETTLE_S = 12


def run(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def request(port, path, body=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    try:
        connection.request("POST" if body else "GET", path, body and json.dumps(body))
        return connection.getresponse().status
    except (OSError, http.client.HTTPException):
        return None
    finally:
        connection.close()


def bare_command(profile):
    """The same image, mounts and server arguments as the profile's unit."""
    unit = run("hostagent", "render", profile)
    image, volume, args = (re.search(rf"^{key}=(.*)", unit, re.M)[1] for key in ("Image", "Volume", "Exec"))
    options = ["--detach", "--name", "floor", "-p", f"127.0.0.1:{FLOOR_PORT}:8080", "-v", volume]
    return ["podman", "run", *options, image, *shlex.split(args)]


def floor(command):
    run("podman", "rm", "--force", "--ignore", "floor")
    run(*command)
    while request(FLOOR_PORT, "/health") != 200:
        time.sleep(POLL_S)
    assert request(FLOOR_PORT, "/v1/completions", {"prompt": "The", "max_tokens": 1}) == 200


def hostagent(profile):
    steps, began = [], time.monotonic()
    with subprocess.Popen(["hostagent", "switch", profile], stderr=subprocess.PIPE, text=True) as command:
        for line in command.stderr:
            steps.append((line.split()[0] if "serving" not in line else "Exiting", time.monotonic()))
    assert command.returncode == 0
    marks = [("Command", began), *steps, ("", time.monotonic())]
    return {name: end - start for (name, start), (_, end) in itertools.pairwise(marks)}


def timed(work, argument):
    time.sleep(SETTLE_S)
    began = time.monotonic()
    details = work(argument)
    return time.monotonic() - began, details


def main(rounds, *profiles):
    for profile in profiles:
        run("hostagent", "switch", profile)
    commands = [bare_command(profile) for profile in profiles]
    floor(commands[-1])
    samples = []
    for number in range(int(rounds)):
        floor_s, _ = timed(floor, commands[number % 2])
        switch_s, steps = timed(hostagent, profiles[number % 2])
        samples.append({"floor_s": floor_s, "switch_s": switch_s, "steps": steps})
    run("podman", "rm", "--force", "floor")
    print(json.dumps(samples))


main(*sys.argv[1:])
