"""Related images stay on one side of every split, and images that only look alike need not."""

import itertools
import random
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image, ImageDraw
from twins import CHANGES, frames, save, texture

from qd4v_core.data.roles import Splitter
from qd4v_core.errors import InputError
from qd4v_tools.scenes import draw_scene


class Item(NamedTuple):
    image: Path
    of: object = None  # what it truly shows


def written(folder, images, names="{:03}.jpg"):
    return [Item(save(folder / names.format(i), x), i) for i, x in enumerate(images)]


def divisions(root, items, **settings):
    """With no folds, and each of five folds."""
    plain = Splitter(root, **settings).divide({"train": items})
    return [plain, *Splitter(root, folds=5, **settings).divide({"train": items}).folds]


def assert_whole_and_apart(root, items):
    for parts in divisions(root, items):
        sides = (parts.fit, parts.held_out, parts.report)
        assert sum(map(len, sides)) == len(items)
        assert sum(len({x.of for x in side}) for side in sides) == len({x.of for x in items})


@pytest.mark.parametrize("change", CHANGES)
def test_an_image_and_its_twin_are_on_one_side(tmp_path, change):
    images = [texture(seed) for seed in range(12)]
    twins = written(tmp_path, map(CHANGES[change], images), "other {}.jpg")
    assert_whole_and_apart(tmp_path, written(tmp_path, images) + twins)


def test_roboflows_versions_of_a_photo_are_on_one_side_whatever_they_show(tmp_path):
    chance, items = random.Random(0), []
    for photo, version in itertools.product(range(10), range(3)):
        name = f"IMG_{photo}_JPG_jpg.rf.{chance.getrandbits(128):032x}.jpg"
        items.append(Item(save(tmp_path / name, texture(3 * photo + version)), photo))
    assert_whole_and_apart(tmp_path, items)


def test_twins_that_are_added_join_their_image_and_move_nothing(tmp_path):
    images = [texture(seed) for seed in range(40)]
    items = written(tmp_path, images)
    twins = written(tmp_path, map(CHANGES["mirrored"], images[::2]), "more/{}.jpg")
    before, after = (Splitter(tmp_path).divide({"train": x}) for x in (items, items + twins))
    assert set(before.report) < set(after.report)
    assert {2 * x.of for x in after.report if x in twins} <= {x.of for x in before.report}


@pytest.mark.parametrize("names", ["in order", "scrambled"])
def test_a_long_video_is_cut_with_a_gap_around_what_is_scored(tmp_path, names):
    """A frame is 96 pixels wide, so those within three steps share over two thirds of it."""
    numbers = list(range(90)) if names == "in order" else random.Random(0).sample(range(90), 90)
    shots = enumerate(zip(numbers, frames(90, 10), strict=True))
    items = [Item(save(tmp_path / f"f{number}.jpg", x), time) for time, (number, x) in shots]
    for parts in divisions(tmp_path, items):
        learnt = parts.fit + parts.held_out
        assert min(abs(a.of - b.of) for a in learnt for b in parts.report) > 3
        assert len(learnt) >= 30
        assert len(parts.report) >= 14


def test_tables_in_subfolders_give_groups_and_one_video_is_enough(tmp_path):
    """Its frames are so far apart that only the table relates them."""
    items = written(tmp_path / "round2/images", map(texture, range(36)))
    rows = "".join(f"images/{x.image.name},drive,{x.of}\n" for x in items)
    (tmp_path / "round2/groups_2.csv").write_text(f"image,group,seconds\n{rows}")
    (tmp_path / "round2/groups.csv").write_text("image,group,seconds\nimages/gone.jpg,walk,0\n")
    for parts in divisions(tmp_path, items):
        stretches = {x.of // 6 for x in parts.report}
        assert len(parts.report) == 6 * len(stretches)


def test_copies_of_two_images_are_fitted_on_with_no_score_and_are_too_few_for_folds(tmp_path):
    found = {"train": written(tmp_path, [x for seed in range(2) for x in frames(8, 1, seed)])}
    parts = Splitter(tmp_path).divide(found)
    assert (len(parts.fit), len(parts.held_out), parts.report) == (8, 8, [])
    with pytest.raises(InputError, match=r"in 2 groups.*neighbouring frames.*split_by"):
        Splitter(tmp_path, folds=3).divide(found)


def test_a_group_with_most_of_the_images_is_fitted_on(tmp_path):
    items = written(tmp_path, [*frames(12, 1), *map(texture, range(1, 9))])
    for seed in range(12):
        assert set(items[:12]) <= set(Splitter(tmp_path, seed=seed).divide({"train": items}).fit)


def before_a_fixed_camera(seed):
    image, chance = texture(0), random.Random(seed)
    for _ in range(2):
        x, y = chance.randrange(130), chance.randrange(90)
        ImageDraw.Draw(image).ellipse((x, y, x + 24, y + 24), "white")
    return image


def one_dot(seed):
    image, (row, column) = Image.new("RGB", (160, 80)), divmod(seed, 10)
    x, y = 5 + 12 * column, 5 + 12 * row
    ImageDraw.Draw(image).ellipse((x, y, x + 36, y + 26), "white")
    return image


def retina(seed):
    image = Image.blend(Image.new("RGB", (160, 120), "brown"), texture(seed), 0.3)
    disc = Image.new("L", image.size)
    ImageDraw.Draw(disc).ellipse((25, 5, 135, 115), 255)
    return Image.composite(image, Image.new("RGB", image.size), disc)


UNLIKE = {
    "generated scenes": lambda seed: draw_scene((100, 75), seed)[0],
    "blank images": lambda seed: Image.new("RGB", (40, 30), (seed % 2,) * 3),
    "a fixed camera": before_a_fixed_camera,
    "one thing on a plain ground": one_dot,
    "discs on black": retina,
}


@pytest.mark.parametrize("kind", UNLIKE)
def test_images_that_only_look_alike_are_not_grouped(tmp_path, kind):
    items = written(tmp_path, map(UNLIKE[kind], range(40)))
    assert divisions(tmp_path, items) == divisions(tmp_path, items, by="name")


def own_splits(root):
    found = {
        split: written(root / split, map(texture, range(start, start + count)))
        for split, start, count in (("train", 0, 10), ("val", 10, 3), ("test", 13, 3))
    }
    save(found["train"][0].image, CHANGES["mirrored"](texture(13)))
    save(found["train"][1].image, CHANGES["shifted a little"](texture(10)))
    save(found["val"][1].image, CHANGES["stretched"](texture(14)))
    return found


def test_a_twin_in_an_earlier_split_is_left_out(tmp_path):
    found = own_splits(tmp_path)
    parts = Splitter(tmp_path).divide(found)
    assert (parts.fit, parts.held_out) == (found["train"][2:], found["val"][::2])
    assert parts.report == found["test"]


def test_published_splits_are_kept_whole(tmp_path):
    found = own_splits(tmp_path)
    parts = Splitter(tmp_path, by="published").divide(found)
    assert [parts.fit, parts.held_out, parts.report] == list(found.values())


def test_splits_that_deal_out_one_videos_frames_are_made_anew(tmp_path, caplog):
    items = written(tmp_path, frames(90, 10))
    found = {"train": [x for x in items if x.of % 5], "val": items[::5]}
    parts = Splitter(tmp_path).divide(found)
    assert min(abs(a.of - b.of) for a in parts.fit + parts.held_out for b in parts.report) > 3
    assert "its own splits are not used" in caplog.text


@pytest.mark.lengthy
def test_the_search_finds_the_twins_among_many_with_few_comparisons(tmp_path, monkeypatch):
    """Comparing all pairs would find the same groups, with 500 comparisons for each image."""
    from qd4v_core.data import likeness

    images = [x for seed in range(500) for x in frames(2, 20, seed)]
    items, calls, compare = written(tmp_path, images), [], likeness.compare
    monkeypatch.setattr(likeness, "compare", lambda *x: calls.append(0) or compare(*x))
    groups = np.array(Splitter(tmp_path).groups_of(items)).reshape(-1, 2)
    assert len(set(groups[:, 0])) == 500
    assert (groups[:, 0] == groups[:, 1]).mean() >= 0.99
    assert len(calls) < 12 * len(items)
