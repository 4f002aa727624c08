"""Vision models on real trainer ranks, against the processors and the models of transformers."""

import functools
import os
import pickle
import random
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

import families
import pictures
from jobs import SUPPORT
from pictures import FAMILIES, picture, turn
from slurm_rl.config.data import Reading
from slurm_rl.config.schema import TOWER, Lora, Trainer, TrainerParallel
from slurm_rl.coordinator.__main__ import open_tokenizer
from slurm_rl.coordinator.images import ImageProcessor
from slurm_rl.data.examples import example_of
from slurm_rl.data.images import ImageReader
from slurm_rl.data.pixels import tower_inputs
from slurm_rl.data.transcripts import Transcriber
from slurm_rl.models import load_spec, load_vision
from slurm_rl.models.folder import check_tensors
from slurm_rl.models.vision import with_tower
from slurm_rl.types import Episode, Image, Placed, TrainingSample
from slurm_rl.weights import export

pytestmark = pytest.mark.engines

LAYOUTS = {
    "one": (1, {}),
    "tp and cp": (4, dict(tp=2, cp=2)),
    "pp and dp": (4, dict(pp=2)),
}
CHOSEN = os.environ.get("LAYOUTS", ",".join(LAYOUTS)).split(",")
TRAINER = Trainer(precision="fp32", micro_batch_tokens=300, lr=0.01, adam_eps=0.01, max_grad_norm=1e6, train_tower=True)
WIDE, OTHER, TALL = picture(0), picture(1), picture(2, 20, 50)
CHATS = [
    # A group, whose prompt is computed once, and then the same tokens around another picture.
    [turn("user", "say ", WIDE, " waa"), turn("assistant", "1 2 3")],
    [turn("user", "say ", WIDE, " waa"), turn("assistant", "4 5")],
    [turn("user", "say ", OTHER, " waa"), turn("assistant", "4 5")],
    [turn("user", "say wab"), turn("assistant", "6")],
    # One picture twice in a row, and another in a later turn.
    [turn("user", TALL, TALL), turn("assistant", "7 8"), turn("user", "wac ", WIDE), turn("assistant", "9 0 1")],
]
ADVANTAGES = [1.0, -0.5, 0.7, 0.3, -1.2]


def episodes(folder):
    transcriber = Transcriber(open_tokenizer(folder), Reading(), folder, vision=load_vision(folder))
    examples = (example_of({"messages": chat}, "demonstrations", Reading(), ImageReader()) for chat in CHATS)
    samples = map(transcriber.samples, examples)
    return [Episode(own, advantage=advantage) for own, advantage in zip(samples, ADVANTAGES, strict=True)]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    for family in FAMILIES:
        pictures.save(root / family, family)
    return root


@pytest.fixture(scope="module")
def root(folders):
    def case(family, **changes):
        own, processor = episodes(folders / family), ImageProcessor(folders / family, load_vision(folders / family))
        pixels = {image: future.result() for image, future in processor.submit_all(own).items()}
        trainer = TRAINER.model_copy(update=changes)
        return SimpleNamespace(model=folders / family, episodes=own, pixels=pixels, trainer=trainer)

    plan = {name: {one: case(one, recompute_activations=name != "one") for one in FAMILIES} for name in CHOSEN}
    plan["one"]["frozen"] = case("qwen3_vl", train_tower=False)
    plan["one"]["lora"] = case("qwen3_vl", train_tower=False, lora=Lora(), recompute_activations=True)
    plan["one"] |= {f"bf16 {family}": case(family, precision="bf16") for family in FAMILIES}
    plan = {name: (LAYOUTS[name][0], TrainerParallel(**LAYOUTS[name][1]), cases) for name, cases in plan.items()}
    (folders / "cases").write_bytes(pickle.dumps(plan))
    command = [sys.executable, SUPPORT / "tower_ranks.py", folders]
    subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
    return folders


@functools.cache
def expected(folder, tower=True, dtype=torch.float32):
    """Each chat's log-probs, and the model after one step, by transformers alone."""
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype, experts_implementation="eager")
    processor = AutoProcessor.from_pretrained(folder)
    processor.tokenizer = open_tokenizer(folder)  # for Qwen3.5, AutoTokenizer would rebuild it as another kind
    for name, parameter in model.named_parameters():
        parameter.requires_grad_((tower or "visual" not in name) and not name.endswith("mlp.gate.weight"))
    found = []
    for chat, (sample,) in zip(CHATS, (one.samples for one in episodes(folder)), strict=True):
        given = pictures.inputs(processor, chat).to(dtype)
        assert given["input_ids"][0].tolist() == sample.prompt + sample.reply
        found.append(pictures.logprobs(model, given)[-len(sample.reply) :][sample.loss_mask or slice(None)])
    terms = [-advantage * (one - one.detach()).exp() for advantage, one in zip(ADVANTAGES, found, strict=True)]
    torch.cat(terms).mean().backward()
    trained = [one for one in model.parameters() if one.requires_grad]
    norm = torch.nn.utils.get_total_norm([one.grad for one in trained]).item()
    before = {name: one.clone() for name, one in model.state_dict().items()}
    torch.optim.AdamW(trained, lr=0.01, eps=0.01, weight_decay=0).step()
    steps = {name: one - before[name] for name, one in model.state_dict().items()}
    return SimpleNamespace(logprobs=[one.detach() for one in found], norm=norm, before=before, steps=steps)


def trained(root, layout, case, family, out, trainer=TRAINER):
    """What our ranks reported, and the weights of their export as transformers loads them."""
    spec = with_tower(load_spec(root / family), load_vision(root / family), root / family)
    export.export(root / family, spec, trainer, root / layout / case, out, torch.float32)
    check_tensors(out, spec)
    model, report = AutoModelForImageTextToText.from_pretrained(out, output_loading_info=True)
    assert not any(report.values()), report
    return torch.load(root / layout / "results", weights_only=False)[case], model.state_dict()


@pytest.mark.parametrize("layout", CHOSEN)
@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_and_the_step_of_a_trained_tower_equal_those_of_transformers(root, tmp_path, layout, family):
    theirs, (result, weights) = expected(root / family), trained(root, layout, family, family, tmp_path / "out")
    assert (theirs.logprobs[1] - theirs.logprobs[2]).abs().max() > 0.01  # the picture matters
    torch.testing.assert_close(result["before"], theirs.logprobs, atol=1e-4, rtol=0)
    assert result["metrics"]["grad_norm"] == pytest.approx(theirs.norm, rel=1e-4)
    steps = {name: one - theirs.before[name] for name, one in weights.items()}
    torch.testing.assert_close(steps, theirs.steps, atol=2e-6, rtol=0)
    assert max(one.abs().max() for name, one in steps.items() if "patch_embed" in name) > 1e-4


def test_the_tower_is_frozen_by_default_and_stays_out_of_checkpoints(root, tmp_path):
    trainer = TRAINER.model_copy(update={"train_tower": Trainer().train_tower})
    theirs, (result, weights) = (
        expected(root / "qwen3_vl", False),
        trained(root, "one", "frozen", "qwen3_vl", tmp_path / "out", trainer),
    )
    assert result["metrics"]["grad_norm"] == pytest.approx(theirs.norm, rel=1e-4)
    torch.testing.assert_close(
        {name: one - theirs.before[name] for name, one in weights.items()}, theirs.steps, atol=2e-6, rtol=0
    )
    assert not [name for name in families.tiny.tensors(root / "one" / "frozen") if TOWER in name]


def test_adapters_learn_from_images_and_leave_the_tower_alone(root, tmp_path):
    trainer = TRAINER.model_copy(update={"train_tower": False, "lora": Lora()})
    theirs, (result, weights) = (
        expected(root / "qwen3_vl"),
        trained(root, "one", "lora", "qwen3_vl", tmp_path / "out", trainer),
    )
    torch.testing.assert_close(result["before"], theirs.logprobs, atol=1e-4, rtol=0)
    changed = {name for name, one in weights.items() if not one.equal(theirs.before[name])}
    assert changed == {name for name in weights if "language_model" in name and name.endswith("_proj.weight")}


@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_is_about_as_close_to_fp32_as_in_transformers(root, family):
    theirs, result = expected(root / family), torch.load(root / "one" / "results", weights_only=False)[f"bf16 {family}"]
    rounded = expected(root / family, dtype=torch.bfloat16).logprobs
    ours, usual = ((torch.cat(one) - torch.cat(theirs.logprobs)).abs().mean() for one in (result["before"], rounded))
    assert ours < 2 * usual
    assert result["metrics"]["grad_norm"] == pytest.approx(theirs.norm, rel=0.05)


@pytest.mark.parametrize("max_tokens", [None, 21])
@pytest.mark.parametrize("family", FAMILIES)
def test_an_image_of_any_size_gets_the_tokens_and_the_pixels_of_the_models_processor(folders, family, max_tokens):
    vision, rng = load_vision(folders / family, max_tokens), random.Random(0)
    ours, theirs = ImageProcessor(folders / family, vision), AutoProcessor.from_pretrained(folders / family)
    sizes = [(64, 32), (32, 96), (1, 1), (12, 12), *((rng.randint(3, 150), rng.randint(3, 150)) for _ in range(60))]
    for size in sizes:
        image, text = picture(0, *size), vision.expand(*size)
        made = theirs(
            text=vision.placeholder, images=[image], add_special_tokens=False, return_tensors="pt", **vision.processor
        )
        assert theirs.tokenizer.encode(text, add_special_tokens=False) == made["input_ids"][0].tolist(), size
        assert text.count(vision.token) <= (max_tokens or 1000)
        pixels = tower_inputs(ours.submit(Image(pictures.url(image))).result().content, "cpu", torch.float32)
        torch.testing.assert_close(pixels["pixel_values"].flatten(), made["pixel_values"].flatten(), atol=1e-6, rtol=0)


def test_an_image_is_processed_once_while_any_sample_has_it(folders):
    processor = ImageProcessor(folders / "gemma3", load_vision(folders / "gemma3"))
    first = processor.submit(image := Image(pictures.url(WIDE)))
    assert processor.submit(replace(image)) is first
    processor.forget([Episode([TrainingSample([], [], [], images=(Placed(replace(image), 0, 1),))])])
    assert (second := processor.submit(image)) is not first
    del image
    assert processor.submit(Image(pictures.url(WIDE))) is not second
