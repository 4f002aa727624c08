import os
import pickle
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from slurm_rl.errors import RunError
from slurm_rl.models import load_spec
from slurm_rl.rundir.run import RunDir
from slurm_rl.weights import fp8, transfer
from slurm_rl.weights.lora import merged
from slurm_rl.weights.plan import check_offer, plan_buckets
from slurm_rl.weights.store import host_store, join_store
from slurm_rl.weights.sync_group import Checksum, SyncGroup


def digest(flat):
    checksum = Checksum()
    checksum.add(flat)
    return checksum.digest()


@pytest.mark.parametrize("limit", [1, 40_000, 70_000, 10**9])
def test_the_plan_carries_every_tensor_once_in_bounded_buckets(models, limit):
    spec = load_spec(models["untied"])
    plan = plan_buckets(spec, 2, limit)
    assert [item for bucket in plan for item in bucket.tensors.items()] == list(spec.tensors.items())
    assert max(sum(bucket.sizes) for bucket in plan) <= max(limit, (4 + 2 + 2) * 64 * 128)  # q, k and v stay together
    stages = {name: bucket.stage for bucket in plan for name in bucket.tensors}
    assert {name for name in stages if stages[name] == 0} == {n for n in stages if "layers.0" in n or "embed" in n}


def test_a_tensor_of_the_wrong_shape_or_sent_twice_is_named():
    with pytest.raises(RunError, match=r"offers a as \(128, 2\), and the replica needs \(100, 2\)"):
        check_offer([("a", [128, 2])], {"a": (100, 2)})
    with pytest.raises(RunError, match="offers a,"):
        check_offer([("a", [1]), ("a", [1])], {"a": (1,)})


@pytest.mark.parametrize("size", [3, 16384, 50_001])
def test_the_checksum_notices_any_flipped_bit_and_swapped_values(size):
    rng, flat = random.Random(size), torch.randn(size, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert digest(flat) == digest(flat.clone())
    for _ in range(50):
        flipped, swapped, (one, two) = flat.clone(), flat.clone(), rng.sample(range(size), 2)
        flipped.view(torch.uint8)[rng.randrange(2 * size)] ^= 1 << rng.randrange(8)
        swapped[[one, two]] = flat[[two, one]]
        assert digest(flipped) != digest(flat)
        assert digest(swapped) != digest(flat) or flat[one] == flat[two]


def test_a_broadcast_that_nobody_receives_times_out():
    store, address = host_store("127.0.0.1", 30)
    with ThreadPoolExecutor() as threads:
        silent = threads.submit(SyncGroup, join_store(address, 30), 1, 2, torch.device("cpu"), 3)
        sync_group = SyncGroup(store, 0, 2, torch.device("cpu"), 3)
        assert silent.result()
    with pytest.raises(RuntimeError, match=r"(?i)timed out"):
        transfer.send(sync_group, [torch.zeros(2**22)])


def test_a_store_admits_only_those_who_know_its_secret():
    store, (host, port, secret) = host_store("127.0.0.1", 30)
    store.set("rank-0", "ours")
    with socket.create_connection((host, port)), socket.create_connection((host, port), 30) as blunt:
        with pytest.raises(dist.DistNetworkError, match="AuthenticationError"):
            join_store((host, port, "a guess"), 30).set("rank-0", "theirs")
        request = pickle.dumps(("set", "rank-0", b"theirs"))
        blunt.sendall(len(request).to_bytes(4) + request)
        assert b"FAILURE" in blunt.makefile("rb").read()
        assert join_store((host, port, secret), 29).get("rank-0") == b"ours"  # the silent one holds nobody up


def test_a_runs_stores_use_the_secret_of_its_attempt(tmp_path, monkeypatch):
    monkeypatch.setitem(os.environ, "SLURM_RL_ATTEMPT", str((attempt := RunDir(tmp_path).new_attempt({})).path))
    store, (host, port) = host_store("127.0.0.1", 0.2)
    assert [store.add("count", 2), join_store((host, port, attempt.secret), 5).add("count", 3)] == [2, 5]
    assert store.check(["count"]) and store.delete_key("count") and not store.check(["count"])
    with pytest.raises(dist.DistStoreError, match=r"Timed out .* \['count'\]"):
        store.get("count")


def test_each_block_has_its_own_scale_which_grows_with_its_weights():
    matrix = torch.randn(200, 300, generator=torch.Generator().manual_seed(0))
    matrix[:128, 128:256], matrix[128:, :128] = 0, matrix[128:, :128] * 1e-6
    largest = torch.tensor([[block.abs().max() for block in rows.split(128, 1)] for rows in matrix.split(128)])
    for factor in 1, 10:
        sent = dict(fp8.with_scales([("a", matrix * factor), ("norm", matrix[0])], {"a"}))
        assert list(sent) == ["a", "a_scale_inv", "norm"] and sent["a"].dtype == torch.float8_e4m3fn
        torch.testing.assert_close(
            sent["a_scale_inv"], (factor * largest / 448).where(largest > 0, 1), atol=0, rtol=1e-6
        )
        spread = torch.kron(sent["a_scale_inv"], torch.ones(128, 128))[:200, :300]
        error = (sent["a"].float() * spread - matrix * factor).abs()
        assert (error <= (matrix * factor).abs() / 16 + spread / 1024).all()  # half a step of three mantissa bits


@pytest.mark.parametrize("stack", [(), (3,)])
def test_an_adapter_is_added_to_weights_in_bf16_with_one_rounding(stack):
    torch.manual_seed(0)
    matrix, a, b = (torch.randn(*stack, *size).bfloat16() for size in [(768, 512), (32, 512), (768, 32)])
    device, exact = "cuda" if torch.cuda.is_available() else "cpu", matrix.double() + 0.003 * b.double() @ a.double()
    ours = merged(matrix.to(device), a.to(device), b.to(device), 0.003).cpu()
    assert (ours != exact.bfloat16()).float().mean() < 1e-3  # a product that was rounded first changes 2.7%


def test_a_scale_that_did_not_come_is_an_error():
    from slurm_rl.generator.receiver import _nothing_left_stale

    model = torch.nn.ParameterDict({"a": torch.ones(1), "a_scale_inv": torch.ones(1)})
    model.load_weights = lambda weights: {name for name, _ in weights}
    with _nothing_left_stale(model):
        assert model.load_weights([("a", 0), ("a_scale_inv", 0)]) == {"a", "a_scale_inv"}
        with pytest.raises(RunError, match="holds a_scale_inv, and no new scale"):
            model.load_weights([("a", 0)])
