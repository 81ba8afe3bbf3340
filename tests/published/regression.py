"""The readouts' keypoint and regression sets. Each writer unpacks its set under `parent`."""

import json

import numpy as np
from samples import write_image

from published.files import Download, structs, write_lines, write_mat, write_unread

_EMPTY = np.zeros((0, 0))


def _points(count, seed, low=(4, 4), high=(36, 28)):
    return np.random.default_rng(seed).integers(low, high, (count, 2)).astype(float)


def write_300w(parent):
    """The challenge's 600 test images, with the paths and the .pts form that its users' loaders
    show. The files count pixels from 1, and the face is a small part of each image.
    """
    truth = Download(parent / "300W")
    for folder in ("01_Indoor", "02_Outdoor"):
        for number in range(1, 6):
            points = _points(68, len(truth.rows), (8 * number, 20), (8 * number + 20, 36)) + 0.25
            path = truth.root / folder / f"{folder[3:].lower()}_{number:03}.png"
            truth.add(path, points, size=(96, 64))
            lines = ["version: 1", "n_points:  68", "{", *(f"{x} {y}" for x, y in points + 1), "}"]
            write_lines(path.with_suffix(".pts"), lines, "\r\n" if number % 2 else "\n")
    return truth


def write_leeds(parent):
    """As the README of ``lsp_dataset.zip`` says: joints is 3 x 14 x N, and visualized/ has every
    image again, under the same name, with its joints drawn on.
    """
    truth, joints = Download(parent / "lsp_dataset"), np.zeros((3, 14, 10))
    for index in range(10):
        points, name = _points(14, index), f"im{index + 1:04}.jpg"
        joints[:2, :, index], joints[2, index, index] = points.T, 1
        points[index] = np.nan
        truth.add(truth.root / "images" / name, points)
        write_image(truth.root / "visualized" / name, seed=100 + index)
    write_mat(truth.root / "joints.mat", {"joints": joints})
    write_unread(truth.root, ["README.txt"])
    return truth


def write_celeba(parent, form="drive"):
    """After published listings of its three forms. ``drive`` is the authors' own, in Anno/, Eval/
    and Img/. ``torchvision`` has all in one folder, and ``kaggle`` has CSV files.
    """
    truth = Download(parent / ("CelebA" if form == "drive" else "celeba"))
    places = {"drive": "Img/", "torchvision": "", "kaggle": "img_align_celeba/"}
    for index in range(9):
        path = truth.root / f"{places[form]}img_align_celeba/{index + 1:06}.jpg"
        truth.add(path, _points(5, index), ("train", "val", "test")[index // 3])
    parts = ("lefteye", "righteye", "nose", "leftmouth", "rightmouth")
    landmarks = [f"{part}_{axis}" for part in parts for axis in "xy"]
    aligned = [points.astype(int).ravel() for _, points, _ in truth.rows]
    tables = {
        "Eval/list_eval_partition": (None, [[index // 3] for index in range(9)]),
        "Anno/identity_CelebA": (None, [[2880]] * 9),
        "Anno/list_attr_celeba": (["Bald", "Smiling"], [[-1, 1]] * 9),
        "Anno/list_bbox_celeba": (["x_1", "y_1", "width", "height"], [[95, 71, 226, 313]] * 9),
        "Anno/list_landmarks_celeba": (landmarks, [3 * row for row in aligned]),
        "Anno/list_landmarks_align_celeba": (landmarks, aligned),
    }
    for name, (header, rows) in tables.items():
        path = truth.root / (name if form == "drive" else name[5:])
        cells = [[x[0].name, *map(str, row)] for x, row in zip(truth.rows, rows, strict=True)]
        if form != "kaggle":
            above = [] if header is None else [len(cells), " ".join(header)]
            lines = [("  " if header else " ").join(row) for row in cells]
            write_lines(path.with_suffix(".txt"), [*above, *lines], "\r\n")
        elif path.name not in ("identity_CelebA", "list_landmarks_celeba"):
            lines = map(",".join, [["image_id", *(header or ["partition"])], *cells])
            write_lines(path.with_suffix(".csv"), lines)
    return truth


def write_aloi(parent, collections=("illumination", "viewpoint"), truth_of="illumination"):
    """The quarter-size archives, which all unpack into ``png4/<object>/``, with the file names that
    their users' loaders show. The colour and stereo collections and the masks are there too.
    """
    truth = Download(parent / "png4")
    endings = {
        "illumination": {f"l{x}c{y}": [x, y] for x in range(1, 9) for y in range(1, 4)},
        "viewpoint": {f"r{degrees}": [degrees] for degrees in range(0, 360, 45)},
        "others": dict.fromkeys(("i110", "i250", "c", "l", "r")),
    }
    for number in (1, 10):
        for collection in (*collections, "others"):
            for ending, labels in endings[collection].items():
                path = truth.root / str(number) / f"{number}_{ending}.png"
                truth.add(path, labels) if collection == truth_of else write_image(path)
        write_image(parent / "mask4" / str(number) / f"{number}_r0.png")
    return truth


def write_causal3dident(parent):
    """``trainset.tar.gz`` and ``testset.tar.gz``, as its users' loaders read them: seven objects,
    each with a folder of numbered images and a row of ten latents for each.
    """
    truth = Download(parent / "causal3dident")
    for folder, count in ((truth.root / "trainset", 2), (truth.root / "testset", 1)):
        for label in range(7):
            latents = np.random.default_rng(len(truth.rows)).uniform(-1, 1, (count, 10))
            for index, row in enumerate(latents):
                truth.add(folder / f"images_{label}" / f"{index:05}.png", row.tolist())
            np.save(folder / f"latents_{label}.npy", latents)
            np.save(folder / f"raw_latents_{label}.npy", latents / 2)
    return truth


def write_animal_pose(parent):
    """Part I, as "Format" in the README of noahcao/animal-pose-dataset gives it: a box is its two
    corners, and a keypoint is x, y and a flag. Every second image has two animals.
    """
    truth, images, entries = Download(parent / "animal-pose"), {}, []
    for number in range(1, 9):
        path = truth.root / "images" / f"2007_{number:06}.jpg"
        images[number] = write_image(path, (80, 32), seed=number).name
        for left in (0, 40)[: 1 + number % 2]:
            points = _points(20, len(entries)) + np.array([left, 0])
            keypoints = [[*point, 1] for point in points.tolist()]
            keypoints[number], points[number] = [0, 0, 0], np.nan
            truth.rows.append((path, points, None))
            entry = {"image_id": number, "bbox": [left + 2, 2, left + 38, 30], "category_id": 1}
            entries.append({**entry, "keypoints": keypoints, "num_keypoints": 20})
    joints = [f"joint_{index}" for index in range(20)]
    category = {"supercategory": "animal", "id": 1, "name": "dog", "keypoints": joints}
    document = {"images": images, "annotations": entries, "categories": [category]}
    write_lines(truth.root / "keypoints.json", [json.dumps(document)])
    return truth


def write_mpii(parent, together=False):
    """``RELEASE`` has the fields that the set's README lists. The images and the annotations are
    two archives, and `together` moves the annotations out of their folder.

    The real annotations name three images that the archive lacks, and two of those names are here.
    Test images list their people with no joints, and some images list nobody.
    """
    truth, entries = Download(parent / "mpii"), []

    def person(points):
        joints = [
            {"id": np.uint8(index), "x": x, "y": y, "is_visible": _EMPTY if index in (8, 9) else 1}
            for index, (x, y) in enumerate(points)
            if np.isfinite(x)
        ]
        head = {"x1": 5, "y1": 2, "x2": 12, "y2": 9}
        return {**head, "annopoints": {"point": structs(joints[::-1])}, **place}

    def annotate(name, people):
        rects = structs(people) if people else _EMPTY
        entries.append({"image": {"name": name}, "annorect": rects, "frame_sec": 3, "vididx": 1})

    place = {"scale": 0.16, "objpos": {"x": 20, "y": 16}}
    for number in range(8):
        path = write_image(truth.root / "images" / f"{15601864 + number:09}.jpg", (80, 32), number)
        poses = [_points(16, len(truth.rows) + x) + np.array([x, 0]) for x in (0, 40)]
        for points in poses[: 1 + number % 2]:
            points[number] = np.nan
            truth.rows.append((path, points, None))
        people = [person(points) for points in poses[: 1 + number % 2]]
        annotate(path.name, people + [{**people[0], "annopoints": _EMPTY}] * (number == 0))
    for name in ("040348287.jpg", "013401523.jpg"):
        truth.absent.append(truth.root / "images" / name)
        annotate(name, [person(_points(16, 0))])
    for name, people in (("037454012.jpg", [place, place]), ("095071431.jpg", [])):
        annotate(write_image(truth.root / "images" / name, seed=50 + len(people)).name, people)
    release = {"annolist": structs(entries), "img_train": np.array([1] * 10 + [0] * 2, np.uint8)}
    release |= {"version": "12", "video_list": np.array(["generated"], object)}
    folder = truth.root if together else truth.root / "mpii_human_pose_v1_u12_2"
    write_mat(folder / "mpii_human_pose_v1_u12_1.mat", {"RELEASE": release})
    write_unread(folder, ["README.md", "bsd.txt"])
    return truth
