"""What vLLM is told, and what is mended in it."""

import subprocess
import sys

import pytest
import torch

import families
import tiny
from rig import PROMPT, serving
from slurm_rl.types import Sampling

pytestmark = pytest.mark.engines

CHECKS = """
import sys, torch
from types import SimpleNamespace
from unittest import mock
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from slurm_rl.generator import compat
from slurm_rl.models import load_spec

parser, spec = compat.cli_args.make_arg_parser(FlexibleArgumentParser()), load_spec(sys.argv[1])
if compat.DEVICE == "cpu":
    asked = AttentionBackendEnum[compat.default_options(parser, spec, colocated=False, fp8=False)["attention_backend"]]
    with mock.patch.object(torch.cpu, "_is_amx_tile_supported", lambda: True):
        latent = SimpleNamespace(use_sparse=False, use_mla=True, kv_cache_dtype=None)
        print(*(compat.current_platform.get_attn_backend_cls(one, latent).split(".")[-2] for one in (None, asked)))

from vllm.v1.engine.core import EngineCore, EngineCoreProc
from vllm.v1.executor import uniproc_executor
from slurm_rl.install import patches
assert compat.applies(patches.OWN_BUFFERS) != hasattr(EngineCoreProc, "_send_msg_tracking_payload")
assert compat.applies(patches.FILE_MEETING) != hasattr(uniproc_executor, "get_file_store_init_method")
unpatched = compat.Scheduler.__init__, EngineCore.__init__, compat.MsgpackEncoder.encode_into
with mock.patch.object(compat.vllm, "__version__", "0.99.0"):
    compat.hold_tokens_until_the_end(), compat.install_decode_graphs(), compat.never_reuse_output_buffers()
    print(*compat.describe_patches())
assert unpatched == (compat.Scheduler.__init__, EngineCore.__init__, compat.MsgpackEncoder.encode_into)

with mock.patch.object(compat.vllm, "__version__", "0.26.0"):
    compat.never_reuse_output_buffers()
encoder, buffer = compat.MsgpackEncoder(), bytearray()
(waiting,) = encoder.encode_into(list(range(50_000)), buffer)
before = bytes(waiting)
encoder.encode_into([1], buffer)
print(bytes(waiting) == before)
"""


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    model = families.save(tmp_path_factory.mktemp("model"), "deepseek_v3")
    return subprocess.run([sys.executable, "-c", CHECKS, model], check=True, capture_output=True, text=True).stdout


def test_a_cpu_with_amx_gets_the_latent_attention_that_takes_fp32(found):
    if "_mla" not in found:
        pytest.skip("needs the CPU build of vLLM")
    assert "amx_mla cpu_mla" in found


@pytest.mark.long
def test_latent_attention_without_yarn_has_the_logprobs_of_transformers(tmp_path):
    plain = dict(rope_parameters={"rope_type": "default", "rope_theta": 10000.0})
    config = tiny.save_config(tmp_path, families.save(tmp_path / "model", "deepseek_v3", **plain))
    with serving(config, []) as rig:
        rig.sync(families.as_sent("deepseek_v3", (model := families.model("deepseek_v3", 1, **plain)).state_dict()))
        (reply,) = rig.all([rig.replicas[0].generate(PROMPT, Sampling(24, 1.0, [], seed=1))])
    gaps = (tiny.reply_logprobs(model, PROMPT, list(reply.tokens)) - torch.tensor(reply.logprobs)).abs()
    assert gaps.median() < 0.03 if torch.cuda.is_available() else gaps.max() < 1e-4


def test_an_output_that_waits_to_be_sent_is_not_overwritten_by_the_next(found):
    assert found.split()[-1] == "True"


def test_a_release_that_no_patch_suits_gets_none_and_says_so(found):
    assert "With vLLM 0.99.0, the scheduler's fast path is off" in found
