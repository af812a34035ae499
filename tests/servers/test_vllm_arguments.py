"""vLLM's own parser, and what its package says when hostagent asks it."""

import json

import pytest

from hostagent.cli import offline
from hostagent.locations import of_user
from hostagent.revision import Image
from hostagent.runtimes import RUNTIMES
from hostagent.runtimes.flags import Flags
from tests.runtimes.test_arguments import EVERY_VLLM_KEY
from tests.runtimes.test_drafts import VLLM_DRAFTS
from tests.samples import SHIPPED, VLLM, revision_of
from tests.servers import builds, images, native

pytestmark = [pytest.mark.servers, pytest.mark.parametrize("release", builds.VLLM_RELEASES)]

PARSE = """
import json, sys
from vllm.config import SpeculativeConfig
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser, serve = FlexibleArgumentParser(), ServeSubcommand()
serve.subparser_init(parser.add_subparsers(dest="subparser"))
for arguments in json.loads(sys.argv[1]):
    serve.validate(parsed := parser.parse_args(["serve", *arguments]))
    assert set(parsed.speculative_config or ()) <= SpeculativeConfig.__dataclass_fields__.keys()
    print("parsed", parsed.max_model_len, parsed.tensor_parallel_size)
"""


def ask(release, entrypoint, args):
    return native.Podman(None).output_of(Image("x", images.vllm(release).id), entrypoint, args)


def test_it_takes_every_reference_profile_every_key_and_every_draft(folder, release):
    units = (offline.render(of_user()._replace(config=path.parent), path.stem) for path in SHIPPED)
    runs = [run.args for run in map(native.podman_run, units) if run.entrypoint == ["vllm", "serve"]]
    runs += [revision_of({**VLLM, **EVERY_VLLM_KEY, "draft": draft}).args for draft, _ in VLLM_DRAFTS]
    output = ask(release, ["python3"], ["-c", PARSE, json.dumps(runs)])
    parsed = [line for line in output.splitlines() if line.startswith("parsed")]
    assert parsed == [*["parsed 131072 4"] * 2, "parsed 2048 1", *["parsed 8192 2"] * len(VLLM_DRAFTS)], (
        output
    )


def test_it_gives_its_release_and_its_flags_with_no_gpu(release):
    runtime = RUNTIMES["vllm"]
    described = runtime.read_release("nightly", ask(release, *runtime.release_query(None)))
    assert described == runtime.release_of_tag(f"v{release}")
    listed = runtime.read_flags(ask(release, *runtime.flags_query(())))
    given = Flags(revision_of({**VLLM, **EVERY_VLLM_KEY, "draft": {"method": "mtp"}}).args).all
    assert {flag.name for flag in given} <= listed
