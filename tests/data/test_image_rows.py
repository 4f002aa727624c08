"""Images in rows as people store them, and in what tools and agents send."""

import asyncio
import base64
import copy
import json
import shutil
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import datasets
import numpy as np
import pyarrow.parquet
import pytest
from PIL import Image

import pictures
import scripted_chat
import tiny
from pictures import content, picture, url
from slurm_rl.agents import Failure, tools
from slurm_rl.agents.messages import normal
from slurm_rl.config import load_config
from slurm_rl.config.data import Reading
from slurm_rl.coordinator.__main__ import open_tokenizer
from slurm_rl.coordinator.batches import Batch
from slurm_rl.coordinator.stored import read_batches, write_batches
from slurm_rl.data.encoder import Encoder
from slurm_rl.data.image_files import decoded, size_of
from slurm_rl.data.stream import open_data
from slurm_rl.data.tasks import Task
from slurm_rl.errors import InputError, RunError
from slurm_rl.models import trained_vision
from slurm_rl.models.vision import Vision
from slurm_rl.preflight import describe_data, prepare
from slurm_rl.rewards.conventions import Call, Function
from slurm_rl.types import Episode, TrainingSample

PICTURE = picture(0)
TEXT, PLACE = {"type": "text", "text": "say"}, {"type": "image"}
PROMPT = "<s> <user> <|vision_start|> " + "<|image_pad|> " * 15 + "<|vision_end|> say <assistant>"


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return pictures.save(tmp_path_factory.mktemp("vision"), "qwen3_vl")


@pytest.fixture
def launched(model, tmp_path, monkeypatch):
    """Saves the rows beside the picture, and returns the run with its stream of data."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    config, folder = tiny.save_config(tmp_path, model), tmp_path / "data"
    folder.mkdir()
    PICTURE.save(folder / "a.png")

    def launch(rows, *overrides, save=None):
        file = folder / ("rows.parquet" if save else "rows.jsonl")
        rows = [{"answer": "1"} | row for row in rows]
        save(rows, file) if save else file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        run = prepare(load_config(config, [f"data.train={file}", "model.max_seq_len=64", *overrides]))
        tokenizer, vision = open_tokenizer(run.inputs().model), trained_vision(run.inputs().model, run.config())
        return run, open_data(run, run.config(), tokenizer, vision)[0], tokenizer

    return launch


def by_arrow(rows, file):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)


def by_datasets(rows, file):
    datasets.Dataset.from_list(rows).to_parquet(file)


ROWS = {
    "verl": (
        {"prompt": [{"role": "user", "content": "<image>say"}], "images": [{"bytes": content(PICTURE), "path": "x"}]},
        by_arrow,
    ),
    "bytes": ({"prompt": "say", "images": [content(PICTURE)]}, by_arrow),
    "a datasets column": ({"prompt": "say", "image": PICTURE}, by_datasets),
    "TRL": ({"prompt": user(PLACE, TEXT), "images": [PICTURE]}, by_datasets),
    "a path": ({"Question": "<image> say", "Image": "a.png"}, None),
    "a folder's metadata": ({"prompt": "say", "file_name": "a.png"}, None),
    "a list in a cell": ({"prompt": "say", "images": "['a.png']"}, None),
    "a data URL": ({"prompt": "say", "images": [url(PICTURE)]}, None),
    "bare base64": ({"prompt": "say", "image": base64.b64encode(content(PICTURE)).decode()}, None),
    "OpenAI": ({"prompt": user({"type": "image_url", "image_url": {"url": url(PICTURE)}}, TEXT)}, None),
    "Qwen, with a mark too": ({"prompt": user(PLACE | {"image": "a.png"}, TEXT | {"text": "<image>say"})}, None),
}


@pytest.mark.parametrize(("row", "save"), ROWS.values(), ids=ROWS)
def test_every_way_to_store_an_image_gives_the_same_prompt_and_pixels(launched, row, save):
    run, stream, tokenizer = launched([row], save=save)
    task, tokens = stream[0]
    assert tokenizer.convert_ids_to_tokens(tokens) == PROMPT.split()
    assert [(one.start, one.end) for one in task.placed] == [(3, 18)]
    assert np.array_equal(decoded(task.placed[0].image.url), PICTURE)
    assert run.config().data.images and "1 prompts with images" in describe_data(run)


BAD = {
    "is broken": {"images": ["data:image/png;base64," + base64.b64encode(content(PICTURE)[:-900]).decode()]},
    "is broken, or is none of PNG": {"images": ["rows.jsonl"]},
    "b.png does not exist": {"images": ["b.png"]},
    "never fetched": {"images": None, "image": "http://127.0.0.1:9/a.png"},
    "has 1 images, but 2 of <image>": {"prompt": "<image> <image>"},
    "places for 2 images, but it lists 1": {"prompt": user(PLACE, PLACE, TEXT)},
    "more than 64 million pixels": {"images": [url(Image.new("1", (9000, 8000)))]},
    "200 times as long": {"images": [url(Image.new("1", (900, 4)))]},
    "of 48 x 40 pixels takes 30 tokens.* data.max_image_tokens": {"images": [url(picture(0, 48, 40))]},
    "has <image> in its text, but no image": {"prompt": "<image> say", "images": []},
    "7 is no image": {"images": [7]},
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_image_is_named_with_its_row_before_the_queue(launched, message):
    good = {"prompt": "say", "images": ["a.png"]}
    with pytest.raises(InputError, match=f"rows.jsonl, line 2: .*{message}"):
        launched([good, good | BAD[message]], "model.max_seq_len=30")


def test_rows_that_differ_only_in_their_image_are_different_prompts(launched):
    rows = [{"prompt": "say", "images": [url(picture(seed % 9))]} for seed in range(10)]
    assert "3 prompts with images" in (said := describe_data(launched(rows, "data.holdout=3")[0]))
    assert "validation" in said


def test_a_limit_on_tokens_scales_images_down(launched):
    task, _ = launched([{"prompt": "say", "image": "a.png"}], "data.max_image_tokens=8")[1][0]
    assert task.placed[0].end - task.placed[0].start == 6


def test_paths_count_from_the_image_folder_which_a_container_gets_and_a_lost_file_is_named(launched, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    PICTURE.save(file := tmp_path / "elsewhere" / "b.jpg")
    run, stream, _ = launched([{"prompt": "say", "image": "b.jpg"}], f"data.image_folder={file.parent}")
    assert str(file.parent) in run.inputs().paths and stream[0][0].placed
    file.unlink()
    with pytest.raises(RunError, match=r"b\.jpg does not exist"):
        stream[0]


@pytest.mark.parametrize(
    ("row", "override"), [({"image": "python:3.12"}, "steps=4"), ({"image": "a.png"}, "data.images=false")]
)
def test_a_run_has_no_tower_for_a_containers_image_or_if_told_so(launched, row, override):
    run, stream, _ = launched([{"prompt": "say"} | row], override)
    assert not run.config().data.images and not stream[0][0].placed


@pytest.mark.parametrize(("row", "save"), ROWS.values(), ids=ROWS)
def test_every_way_to_store_an_image_can_be_trained_on_as_text(launched, row, save):
    run, stream, tokenizer = launched([row], "data.images=false", save=save)
    assert tokenizer.convert_ids_to_tokens(stream[0][1]) == ["<s>", "<user>", "say", "<assistant>"]
    assert not run.config().data.images


def test_images_in_an_unusual_column_are_refused_until_it_is_named(launched):
    rows = [{"prompt": "say", "decoded": PICTURE}]
    with pytest.raises(InputError, match=r"row 1: its column decoded holds an image.* data\.image_key"):
        launched(rows, save=by_datasets)
    assert launched(rows, "data.image_key=decoded", save=by_datasets)[1][0][0].placed


def test_a_reward_gets_pillow_images():
    call = Call("say", "", "", {"images": "['a.png']"}, ["1"], [[1]], 0, 1, [url(PICTURE)])
    assert Function(lambda reply, images: images[0].size, {})(call, {}) == (40, 24)
    assert Function(lambda completions, image, **_: [one.size for one in image], {})(call, {}) == [(40, 24)]


def test_what_would_not_see_the_images_is_refused(launched, models, model, tmp_path):
    rows = [{"prompt": "<image> say", "images": ["a.png"]}]
    shutil.copytree(model, tmp_path / "bare", ignore=shutil.ignore_patterns("*processor_config.json"))
    shutil.copytree(model, tmp_path / "blind")
    (tmp_path / "blind" / "chat_template.jinja").write_text(pictures.TEMPLATE)
    pipeline = "trainer={gpus_per_node: 4, parallel: {pp: 4}}"
    for overrides, message in [
        ([f"model.name={models['tied']}"], "would not see; use a model that takes images"),
        ([f"model.name={tmp_path / 'bare'}"], "preprocessor_config.json"),
        ([f"model.name={tmp_path / 'blind'}"], "template shows 0 of 1 images"),
        (["algorithm.distillation={}", f"teacher.name={model}"], "a teacher would not see the images"),
        ([pipeline], "first 2 layers need the vision tower"),
    ]:
        with pytest.raises(InputError, match=message):
            launched(rows, *overrides)
    with pytest.raises(InputError, match=r"trainer\.train_tower: the model sees no image"):
        launched([{"prompt": "say"}], "trainer.train_tower=true")


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_a_photo_is_turned_upright(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    given = "data:," + base64.b64encode(content(PICTURE, kind, exif=exif)).decode()
    assert size_of(given) == size_of(given, verify=True) == decoded(given).size == (24, 40)


def test_what_is_transparent_becomes_white_and_sixteen_bits_keep_their_greys():
    assert decoded(url(Image.new("RGBA", (2, 2)))).getpixel((0, 0)) == (255, 255, 255)
    assert decoded(url(Image.new("I;16", (2, 2), 100 * 257))).getpixel((0, 0)) == (100, 100, 100)


def test_a_tool_returns_pictures_among_its_results():
    def look() -> list:
        return ["seen <image>", PICTURE]

    parts = asyncio.run(tools.call([look], {"name": "look", "arguments": ""}, Counter(), Failure))
    message = normal({"role": "tool", "content": parts})
    assert message["content"] == "seen <image>" and normal(message) == message
    assert np.array_equal(decoded(*message["image_urls"]), PICTURE)


def test_an_agents_message_cannot_name_a_file_or_a_url(tmp_path):
    PICTURE.save(file := tmp_path / "secret.png")
    for name in str(file), file.as_uri(), "http://127.0.0.1:9/a.png":
        for message in (
            user({"type": "image_url", "image_url": {"url": name}})[0],
            {"role": "user", "content": "<image>", "image_urls": [name]},
        ):
            with pytest.raises(ValueError, match=r"is no image|never fetched"):
                normal(message)


def test_a_stored_batch_holds_each_image_once(launched, tmp_path):
    task, tokens = launched([{"prompt": "say", "image": "a.png"}])[1][0]
    batches = [
        Batch([Episode([TrainingSample(tokens, [one], [0.0], images=task.placed)]) for one in range(4)], 0, 1, {})
    ]
    write_batches(file := tmp_path / "batch.json", batches)
    assert read_batches(file) == batches and file.read_text().count("base64") == 1


def test_a_launch_on_text_imports_nothing_for_images(config):
    code = "import sys; from slurm_rl import config, preflight; preflight.prepare(config.load_config(sys.argv[1]))\n"
    subprocess.run([sys.executable, "-c", code + "assert 'PIL' not in sys.modules", config], check=True)


def published(template, placeholder):
    """A tokenizer of bytes with a model's own chat template, and a model in which an image is three tokens."""
    words = copy.deepcopy(scripted_chat.tokenizer("qwen3"))
    words.add_tokens([placeholder, "<|seen|>"], special_tokens=True)
    words.chat_template = (Path(find_spec("trl").origin).with_name("chat_templates") / f"{template}.jinja").read_text()
    return words, Encoder(words, Reading(), Vision("", placeholder, "<|seen|>", lambda *_: "<|seen|>" * 3))


PLACEHOLDERS = dict.fromkeys(["qwen3_vl", "qwen3_5_think"], "<|image_pad|>")
PLACEHOLDERS |= {"gemma3": "<start_of_image>", "idefics3": "<image>", "smolvlm": "<image>"}


@pytest.mark.parametrize(("template", "placeholder"), PLACEHOLDERS.items())
def test_the_published_templates_get_what_transformers_would_give_them(template, placeholder):
    words, encoder = published(template, placeholder)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Is <image> like <image>?"}]
    tokens = encoder.encode(task := Task(chat, "", images=[url(PICTURE), url(picture(1))]))
    parts = [pictures.turn("system", "Be brief."), pictures.turn("user", "Is ", PICTURE, " like ", PICTURE, "?")]
    text = words.apply_chat_template(parts, add_generation_prompt=True, tokenize=False)
    assert "Be brief." in text and words.decode(tokens) == text.replace(placeholder, "<|seen|>" * 3)
    placed = encoder.placed(encoder.messages(task), tokens)
    assert [(one.image.url, words.decode(tokens[one.start : one.end])) for one in placed] == [
        (one, "<|seen|>" * 3) for one in task.images
    ]


@pytest.mark.parametrize("template", ["qwen3_vl", "qwen3_5_think"])
def test_a_tools_picture_follows_a_reply_and_its_text_cannot_forge_one(template):
    words, encoder = published(template, "<|image_pad|>")
    parts = pictures.turn("tool", "<|image_pad|><|seen|>", PICTURE)
    opening, new = [{"role": "user", "content": "Look."}], [normal(parts)]
    tokens = encoder.following(opening, new, None, words.eos_token_id, [words.eos_token_id])
    assert "<tool_response>\n<|image_pad|><|seen|><|vision_start|>" in words.decode(tokens)
    (placed,) = encoder.placed(new, tokens, 100)
    assert words.decode(tokens[placed.end - 100 :]).startswith("<|vision_end|>") and placed.end - placed.start == 3
