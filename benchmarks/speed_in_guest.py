"""Runs inside the test machine. Prints each sample as a line of JSON: its name, and its seconds."""

import contextlib
import itertools
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

OWN_PORT, OTHER_PORT = 8000, 8100
POLL_S = 0.01
# A poll that meets a container's network as it goes gets no answer at all.
CONNECT_S, HEALTH_S = 0.1, 2
# Podman's API service exits after five idle seconds, so each switch pays for its start, as in real use.
SETTLE_S = 7
MODEL, IMAGE = "/srv/models/smol.gguf", "localhost/llama-server:test"
ROUNDS = int(sys.argv[1])


def run(*command, check=True):
    result = subprocess.run(command, capture_output=True, text=True)
    assert not (check and result.returncode), f"{command}: {result.stderr}"
    return result.stdout.strip()


def record(name, seconds):
    print(json.dumps([name, seconds]), flush=True)


def request(port, path, body=None):
    """On a bare socket: polling with http.client took a sixth of the machine's one CPU."""
    content = json.dumps(body) if body else ""
    head = f"{'POST' if body else 'GET'} {path} HTTP/1.0\r\nHost: localhost\r\nContent-Length: {len(content)}"
    with socket.socket() as connection, contextlib.suppress(OSError, ValueError):
        connection.settimeout(CONNECT_S)
        connection.connect(("127.0.0.1", port))
        connection.settimeout(300 if body else HEALTH_S)
        connection.sendall(f"{head}\r\nContent-Type: application/json\r\n\r\n{content}".encode())
        return int(connection.recv(2**16)[9:12])
    return None


def await_health(port, path="/health"):
    deadline = time.monotonic() + 300
    while request(port, path) != 200:
        assert time.monotonic() < deadline
        time.sleep(POLL_S)


def first_token(port, model="any"):
    assert request(port, "/v1/completions", {"model": model, "prompt": "The", "max_tokens": 1}) == 200


@contextlib.contextmanager
def timed(name, settle_s=SETTLE_S):
    time.sleep(settle_s)
    began = time.monotonic()
    yield
    record(name, time.monotonic() - began)


@contextlib.contextmanager
def watched(name, port):
    """Records how long nothing answers. The floor uses this same poll, so both bear its cost."""

    def watch():
        while request(port, "/health") == 200:
            time.sleep(10 * POLL_S)
        gone_at = time.monotonic()
        await_health(port)
        record(name, time.monotonic() - gone_at)

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    yield watcher
    watcher.join()


def bare_command(profile):
    """The same image, mounts and server arguments as the profile's unit."""
    unit = run("hostagent", "render", profile)
    image, volume, args = (re.search(rf"^{key}=(.*)", unit, re.M)[1] for key in ("Image", "Volume", "Exec"))
    return [
        "podman",
        "run",
        "-d",
        "--name=floor",
        "-p",
        f"127.0.0.1:{OTHER_PORT}:8080",
        "-v",
        volume,
        image,
        *shlex.split(args),
    ]


def remove_floor():
    run("podman", "rm", "--force", "--ignore", "floor")


def switch_with_steps(profile, name):
    marks = [("Command", time.monotonic())]
    with subprocess.Popen(["hostagent", "switch", profile], stderr=subprocess.PIPE, text=True) as command:
        marks += [
            (line.split()[0] if "serving" not in line else "Exiting", time.monotonic())
            for line in command.stderr
        ]
    assert command.returncode == 0
    # The commit begins as soon as the first token is there.
    record(name, dict(marks)["Committing"] - marks[0][1])
    for (step, start), (_, end) in itertools.pairwise([*marks, ("", time.monotonic())]):
        record(f"{name}: {step}", end - start)


def switches():
    commands = {profile: bare_command(profile) for profile in ("a", "b", "broken")}
    run(*commands["b"])
    await_health(OTHER_PORT)
    for profile in itertools.islice(itertools.cycle("ab"), ROUNDS + ROUNDS % 2):
        with timed("floor switch"), watched("floor outage", OTHER_PORT) as watcher:
            remove_floor()
            run(*commands[profile])
            watcher.join()
            first_token(OTHER_PORT)
        with timed("hostagent to its exit"), watched("hostagent outage", OWN_PORT):
            switch_with_steps(profile, "hostagent switch")

    for _ in range(ROUNDS):
        with timed("floor recovery", 2):
            remove_floor()
            run(*commands["broken"])
            run("podman", "wait", "floor")
            remove_floor()
            run(*commands["b"])
            await_health(OTHER_PORT)
            first_token(OTHER_PORT)
        with timed("hostagent recovery"):
            assert json.loads(run("hostagent", "switch", "broken", "--json", check=False))["exit_code"] == 4
    remove_floor()


@contextlib.contextmanager
def process(*command, **variables):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        command,
        env={
            **os.environ,
            "MKL_THREADING_LAYER": "SEQUENTIAL",
            "MKL_ENABLE_INSTRUCTIONS": "AVX2",
            **variables,
        },
        **quiet,
    ) as started:
        try:
            yield
        finally:
            started.terminate()


def starts(server):
    """From nothing to a token. What each adds is its time, less the server's own."""
    arguments = ["-c", "2048", "-np", "1", "--fit", "off"]
    libraries = "/host/usr/lib/x86_64-linux-gnu"
    curl = [
        f"{libraries}/ld-linux-x86-64.so.2",
        "--library-path",
        libraries,
        "/host/usr/bin/curl",
        "-sf",
        "127.0.0.1:8080/health",
    ]
    Path("/etc/containers/systemd/healthy.container").write_text(
        f"[Container]\nImage={IMAGE}\nVolume={MODEL}:/m.gguf\nVolume=/usr:/host/usr:ro\nPublishPort={OTHER_PORT}:8080\n"
        f"Exec=-m /m.gguf --host 0.0.0.0 {' '.join(arguments)}\n"
        f"Notify=healthy\nHealthCmd={json.dumps(curl)}\nHealthInterval=2s\nHealthRetries=99\n"
    )
    run("systemctl", "daemon-reload")
    # RamaLama names the program itself.
    Path("/srv/context").mkdir(exist_ok=True)
    Path("/srv/context/Containerfile").write_text(f"FROM {IMAGE}\nENTRYPOINT []\nENV PATH=/app/bin\n")
    run("podman", "build", "--tag=localhost/rama:1", "/srv/context")
    ramalama = ["env", "PYTHONPATH=/srv/ramalama", "python3", "-c", "from ramalama.cli import main; main()"]
    run(*ramalama, "pull", f"file://{MODEL}")
    options = [
        "-d",
        "--name=floor",
        "--image=localhost/rama:1",
        "--pull=never",
        "-c",
        "2048",
        "-p",
        str(OTHER_PORT),
    ]

    for _ in range(ROUNDS):
        run("hostagent", "stop")
        with contextlib.ExitStack() as running, timed("start alone", 3):
            running.enter_context(process(server, "-m", MODEL, "--port", str(OTHER_PORT), *arguments))
            await_health(OTHER_PORT)
            first_token(OTHER_PORT)
        with timed("start healthy", 1):
            run("systemctl", "start", "healthy")
            first_token(OTHER_PORT)
        run("systemctl", "stop", "healthy")
        with timed("start ramalama", 1):
            run(*ramalama, "serve", *options, "--runtime-args=-np 1 --fit off", f"file://{MODEL}")
            await_health(OTHER_PORT)
            first_token(OTHER_PORT)
        remove_floor()
        with timed("start model@", 1):
            run("systemctl", "start", "model@b")
            first_token(OWN_PORT)
        run("systemctl", "stop", "model@b")
        time.sleep(SETTLE_S)
        switch_with_steps("b", "start hostagent")


def swaps(server):
    """These start no container."""
    Path("/srv/router").mkdir()
    for name in "xy":
        run("cp", MODEL, f"/srv/router/{name}.gguf")

    def swap(label):
        first_token(OTHER_PORT, "y")
        for name in itertools.islice(itertools.cycle("xy"), ROUNDS):
            with timed(label, 1):
                first_token(OTHER_PORT, name)

    with process(
        server, "--models-dir", "/srv/router", "--models-max", "1", "-c", "2048", "--port", str(OTHER_PORT)
    ):
        await_health(OTHER_PORT)
        swap("swap router")
    os.environ["OLLAMA_HOST"] = f"127.0.0.1:{OTHER_PORT}"
    time.sleep(3)
    with process(
        "/srv/ollama/bin/ollama",
        "serve",
        OLLAMA_MAX_LOADED_MODELS="1",
        OLLAMA_CONTEXT_LENGTH="2048",
        OLLAMA_NO_CLOUD="1",
    ):
        await_health(OTHER_PORT, "/")
        # Ollama would see that the same bytes are loaded already.
        with Path("/srv/router/y.gguf").open("ab") as file:
            file.write(bytes(32))
        for name in "xy":
            Path("/srv/Modelfile").write_text(f"FROM /srv/router/{name}.gguf\n")
            run("/srv/ollama/bin/ollama", "create", name, "-f", "/srv/Modelfile")
        swap("swap ollama")


def standby():
    folder = Path("/etc/hostagent")
    for profile in "xy":
        (folder / f"{profile}.yaml").write_text((folder / "a.yaml").read_text() + "standby: true\n")
        run("hostagent", "switch", profile)
    for profile in itertools.islice(itertools.cycle("xy"), ROUNDS):
        time.sleep(SETTLE_S)
        switch_with_steps(profile, "woken")
    for profile in "xy":
        (folder / f"{profile}.yaml").unlink()
    run("hostagent", "switch", "b")
    for profile in itertools.islice(itertools.cycle("ab"), ROUNDS):
        time.sleep(SETTLE_S)
        switch_with_steps(profile, "not woken")


def cold_cache():
    """On a disk of 20 MB/s, so that these 105 MB take as long as 10 GB would on a fast one."""
    run("cp", MODEL, cold := "/srv/models/cold.gguf")
    Path("/etc/hostagent/cold.yaml").write_text(
        Path("/etc/hostagent/a.yaml").read_text().replace(MODEL, cold)
    )
    run("hostagent", "pull", "cold")
    run("hostagent", "switch", "b")
    run("systemctl", "set-property", "--runtime", "system.slice", "IOReadBandwidthMax=/dev/nvme0n1 20M")
    for setting in ("off", "on") * min(ROUNDS, 3):
        Path("/etc/hostagent/host.yaml").write_text(f"read_ahead: {setting}\n")
        run("sync")
        run("dd", f"if={cold}", "iflag=nocache", "count=0")
        time.sleep(2)
        with watched(f"cold outage {setting}", OWN_PORT):
            run("hostagent", "switch", "cold")
        run("hostagent", "switch", "b")
    run("systemctl", "set-property", "--runtime", "system.slice", "IOReadBandwidthMax=")


def many_profiles():
    folder = Path("/etc/hostagent")
    for count in (20, 200):
        for number in range(len(list(folder.glob("*.yaml"))) - 1, count):
            (folder / f"more{number}.yaml").write_text((folder / "a.yaml").read_text())
        for profile in "abab":
            # A switch to what runs returns once the reload after the last change is over.
            time.sleep(3)
            run("hostagent", "switch", "b" if profile == "a" else "a")
            with timed(f"{count} profiles"):
                run("hostagent", "switch", profile)
        run("hostagent", "switch", profile)
        for _ in range(ROUNDS):
            with timed(f"{count} profiles: reload", 1):
                run("systemctl", "daemon-reload")


def unpacked_server():
    """The image's server, outside any container, and so with this machine's C library."""
    app = Path(run("podman", "image", "mount", IMAGE), "app")
    run("mkdir", "-p", "/srv/app/lib")
    run("cp", "-r", app / "bin", "/srv/app")
    for library in (app / "lib").iterdir():
        if not re.match(r"lib(c|m|dl|rt|pthread|util|resolv)\.so", library.name):
            Path("/srv/app/lib", library.name).symlink_to(library)
    return "/srv/app/bin/llama-server"


def main():
    for profile in "ab":
        run("hostagent", "switch", profile)
    time.sleep(SETTLE_S)
    status = Path(f"/proc/{run('systemctl', 'show', '-P', 'MainPID', 'hostagent')}/status").read_text()
    record("daemon MB", int(re.search(r"VmRSS:\s+(\d+)", status)[1]) * 1024 / 1e6)
    server = unpacked_server()
    parts = {
        "switches": switches,
        "starts": lambda: starts(server),
        "swaps": lambda: swaps(server),
        "standby": standby,
        "cold": cold_cache,
        "profiles": many_profiles,
    }
    failed = []
    for name in sys.argv[2:]:
        try:
            parts[name]()
        except Exception:
            traceback.print_exc()
            failed.append(name)
    sys.exit(f"These parts failed: {failed}" if failed else 0)


main()
