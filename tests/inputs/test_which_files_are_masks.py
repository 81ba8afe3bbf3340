"""A file's pixels say whether it is a mask. Where two readings fit, the refusal prints the flags
of each, and those work as they are.
"""

import numpy as np
import pytest
from forms import (
    ITEMS,
    MASKS,
    NAMES,
    as_xml,
    as_yolo,
    place,
    put,
    read_segmentation,
    with_palette,
    write_coco,
    write_each,
    write_images,
    write_lists,
    write_masks,
)
from pasting import checked, flags_in

from qd4v_core.errors import InputError
from qd4v_pretrain.data.folders import read_folder

SIZES = {"train": 4, "val": 2, "test": 2}
PIXELS = np.bincount(np.ravel([item.mask for item in ITEMS[:4]])).tolist()
BINARY = [PIXELS[0], sum(PIXELS[1:])]


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def refusal(data, refused):
    return lambda *flags: refused("check", data, "--out", data.with_name("out"), *flags)


def binary(mask):
    return 255 * np.sign(mask)


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("{s}/{n}.bmp", "{s}/{n}.png"),
        ("{s}/flaw/Imgs/{n}.webp", "{s}/flaw/Imgs/{n}.png"),
        ("{s}/{n}.tif", "{s}/{n}_masks.tif"),
        ("{s}/{n}_img.tif", "{s}/{n}_img_masks.tif"),
        ("{s}/{n}.png", "{s}/{n}-by Ann.png"),
        ("{s}/{n}.png", "{s}/{n}_1stHO.png"),
        ("images/{s}/{n}.png", "images/{s}/{n}_drawn_v2.png"),
        ("scans/{s}/{n}.png", "masks/{s}/{n}.png"),
        ("scans/{s}/{n}.png", "work/done/{s}/{n}_final.png"),
    ],
)
def test_masks_are_known_whatever_they_are_called(data, images, masks):
    write_masks(data, masks, images)
    assert read_segmentation(data)[1] == MASKS
    found = read_folder(data, 0)
    assert found.train.paths == [place(data, images, item) for item in ITEMS[:4]]
    assert found.report.paths == [place(data, images, item) for item in ITEMS[6:]]


def test_different_16_bit_masks_beside_their_images_are_no_duplicates(data):
    write_masks(data, "{s}/{n}_masks.tif", "{s}/{n}.tif", lambda mask: mask.astype(np.uint16))
    found = checked(data)
    assert (found["task"], found["counts"]["train"]) == ("segmentation", PIXELS)


def test_a_few_masks_among_blank_ones_are_enough(data):
    write_masks(data, "{n}_x.png", "{n}.png", lambda mask: 0 * mask)
    put(place(data, "{n}_x.png", ITEMS[5]), ITEMS[5].mask)
    assert len(read_segmentation(data)[1]) == 8


def test_masks_that_were_saved_as_jpeg_are_not_taken_for_a_class(data, refusal):
    for item in ITEMS:
        put(place(data, "shots/{n}.jpg", item), item.pixels.repeat(8, 0).repeat(8, 1))
        put(place(data, "drawn/{n}.jpg", item), binary(item.mask).repeat(8, 0).repeat(8, 1))
    assert "JPEG changes a mask's values" in refusal()


def test_masks_beside_their_images_are_not_classified(data):
    for index, item in enumerate(ITEMS):
        put(data / "ab"[index % 2] / f"{index}.jpg", item.pixels)
        put(data / "ab"[index % 2] / f"{index}.png", binary(item.mask))
    assert checked(data, "--task", "readout")["counts"] == {"train": [4, 4]}


def test_masks_beside_their_images_are_no_background_for_a_detector(data):
    write_each(data, "{s}/{n}.txt", "{s}/{n}.png", as_yolo)
    write_masks(data, "{s}/{n}_mask.png", "{s}/{n}.png")
    put(data / "classes.txt", "\n".join(NAMES[1:]))
    assert checked(data, "--task", "detection")["images"] == SIZES


def test_photos_in_a_folder_called_mask_are_a_class(data):
    for index, item in enumerate(ITEMS):
        put(data / ("mask", "bare")[index % 2] / f"{index // 2}_mask.jpg", item.pixels)
    found = checked(data)
    assert (found["classes"], found["counts"]) == (["bare", "mask"], {"train": [4, 4]})


def test_flat_drawings_with_no_other_images_are_images(data):
    for index, item in enumerate(ITEMS):
        put(data / ("cat", "dog")[index % 2] / f"{index // 2}.png", binary(item.mask))
    assert checked(data)["counts"] == {"train": [4, 4]}


def test_a_class_of_flat_drawings_can_be_named_as_images(data, refusal):
    write_masks(data, "drawings/{n}.png", "photos of it/{n}.png", binary)
    (flags,) = flags_in(refusal("--task", "readout"))
    assert checked(data, *flags)["counts"] == {"train": [8, 8]}


def test_a_field_of_view_is_not_trained_on(data, refusal):
    view = np.pad(np.full((28, 44), 255, np.uint8), 2)
    for number, item in enumerate(ITEMS, 21):
        split = "training" if item.split == "train" else "test"
        put(data / split / "images" / f"{number}_{split}.tif", item.pixels)
        put(data / split / "1st_manual" / f"{number}_manual1.gif", binary(item.mask))
        put(data / split / "mask" / f"{number}_{split}_mask.gif", view)
        if split == "test":
            put(data / split / "2nd_manual" / f"{number}_manual2.gif", binary(item.mask)[::-1])
    labels, fields = flags_in(refusal())
    assert labels == ["--masks", "*/1st_manual/*.gif"]
    found = checked(data, *labels)
    assert (found["images"], found["counts"]["train"]) == ({"train": 4, "test": 4}, BINARY)
    assert checked(data, *fields)["counts"]["train"][1] == 4 * 28 * 44


@pytest.mark.parametrize(
    ("images", "first", "second"),
    [
        ("images/{s}/{n}.png", "masks/{s}/{n}.png", "labels/{s}/{n}.png"),
        ("images/{s}/{n}.png", "masks/{s}/{n}.png", "Ann's [new] ones/{s}/{n}.png"),
        ("images/{s}/{n}.png", "masks/{s}/{n}.png", "masks/{s}/{n}.tif"),
        ("{s}/{n}.png", "{s}/{n}_one.png", "{s}/{n}_two.png"),
        ("{s}/{n}.bmp", "{s}/{n}_1.png", "{s}/{n}_2.png"),
        ("{s}/{n}.png", "{s}annot/{n}.png", "{s}_edges/{n}.png"),
        ("{s}/{n}/photo.png", "{s}/{n}/lesion.png", "{s}/{n}/organ.png"),
    ],
)
def test_of_two_masks_for_each_image_either_can_be_chosen(data, refusal, images, first, second):
    write_masks(data, first, images)
    write_masks(data, second, images, binary)
    results = [checked(data, *flags) for flags in flags_in(refusal())]
    assert sorted(found["counts"]["train"] for found in results) == sorted([PIXELS, BINARY])
    assert [found["images"] for found in results] == [SIZES, SIZES]


def test_of_two_images_for_each_mask_either_can_be_chosen(data, refusal):
    write_masks(data, "label/{s}/{n}.png", "day/{s}/{n}.png")
    write_images(data, "night/{s}/{n}.png")
    readings = flags_in(refusal())
    assert [flags[1].split("/")[0] for flags in readings] == ["day", "night"]
    assert all(checked(data, *flags)["counts"]["train"] == PIXELS for flags in readings)


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("images/{s}/{n}_left.png", "masks/{s}/{n}_right.png"),
        ("shots/{s}/scan_{n}.png", "drawn/{s}/truth_{n}.png"),
        ("{s}/{n}/photo.png", "{s}/{n}/drawn.png"),
    ],
)
def test_names_that_only_resemble_each_other_are_paired_when_asked(data, refusal, images, masks):
    write_masks(data, masks, images)
    (flags,) = flags_in(refusal())
    assert read_segmentation(data, masks=flags[1])[1] == MASKS


def test_further_files_of_each_image_can_be_left_out(data, refusal):
    write_masks(data, "{s}/{n}_masks.tif", "{s}/{n}.tif")
    write_images(data, "{s}/{n}_flows.tif")
    (flags,) = flags_in(refusal())
    found = checked(data, *flags)
    assert (found["images"], found["counts"]["train"]) == (SIZES, PIXELS)


def test_masks_that_are_named_like_something_else_can_be_chosen(data, refusal):
    write_masks(data, "instance_masks/{s}/{n}.png")
    as_masks, left_out = flags_in(refusal())
    assert checked(data, *as_masks)["counts"]["train"] == PIXELS
    assert checked(data, *left_out)["task"] == "pretraining"


def test_grey_images_in_a_folder_of_labels_are_told_from_their_masks(data):
    for index, item in enumerate(ITEMS):
        put(data / "labelled" / f"{index}.bmp", item.pixels[..., 0])
        put(data / "labelled" / f"{index}.png", item.mask)
    put(data / "unlabelled" / "new.bmp", ITEMS[0].pixels[::-1, :, 0])
    assert [mask for _, _, mask in read_segmentation(data)[1]] == [x.mask.tolist() for x in ITEMS]


def test_a_mask_whose_image_is_missing_is_not_given_to_another(data, refusal):
    write_masks(data)
    mask = place(data, "masks/{s}/{n}.png", ITEMS[0])
    mask.rename(mask.with_stem(f"{mask.stem}_other"))
    assert "_other.png: no image" in refusal()


@pytest.mark.parametrize("home", ["", "{kind}/"])
def test_a_set_for_anomaly_detection_is_named_and_its_defects_can_be_learnt(data, refusal, home):
    chance = np.random.default_rng(0)
    for kind in ("bottle", "cable") if home else ("",):
        top = data / home.format(kind=kind)
        for index, item in enumerate(ITEMS[:4]):
            for folder in ("train/good", "test/good", "test/crack", "test/dent"):
                put(
                    top / folder / f"{index:03}.png",
                    chance.integers(256, size=(32, 48, 3), dtype="u1"),
                )
            for flaw in ("crack", "dent"):
                put(top / "ground_truth" / flaw / f"{index:03}_mask.png", binary(item.mask))
    message = refusal()
    assert "anomaly detection" in message
    (flags,) = flags_in(message)
    copies = 4 if home else 2
    assert checked(data, *flags)["counts"] == {"train": [copies * count for count in BINARY]}


@pytest.mark.parametrize(
    "folders",
    [("SegmentationClass", "SegmentationObject"), ("masks/{s}",), ("export",), (".",)],
)
def test_masks_without_their_images_are_said_to_be_that(data, refusal, folders):
    for folder in folders:
        for item in ITEMS:
            put(place(data, folder + "/{n}.png", item), with_palette(item.mask))
    put(data / "labelmap.txt", "\n".join(NAMES))
    for flags in ((), ("--task", "segmentation")):
        message = refusal(*flags)
        assert "no images" in message
        assert "export the labels again with their images" in message


def test_masks_alone_are_not_pretrained_on(data):
    for item in ITEMS:
        put(place(data, "masks/{n}.png", item), item.mask)
    with pytest.raises(InputError, match=r"holds masks.*but no images"):
        read_folder(data, 0)


def test_flat_images_beside_their_masks_can_be_named(data, refusal):
    for item in ITEMS:
        put(place(data, "plans/{s}/{n}.png", item), binary(item.mask))
        put(place(data, "masks/{s}/{n}.png", item), item.mask)
    (flags,) = flags_in(refusal())
    assert checked(data, *flags)["counts"]["train"] == PIXELS


@pytest.mark.parametrize(
    "words",
    [
        ["dataset.split_names=dict(train='2019', val='007', test='new ones')"],
        ["dataset.split_names={train: 2019, val: 007, test: new ones}"],
        ['dataset.split_names={"train":"2019","val":"007","test":"new ones"}'],
        [f"dataset.split_names.{x}" for x in ("train=2019", "val=007", "test=new ones")],
    ],
)
@pytest.mark.parametrize("more", [[], ["dataset.images=a/{split}", "dataset.masks=b/{split}"]])
def test_check_takes_the_splits_names_in_any_spelling(data, words, more):
    write_masks(data, "b/{s}/{n}.png", "a/{s}/{n}.png")
    for folder in list(data.glob("*/*")):
        names = {"train": "2019", "val": "007", "test": "new ones"}
        folder.rename(folder.with_name(names[folder.name]))
    found = checked(data, "--cfg-options", *words, *more)
    assert (found["images"], found["counts"]["train"]) == (SIZES, PIXELS)


def in_lists(root):
    write_each(root, "{n}.xml", "{n}.png", as_xml)
    write_lists(root, "{s}.txt")


def in_a_table(root):
    write_images(root, "{n}.png")
    rows = (f"{item.stem}.png,{'ab'[i % 2]},{item.split}\n" for i, item in enumerate(ITEMS))
    put(root / "labels.csv", "file,class,split\n" + "".join(rows))


def in_classes(root):
    for index, item in enumerate(ITEMS):
        put(root / "rgb" / item.split / "ab"[index % 2] / f"{item.stem}.png", item.pixels)
        put(root / "heat" / item.split / "ab"[index % 2] / f"{index}.png", item.pixels[::-1])


@pytest.mark.parametrize(
    "write",
    [
        write_masks,
        write_coco,
        lambda root: write_each(root, "labels/{s}/{n}.xml", "images/{s}/{n}.png", as_xml),
        in_lists,
        in_a_table,
        in_classes,
    ],
)
def test_images_that_the_pattern_leaves_out_take_their_labels_with_them(data, write):
    write(data)
    found = checked(data, "--images", "**/n[!01] *")
    assert (found["images"], found["problems"]) == ({**SIZES, "train": 2}, [])


def test_a_label_file_may_have_only_the_part_of_the_name_that_a_pattern_leaves_open(data):
    write_each(data, "{s}/{n}.xml", "{s}/{n}_rgb.png", as_xml)
    write_images(data, "{s}/{n}_heat.png")
    found = checked(data, "--images", "*/*_rgb.png")
    assert (found["task"], found["images"], found["warnings"]) == ("detection", SIZES, [])


@pytest.mark.parametrize("masks", ["b/masks/{s}/{n}.png", "b/images/{s}/{n}_x.png"])
def test_a_wide_pattern_does_not_make_images_of_masks(data, masks):
    write_masks(data, masks, "b/images/{s}/{n}.png")
    write_images(data, "other/{n}_copy.png")
    found = checked(data, "--images", "b")
    assert (found["images"], found["counts"]["train"]) == (SIZES, PIXELS)


def test_a_pattern_that_fits_nothing_is_named(data, refusal):
    write_masks(data)
    assert "'data/images'" in refusal("--images", "data/images")
    assert "drawn/*.png" in refusal("--masks", "drawn/*.png")
    assert "the same files" in refusal("--images", "masks", "--masks", "masks/*/*.png")
