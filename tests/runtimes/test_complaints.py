"""With no rule at all, the first real exception of the process that died is found and quoted."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostagent.runtimes.diagnosis import diagnose

BANNER = ["(APIServer pid=1) INFO 12-25 10:00:00 [api_server.py:1] vLLM API server version 0.35.0"]
READY = ["(APIServer pid=1) INFO:     Application startup complete."]
CAUSE = "some_library.errors.Unheard: the flux of layer 7 is negative"
SEE_ABOVE = "RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}"
CHAINED = "During handling of the above exception, another exception occurred:"


def raised(*last, function="load"):
    return [
        "Traceback (most recent call last):",
        f'  File "/x.py", line 1, in {function}',
        "    raise Error(",
        *last,
    ]


def logged(process, level, lines):
    return [f"({process}) {level} 12-25 10:00:01 [core.py:9] {line}" for line in lines]


def printed(process, lines):
    return [f"({process}) {line}" for line in lines]


API, ENGINE, WORKER, OTHER = "APIServer pid=1", "EngineCore pid=2", "Worker_TP0 pid=3", "Worker_TP1 pid=4"
WORKING = logged(ENGINE, "INFO", ["Starting to load model"])
DEATH = logged(WORKER, "ERROR", ["WorkerProc failed to start.", *raised(CAUSE)])
PARENT = printed(API, raised(SEE_ABOVE))
LOGS = {
    "an optional import that failed": [
        *raised("ModuleNotFoundError: No module named 'x'"),
        *WORKING,
        *printed(API, raised(CAUSE)),
    ],
    "a warning with a traceback": [
        *logged(ENGINE, "WARNING", raised("OSError: Address already in use")),
        *DEATH,
        *PARENT,
    ],
    "a side thread": [
        *printed(WORKER, ["Exception in thread Thread-1:", *raised("KeyError: 'x'")]),
        *DEATH,
        *PARENT,
    ],
    "a peer that lost its connection": [
        *logged(OTHER, "ERROR", raised("RuntimeError: Connection closed by peer")),
        *DEATH,
        *PARENT,
    ],
    "a failure while cleaning up": [
        *DEATH,
        *printed(ENGINE, raised("AttributeError: no 'workers'")),
        *PARENT,
    ],
    "cleaning up that is printed first": [
        *printed(ENGINE, raised("AttributeError: x", function="__del__")),
        *DEATH,
    ],
    "another worker that goes on": [*DEATH, *logged(OTHER, "INFO", ["Loading weights took 3 s"]), *PARENT],
    "a chain that ends in an echo": printed(API, [*raised(CAUSE), "", CHAINED, "", *raised(SEE_ABOVE)]),
    "PyTorch's rank": [*(f"[rank1]: {line}" for line in raised(CAUSE)), *PARENT],
    "a crash after a request's error": [
        *READY,
        *logged(API, "ERROR", raised("ValueError: This model's maximum context length is 2048")),
        *logged(ENGINE, "ERROR", ["EngineCore encountered a fatal error.", *raised(CAUSE)]),
        *logged(API, "ERROR", raised("vllm.v1.engine.exceptions.EngineDeadError: See stack trace (above)")),
    ],
}
CARRIERS = ["", "Dec 25 10:00:01 host model-x[12]: ", "vllm-1  | ", "2026-12-25T10:00:01.5Z stderr F "]


def messages(log):
    return [finding.message for finding in diagnose(log).findings]


@pytest.mark.parametrize("carrier", CARRIERS)
@pytest.mark.parametrize("kind", LOGS)
def test_the_cause_is_told_from_what_surrounds_it(kind, carrier):
    assert messages(carrier + line for line in (*BANNER, *LOGS[kind])) == [f"The log says: {CAUSE}"]


@given(st.permutations([0] * 5 + [1] * 4 + [2] * 3))
def test_however_the_processes_are_interleaved(turns):
    peer = logged(OTHER, "ERROR", raised("EOFError"))
    streams = [iter(DEATH), iter(peer), iter(WORKING * 3)]
    assert messages([*BANNER, *(next(streams[turn]) for turn in turns), *PARENT]) == [
        f"The log says: {CAUSE}"
    ]


def test_a_chain_gives_its_first_exception_and_the_one_that_explains_it():
    log = [*raised("KeyError: 'next'"), CHAINED, *raised("ValueError: No such model type.", "Update it.")]
    assert messages(log) == [
        "The log says: KeyError: 'next' Then: ValueError: No such model type. Update it."
    ]


@pytest.mark.parametrize(
    "log",
    [
        [*READY, *logged(API, "ERROR", raised("PermissionError: [Errno 13] Permission denied: '/x'"))],
        [*logged(ENGINE, "WARNING", raised("RuntimeError: CUDA error: out of memory")), *WORKING],
        [*raised("ModuleNotFoundError: No module named 'x'"), *WORKING],
    ],
)
def test_a_server_that_lives_has_no_cause_of_death(log):
    assert messages([*BANNER, *log]) == []


def test_an_error_that_was_survived_is_not_given_as_the_cause():
    (message,) = messages([*BANNER, *raised("ImportError: x"), *WORKING, *PARENT])
    assert message.startswith("The log doesn't say why the server died.")


@pytest.mark.parametrize(
    ("lines", "quoted"),
    [
        (
            [
                "0.00.900.001 E load_x: the flux is negative",
                "0.00.900.002 E srv main: exiting due to an error",
            ],
            "load_x: the flux",
        ),
        (
            ["src/llama.cpp:168: GGML_ASSERT(flux > 0) failed", "llama_context: graph nodes = 450"],
            "src/llama.cpp:168",
        ),
        (
            ["terminate called after throwing an instance of 'std::out_of_range'", "  what():  no flux"],
            "what():  no flux",
        ),
    ],
)
def test_a_native_server_s_first_error_is_quoted(lines, quoted):
    survived = [
        "0.00.100.001 E load_backend: failed to find a backend",
        "0.00.200.001 I load_tensors: loading",
    ]
    (message,) = messages([*survived, *lines])
    assert message.startswith(f"The log says: {quoted}")


@pytest.mark.parametrize(
    ("error", "code", "fix"),
    [
        (
            "ValueError: max_num_seqs (256) exceeds available Mamba cache blocks (161).",
            "kv-cache-too-small",
            "slots to 161",
        ),
        (
            "ValueError: attention heads (64) must be divisible by tensor parallel size (3).",
            "tensor-parallel-uneven",
            "of 64",
        ),
        ("PermissionError: [Errno 13] Permission denied: '/.triton'", "permission-denied", "/.triton"),
        (
            "RuntimeError: Worker failed with error 'Could not find nvcc', please check the stack trace",
            "compiler-missing",
            "compiler",
        ),
        ("RuntimeError: CUDA error: no kernel image is available", "gpu-unsupported", "newer"),
        ("RuntimeError: NCCL error: unhandled cuda error", "gpu-link-failed", "NCCL_DEBUG"),
        (
            "RuntimeError: NCCL error: unhandled cuda error\nLast error:\nCuda failure 'out of memory'",
            "gpu-out-of-memory",
            "gpu_memory",
        ),
        (SEE_ABOVE.replace("{}", "{'EngineCore': -9}"), "host-out-of-memory", "OOM killer"),
    ],
)
def test_a_rule_adds_the_fix(error, code, fix):
    (finding,) = diagnose([*BANNER, *logged(ENGINE, "ERROR", raised(*error.splitlines()))]).findings
    assert finding.code == code and fix in finding.fix
