"""Our estimate for a GGUF beside what a real llama-server reports for the same arguments."""

from dataclasses import dataclass

from hostagent.config.host import Host
from hostagent.memory.cards import Reading
from hostagent.memory.needs import Need
from hostagent.planning.planner import Planner
from hostagent.planning.shapes import Shapes
from hostagent.runtimes.diagnosis import diagnose
from hostagent.runtimes.facts import Facts
from tests.machine.vm import free_port
from tests.running import llama_server
from tests.samples import LLAMA, revision_of

SETTINGS = [
    {"context": 4096, "slots": 1},
    {"context": 3000, "slots": 3, "kv_cache_dtype": "q8_0", "attention_backend": "flash_attn"},
    {"context": 16384, "kv_cache_dtype": "q4_0", "attention_backend": "flash_attn"},
    {
        "context": 2048,
        "slots": 2,
        "attention_backend": "standard",
        "args": ["--swa-full", "-ctk", "f32", "-ctv", "f32"],
    },
]
SIZE = {"layers": 6, "width": 256, "heads": 4, "kv_heads": 2}


@dataclass
class Comparison:
    need: Need
    reported: Facts
    arguments: list


def compare(model, settings):
    revision = revision_of(
        {**LLAMA, "model": str(model), "gpus": [], "network": "host", **settings}, {"port": free_port()}
    )
    host = Host.model_validate({"gpus": [{"memory": "2 GiB"}]})
    demand = Planner(host, Reading(), Shapes(None)).demand(revision)
    arguments = [model if it.startswith("/models/") else it for it in revision.args]
    with llama_server([*arguments, "--no-warmup"]) as log:
        diagnosis = diagnose(log.splitlines())
    assert diagnosis.became_ready, log[-2000:]
    return Comparison(demand.needs[0], diagnosis.facts, arguments)
