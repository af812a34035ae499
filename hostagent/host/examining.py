"""Puts the quality checks together from a configuration, for the daemon and for `quality --url`."""

import os
from collections.abc import Sequence
from pathlib import Path

from hostagent.bench.endpoint import Endpoint
from hostagent.bench.quality import tasks
from hostagent.bench.quality.graders import Judge
from hostagent.bench.quality.scoring import Examiner
from hostagent.config.host import Host, JudgeSettings
from hostagent.host.podman import Podman


def examiner(
    folder: Path, host: Host, podman: Podman, skipped: Sequence[str], extra_files: Sequence[Path] = ()
) -> Examiner:
    return examiner_of(tasks.load([*tasks.files_in(folder), *extra_files], skipped), host, podman)


def examiner_of(chosen: Sequence[tasks.Task], host: Host, podman: Podman) -> Examiner:
    def sandbox(source: str) -> str:
        name = host.quality.sandbox_image
        return podman.output_of(
            podman.find(name) or podman.pull(name, lambda *_: None),
            ["python3"],
            ["-I", "-c", source],
            is_untrusted=True,
        )

    def key(judge: JudgeSettings) -> str | None:
        return (
            podman.secret(judge.key_secret).strip()
            if judge.key_secret
            else os.environ.get(judge.key_variable or "")
        )

    judges = host.quality.judges if any(task.judge for task in chosen) else ()
    return Examiner(
        chosen, sandbox, [Judge(Endpoint(judge.url, key(judge)), judge.model) for judge in judges]
    )
