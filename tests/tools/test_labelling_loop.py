"""Label, train, pre-label, correct, add a class and pre-label again, in seeded variations.

After every step, training must read exactly the labels that the user left.
"""

import shutil

import numpy as np
import pytest
import rounds
from rounds import CLASSES, DETECTOR, IMAGE_FOLDERS
from samples import QUICK_SEGMENTER, contents, slow

import qd4v
from qd4v_core.errors import InputError
from qd4v_tools.predict import FORMATS

pytestmark = pytest.mark.slow

LAYOUTS = ("flat", "split folders", "split lists", "rounds")
CASES = [
    ("segmenter", None),
    *((task, key) for task in ("segmenter", "detector") for key in FORMATS),
]


@pytest.fixture(scope="module")
def workplace(tmp_path_factory, backbone):
    """A folder, and the runs trained there so far. Games with the same classes share a run."""
    return tmp_path_factory.mktemp("loop"), backbone, {}


class Game:
    def __init__(self, workplace, task, key, seed):
        self.folder, self.backbone, self.runs = workplace
        self.segments, self.key, self.chance = task == "segmenter", key, np.random.default_rng(seed)
        self.data, self.layout = self.folder / "data", LAYOUTS[seed % len(LAYOUTS)]
        self.into = seed // len(LAYOUTS) % 2 == 0
        alike = (None, "voc") if self.segments and key in (None, "voc") else (key,)
        others = [x for own, x in CASES if own == task and x not in alike]
        self.own_key = others[self.chance.integers(len(others))] if seed % 3 == 2 else key
        self.left, self.serial, self.refusal = {}, 0, None
        for old in (self.data, *self.folder.glob("batch*")):
            shutil.rmtree(old, ignore_errors=True)

    def new_image(self, folder, classes=CLASSES):
        self.serial += 1
        path = folder / f"photo_{self.serial:03}.jpg"
        return path, rounds.scene(path, self.chance, classes, quality=95)

    def draw(self, folder, key, image, shapes):
        rounds.label(folder, key, image, shapes, self.segments)
        self.left[image.name] = rounds.painted(shapes) if self.segments else shapes

    def label_first(self):
        self.home = self.data / "round1" if self.layout == "rounds" else self.data
        splits = ["train"] * 6 + ["val", "test"] * 2
        for split in splits:
            folder = self.home / split if self.layout == "split folders" else self.home
            image, shapes = self.new_image(folder / IMAGE_FOLDERS.get(self.own_key, "images"))
            self.draw(folder, self.own_key, image, shapes)
            if self.layout == "split lists":
                with (self.home / f"{split}.txt").open("a") as file:
                    file.write(f"{image.name}\n")
        if self.layout == "split folders":  # one list of classes, above the splits
            for name in ("data.yaml", "classes.txt", "labelmap.txt"):
                for path in list(self.home.glob(f"*/{name}")):
                    path.replace(self.home / name)

    def assert_read_as_left(self):
        if self.segments:
            found, labels = rounds.masks_read(self.data)
            rounds.assert_same_masks(found, self.left)
            return tuple(labels.classes), tuple(labels.mask_values)
        rounds.assert_same_boxes(found := rounds.boxes_read(self.data), self.left)
        return tuple(sorted({name for shapes in found.values() for name, _ in shapes}))

    def train(self):
        learnt = (self.assert_read_as_left(), self.own_key == "yolo")
        if learnt not in self.runs:
            run = self.folder / "runs" / str(len(self.runs))
            flags = {"data": self.data, "backbone": self.backbone, "work_dir": run, "device": "cpu"}
            if self.segments:
                qd4v.train_seg(**flags, folds=0, cfg_options=QUICK_SEGMENTER)
            else:
                qd4v.train_det("boxes_qd.yaml", **flags, cfg_options=DETECTOR)
            self.runs[learnt] = run
        return self.runs[learnt]

    def predict(self, run, batch, home, **flags):
        """Gives whether it was done. A refusal must leave the data as it was."""
        flags |= {} if self.segments else {"min_score": 0.001}
        before = contents(self.data)
        try:
            qd4v.predict(
                run, batch, out=home if self.key else home / "masks", format=self.key, **flags
            )
        except InputError as error:
            self.refusal = str(error)
            assert contents(self.data) == before
            return False
        return True

    def prelabel(self, run, batch, home, classes, **flags):
        """Adds images to the batch, and accepts their pre-labels. Gives where they then lie."""
        images = [self.new_image(batch, classes) for _ in range(3)]
        if not self.predict(run, batch, home, **flags):
            for path, _ in images:
                path.unlink()
            return []
        model = qd4v.load(run, **({} if self.segments else {"min_score": 0.001}))
        names, placed = np.array(model.classes, object), []
        for path, shapes in images:
            folder = home / IMAGE_FOLDERS.get(self.key, "images")
            folder.mkdir(exist_ok=True)
            shutil.copy(path, folder)
            placed.append((folder / path.name, shapes))
            result = model(path)
            if self.segments:
                self.left[path.name] = names[result.mask]
            else:
                self.left[path.name] = list(zip(names[result.labels], result.boxes, strict=True))
            assert len(set(self.left[path.name].ravel()) if self.segments else result.boxes) > 1
        return placed


def games():
    """Each format has quick games into the data and beside it, and every layout has some."""
    for number, (task, key) in enumerate(CASES):
        quick = ((0, 1, 3)[number % 3], 4 + number % 4, (2, 5, 8)[number % 3])
        for seed in range(24):
            yield (task, key, seed) if seed in quick else slow(task, key, seed)


@pytest.mark.parametrize(("task", "key", "seed"), list(games()))
def test_training_reads_exactly_the_labels_that_the_user_left(workplace, task, key, seed):
    game = Game(workplace, task, key, seed)
    game.label_first()
    run, batch = game.train(), game.folder / "batch1"

    # Only two things stand in the way: the user's split lists, and labels of another kind.
    home = game.home if game.into else game.data / "round2"
    fits = game.layout != "split lists" and key == game.own_key
    placed = game.prelabel(run, batch, home, CLASSES)
    assert bool(placed) == (fits or not game.into), game.refusal
    if not placed:
        assert f"such as {game.home / 'round2'}" in game.refusal
        placed = game.prelabel(run, batch, home := game.home / "round2", CLASSES)
    game.assert_read_as_left()

    # One is corrected, one gets a new class, and one stays as it is.
    (first, shapes), (second, more), _ = (placed[x] for x in game.chance.permutation(3))
    game.draw(home, key, first, shapes)
    game.draw(home, key, second, [("moth", more[0][1]), *more[1:]])
    run = game.train()

    assert not game.predict(run, batch, home)
    assert "would be lost" in game.refusal
    choice = game.chance.integers(3)
    again = (batch, home, {"resume": True})
    if choice:
        again = (game.folder / "batch2", home if choice == 1 else game.data / "round3", {})
    placed = game.prelabel(run, again[0], again[1], [*CLASSES, "moth"], **again[2])
    assert placed, game.refusal
    game.assert_read_as_left()
    game.draw(again[1], key, *placed[0])
    game.assert_read_as_left()
