"""Generate a seeded synthetic dataset of street scenes, by day or at dusk."""

from functools import partial
from pathlib import Path
from typing import Literal

import cv2
import numpy as np
from PIL import Image, ImageDraw
from pydantic import Field

from ddb.core.base_config import BaseConfig
from ddb.core.parallel import threaded_map

CLASSES = ("sky", "building", "road", "sidewalk", "vegetation", "car", "person", "pole")
HEIGHT, WIDTH = 192, 384  # drawn at this size, and saved at half of it
Color = tuple[int, ...]
Point = tuple[float, float]


class SyntheticConfig(BaseConfig):
    look: Literal["day", "dusk"]
    train: int = Field(ge=1, le=100_000)
    val: int = Field(ge=0, le=100_000)
    seed: int = Field(ge=0)


def write_synthetic_dataset(config: SyntheticConfig, directory: Path) -> None:
    splits = {"train": range(config.train), "val": range(config.train, config.train + config.val)}
    for split, indices in splits.items():
        for kind in ("images", "masks"):
            (directory / split / kind).mkdir(parents=True, exist_ok=True)
        list(threaded_map(partial(_write_scene, config, directory / split), indices))
    rows = "".join(f"{name},{value}\n" for value, name in enumerate(CLASSES))
    (directory / "classes.csv").write_text(f"name,value\n{rows}")


def _write_scene(config: SyntheticConfig, directory: Path, index: int) -> None:
    image, mask = StreetScene(
        np.random.default_rng([config.seed, index]), config.look == "dusk"
    ).render()
    Image.fromarray(image).save(directory / "images" / f"{index:05}.png", compress_level=1)
    Image.fromarray(mask).save(directory / "masks" / f"{index:05}.png", compress_level=1)


class StreetScene:
    """A street in one-point perspective, drawn back to front.

    An object is at `offset` (road half-widths from the center) and `scale` (0 at the horizon, 1
    at the bottom edge); its size in pixels is proportional to `scale`.
    """

    def __init__(self, rng: np.random.Generator, dusk: bool) -> None:
        self.rng, self.is_dusk = rng, dusk
        self.layers = [Image.new(mode, (WIDTH, HEIGHT)) for mode in ("RGB", "L", "RGB")]
        self.color_layer, self.label_layer, self.emission_layer = (
            ImageDraw.Draw(layer) for layer in self.layers
        )
        self.horizon = HEIGHT * rng.uniform(0.48, 0.6)
        self.center = WIDTH * rng.uniform(0.35, 0.65)
        self.road_half_width = WIDTH * rng.uniform(0.3, 0.42)

    def render(self) -> tuple[np.ndarray, np.ndarray]:
        """The (H, W, 3) image and its (H, W) mask."""
        self._draw_ground()
        self._draw_buildings()
        objects = []
        for draw, count, offsets, scales in (
            (self._draw_tree, 3, (1.5, 2.0), (0.15, 0.6)),
            (self._draw_lamp, 3, (1.08, 1.2), (0.25, 0.8)),
            (self._draw_person, 4, (0.9, 1.5), (0.3, 0.85)),
            (self._draw_car, 3, (0.2, 0.7), (0.2, 0.85)),
        ):
            for _ in range(self.rng.integers(count - 1, count + 2)):
                offset = self.rng.uniform(*offsets) * self.rng.choice([-1, 1])
                objects.append((self.rng.uniform(*scales), offset, draw))
        for scale, offset, draw in sorted(objects, key=lambda entry: entry[0]):
            draw(*self._project_point(offset, scale), scale)
        return self._composite_layers()

    def _project_point(self, offset: float, scale: float) -> Point:
        x = self.center + offset * scale * self.road_half_width
        return x, self.horizon + scale * (HEIGHT - self.horizon)

    def _jitter_color(self, color: Color, std: float = 10) -> Color:
        shifted = self.rng.normal(color, std / 2) + self.rng.normal(0, std)
        return tuple(shifted.clip(0, 255).astype(int).tolist())

    def _draw_shape(
        self, kind: str, name: str, points: list[Point], color: Color, emission: Color = (0, 0, 0)
    ) -> None:
        """Draw a shape on all layers. `emission` is the light that it emits at dusk."""
        for layer, fill in (
            (self.color_layer, color),
            (self.label_layer, CLASSES.index(name)),
            (self.emission_layer, emission),
        ):
            getattr(layer, kind)(points, fill=fill)

    def _draw_box(
        self,
        name: str,
        x: float,
        y: float,
        width: float,
        height: float,
        color: Color,
        emission: Color = (0, 0, 0),
    ) -> None:
        """Draw a rectangle whose bottom center is (x, y)."""
        self._draw_shape(
            "rectangle", name, [(x - width / 2, y - height), (x + width / 2, y)], color, emission
        )

    def _draw_disk(
        self,
        name: str,
        x: float,
        y: float,
        radius: float,
        color: Color,
        emission: Color = (0, 0, 0),
    ) -> None:
        self._draw_shape(
            "ellipse", name, [(x - radius, y - radius), (x + radius, y + radius)], color, emission
        )

    def _draw_ground(self) -> None:
        grass = self._jitter_color((96, 140, 70))
        self._draw_box("vegetation", WIDTH / 2, HEIGHT, WIDTH, HEIGHT - self.horizon, grass)
        project = self._project_point
        for name, edge, color in (("sidewalk", 1.65, (178, 170, 160)), ("road", 1, (96, 97, 104))):
            corners = [project(0, 0), project(-edge, 1), project(edge, 1)]
            self._draw_shape("polygon", name, corners, self._jitter_color(color, 8))
        for step in range(1, 9):
            far, near = (step / 8) ** 2, ((step + 0.5) / 8) ** 2
            dash = [
                project(-0.02, far),
                project(0.02, far),
                project(0.02, near),
                project(-0.02, near),
            ]
            self._draw_shape("polygon", "road", dash, (228, 226, 214))
            for offset in (-1, 1):
                joint = [project(offset, far), project(1.65 * offset, far)]
                self._draw_shape("line", "sidewalk", joint, (140, 134, 126))

    def _draw_buildings(self) -> None:
        walls = [(176, 104, 84), (206, 190, 160), (150, 156, 168), (222, 216, 204), (130, 110, 100)]
        left = -self.rng.uniform(0, 30)
        while left < WIDTH:
            width = self.rng.uniform(34, 70)
            x = left + width / 2
            height = self.rng.uniform(22, 48) + 110 * abs(x - self.center) / WIDTH
            wall = self._jitter_color(walls[self.rng.integers(5)])
            self._draw_box("building", x, self.horizon + 2, width, height, wall)
            glass, step = self._jitter_color((62, 80, 104)), self.rng.uniform(10, 15)
            for y in np.arange(self.horizon - 5, self.horizon - height + step, -step):
                for column in np.arange(left + 8, left + width - 5, step):
                    is_lit = self.rng.random() < 0.4
                    emission = self._jitter_color((230, 180, 90), 20) if is_lit else (0, 0, 0)
                    self._draw_box("building", column, y, step * 0.45, step * 0.55, glass, emission)
            left += width + self.rng.choice([0, 0, 14])

    def _draw_tree(self, x: float, y: float, scale: float) -> None:
        self._draw_box("vegetation", x, y, 10 * scale, 70 * scale, self._jitter_color((92, 66, 44)))
        leaves = self._jitter_color((62, 122, 56))
        for dx, dy in self.rng.normal(0, 15 * scale, (16, 2)):
            color = self._jitter_color(leaves)
            self._draw_disk("vegetation", x + dx, y - 95 * scale + dy, 17 * scale, color)

    def _draw_lamp(self, x: float, y: float, scale: float) -> None:
        metal = self._jitter_color((70, 74, 80))
        self._draw_box("pole", x, y, 2 + 7 * scale, 165 * scale, metal)
        self._draw_disk("pole", x, y - 165 * scale, 2 + 8 * scale, (220, 220, 205), (255, 220, 150))

    def _draw_person(self, x: float, y: float, scale: float) -> None:
        trousers = self._jitter_color((54, 58, 84), 16)
        coat = self._jitter_color((150, 110, 120), 70)
        for leg in (-1, 1):
            self._draw_box("person", x + 6 * leg * scale, y, 9 * scale, 38 * scale, trousers)
        self._draw_box("person", x, y - 36 * scale, 26 * scale, 34 * scale, coat)
        skin = self._jitter_color((200, 156, 126), 22)
        self._draw_disk("person", x, y - 78 * scale, 9 * scale, skin)

    def _draw_car(self, x: float, y: float, scale: float) -> None:
        body = self._jitter_color((130, 120, 130), 80)
        lamp, emission = (
            ((190, 30, 30), (255, 40, 30))
            if x > self.center
            else ((240, 240, 225), (255, 250, 220))
        )
        for color, below, above, top in ((body, 42, 31, 68), ((48, 64, 82), 36, 28, 63)):
            outline = [(-below, 42), (-above, top), (above, top), (below, 42)]
            points = [(x + dx * scale, y - dy * scale) for dx, dy in outline]
            self._draw_shape("polygon", "car", points, color)
        self._draw_box("car", x, y - 10 * scale, 92 * scale, 32 * scale, body)
        self._draw_box("car", x, y - 15 * scale, 22 * scale, 7 * scale, (225, 222, 200))
        for sign in (-1, 1):
            self._draw_box("car", x + 33 * sign * scale, y, 17 * scale, 11 * scale, (26, 26, 28))
            self._draw_box(
                "car", x + 34 * sign * scale, y - 27 * scale, 15 * scale, 8 * scale, lamp, emission
            )

    def _sample_noise(self, rows: int, columns: int) -> np.ndarray:
        """(HEIGHT, WIDTH, 1) Gaussian noise, upsampled from a (rows, columns) grid."""
        coarse = self.rng.standard_normal((rows, columns), np.float32)
        return cv2.resize(coarse, (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC)[..., None]

    def _composite_layers(self) -> tuple[np.ndarray, np.ndarray]:
        colors, labels, emission = (np.asarray(layer) for layer in self.layers)
        image = colors * (
            1 + 0.04 * self._sample_noise(12, 24) + 0.04 * self._sample_noise(96, 192)
        )
        zenith, skyline, cloud = (86, 146, 224), (196, 220, 244), (250, 250, 250)
        if self.is_dusk:
            zenith, skyline, cloud = (48, 44, 98), (226, 130, 92), (110, 76, 104)
            image = image * self.rng.uniform(0.36, 0.46) * (1.0, 0.7, 0.9) + (22, 10, 34)
        weight = (np.arange(HEIGHT) / self.horizon).clip(0, 1)[:, None, None]
        sky = (1 - weight) * self._jitter_color(zenith) + weight * self._jitter_color(skyline)
        sky = sky + (cloud - sky) * (0.6 * self._sample_noise(12, 8) - 0.1).clip(0, 0.8)
        image = np.where(labels[..., None] == CLASSES.index("sky"), sky, image)
        if self.is_dusk:
            image += 0.7 * emission + 0.8 * cv2.GaussianBlur(emission, (0, 0), 4)
        size = (WIDTH // 2, HEIGHT // 2)
        image = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
        image += self.rng.normal(0, 5 if self.is_dusk else 1.5, image.shape)
        return image.clip(0, 255).astype(np.uint8), np.ascontiguousarray(labels[1::2, 1::2])
