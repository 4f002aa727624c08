"""An environment that answers the model's first message with a picture."""

from PIL import Image

from slurm_rl.agents import Environment


class Looking(Environment):
    async def respond(self, message):
        self.figures["looks"] += 1
        image = Image.effect_mandelbrot((48, 30), (-2, -1, 1, 1), 5 + len(message["content"]))
        parts = [{"type": "text", "text": "wad "}, {"type": "image", "image": image}]
        return [{"role": "user", "content": parts}] if self.figures["looks"] == 1 else []

    async def reward(self, messages):
        return float(len(messages[-1]["content"]) % 3)
