"""Draws pictures of one to six circles, and writes the rows that ask how many there are: python draw.py"""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

HERE, RNG = Path(__file__).parent, random.Random(0)
QUESTION = "<image>How many circles are in the picture? Answer with a number."


def draw(number: int) -> dict[str, object]:
    image, count = Image.new("RGB", (256, 256), "white"), number % 6 + 1
    for cell in RNG.sample(range(16), count):
        centre = [64 * place + RNG.randint(26, 38) for place in divmod(cell, 4)]
        ImageDraw.Draw(image).circle(centre, RNG.randint(14, 24), RNG.choice(["red", "green", "blue", "orange"]))
    image.save(HERE / (path := f"pictures/{number}.png"))
    return {"prompt": QUESTION, "images": [path], "answer": str(count)}


(HERE / "pictures").mkdir(exist_ok=True)
rows = [draw(number) for number in range(2700)]
train, validation = rows[:2400], rows[2400:]
# The same answers with other rows' pictures. A model that looks at them can only guess here.
shuffled = [
    row | {"images": other["images"]} for row, other in zip(validation, RNG.sample(validation, 300), strict=True)
]
for name, some in ("train", train), ("validation", validation), ("shuffled", shuffled):
    (HERE / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in some))
