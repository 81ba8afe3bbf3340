"""CVAT exports a blank mask for each frame that nobody has labelled."""

import numpy as np
import pytest
from PIL import Image
from samples import write_image

import qd4v


def write(root, labelled, folders=("JPEGImages", "SegmentationClass")):
    for number in range(20):
        write_image(root / folders[0] / f"frame_{number:03}.jpg", (32, 24), seed=number)
        mask = np.zeros((24, 32, 3), np.uint8)
        if number in labelled:
            mask[4:12, number : number + 8] = (250, 50, 83)
        (root / folders[1]).mkdir(exist_ok=True)
        Image.fromarray(mask).save(root / folders[1] / f"frame_{number:03}.png")
    return root


def count(root, **options):
    return sum(qd4v.check(root, out=root.parent / "out", cfg_options=options)["images"].values())


@pytest.mark.parametrize(("labelled", "read"), [(range(10), 10), (set(range(20)) - {3, 11}, 20)])
def test_the_frames_that_are_not_labelled_yet_are_left_out(tmp_path, labelled, read):
    root = write(tmp_path / "data", labelled)
    lines = "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncat:250,50,83::\n"
    (root / "labelmap.txt").write_text(lines)
    assert count(root) == read
    assert count(root, **{"dataset.empty_images": "background"}) == 20


def test_other_sets_keep_their_negatives_unless_the_user_says_otherwise(tmp_path):
    root = write(tmp_path / "data", range(10), ("images", "masks"))
    assert count(root) == 20
    assert count(root, **{"dataset.empty_images": "unlabelled"}) == 10
