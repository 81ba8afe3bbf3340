"""The readouts' classification sets. Each writer unpacks its set under `parent`."""

import json
import pickle

import numpy as np
from samples import write_image

from published.files import Download, structs, write_bytes, write_lines, write_mat, write_unread
from published.imagenet import write_imagenet

SPLITS = ("train", "val", "test")


def _pixels(count, side, seed):
    return np.random.default_rng(seed).integers(0, 256, (count, side, side, 3), np.uint8)


def _write_batch(truth, name, split, fields, names):
    """A row of a batch is an image's red plane, then its green, then its blue."""
    images = _pixels(len(names), 32, len(truth.rows))
    truth.rows += [(image, label, split) for image, label in zip(images, names, strict=True)]
    batch = {"batch_label": name, "data": images.transpose(0, 3, 1, 2).reshape(len(names), -1)}
    batch["filenames"] = [f"{label}_s_{index:06}.png" for index, label in enumerate(names)]
    write_bytes(truth.root / name, pickle.dumps({**batch, **fields}, protocol=2))


def write_cifar10(parent):
    """As torchvision's CIFAR10 lists and reads the files of ``cifar-10-python.tar.gz``."""
    truth, names = Download(parent / "cifar-10-batches-py"), ["airplane", "automobile"]
    for name in (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"):
        split = "test" if name == "test_batch" else "train"
        _write_batch(truth, name, split, {"labels": [0, 1] * 2}, names * 2)
    meta = {"label_names": names, "num_cases_per_batch": 4, "num_vis": 3072}
    write_bytes(truth.root / "batches.meta", pickle.dumps(meta, protocol=2))
    write_unread(truth.root, ["readme.html"])
    return truth


def write_cifar100(parent):
    """As torchvision's CIFAR100 lists and reads the files of ``cifar-100-python.tar.gz``."""
    truth, names = Download(parent / "cifar-100-python"), ["apple", "bee", "whale"]
    for split in ("train", "test"):
        labels = {"fine_labels": [0, 1, 2] * 4, "coarse_labels": [1, 2, 0] * 4}
        _write_batch(truth, split, split, labels, names * 4)
    meta = {"fine_label_names": names, "coarse_label_names": ["aquatic", "fruit", "insects"]}
    write_bytes(truth.root / "meta", pickle.dumps(meta, protocol=2))
    write_lines(truth.root / "file.txt~", [])
    return truth


def write_fc100(parent):
    """It is CIFAR-100, of whose three classes here the bee and the whale are FC100's test ones."""
    truth = write_cifar100(parent)
    truth.rows = [(image, name, "test") for image, name, _ in truth.rows if name != "apple"]
    return truth


def write_stl10(parent):
    """As the set's page describes ``stl10_binary``: each plane is stored column by column, and the
    labels count from 1. The truth calls its car an automobile, as CIFAR-10 does.
    """
    truth = Download(parent / "stl10_binary")
    for seed, split in enumerate(("train", "test", "unlabeled")):
        images = _pixels(4, 96, seed)
        write_bytes(truth.root / f"{split}_X.bin", images.transpose(0, 3, 2, 1).tobytes())
        if split != "unlabeled":
            write_bytes(truth.root / f"{split}_y.bin", bytes([1, 3] * 2))
            truth.rows += zip(images, ["airplane", "automobile"] * 2, [split] * 4, strict=True)
    write_lines(truth.root / "class_names.txt", ["airplane", "bird", "car"])
    write_lines(truth.root / "fold_indices.txt", ["0 1 "] * 10)
    return truth


def write_cars(parent, form="splits"):
    """Stanford Cars, after the listings in the READMEs of projects that use it.

    ``splits`` is cars_train.tgz, cars_test.tgz, car_devkit.tgz and the test labels. ``nested`` has
    each of those in a folder of its own. ``one folder`` is car_ims.tgz with cars_annos.mat.
    """
    truth, names = Download(parent / "stanford_cars"), ["Audi TT Coupe 2011", "Ram C/V Cargo Van"]
    box = {"bbox_x1": 3, "bbox_y1": 4, "bbox_x2": 30, "bbox_y2": 25}
    listed, together = {"train": [], "test": []}, []
    for split, entries in listed.items():
        folder = truth.root.joinpath(*[f"cars_{split}"] * (1 + (form == "nested")))
        for index in range(10):
            label, whole = index % 2, f"car_ims/{len(together) + 1:06}.jpg"
            path = truth.root / whole if form == "one folder" else folder / f"{index + 1:05}.jpg"
            truth.add(path, names[label], split)
            entries.append({**box, "class": np.uint8(label + 1), "fname": path.name})
            flags = {"class": np.uint8(label + 1), "test": np.uint8(split == "test")}
            together.append({"relative_im_path": whole, **box, **flags})
    meta = {"class_names": np.array(names, object)}
    if form == "one folder":
        write_mat(truth.root / "cars_annos.mat", {"annotations": structs(together), **meta})
        return truth
    devkit = truth.root / ("car_devkit/devkit" if form == "nested" else "devkit")
    unlabelled = [{**box, "fname": entry["fname"]} for entry in listed["test"]]
    write_mat(devkit / "cars_meta.mat", meta)
    write_mat(devkit / "cars_train_annos.mat", {"annotations": structs(listed["train"])})
    write_mat(devkit / "cars_test_annos.mat", {"annotations": structs(unlabelled)})
    write_mat(
        truth.root / "cars_test_annos_withlabels.mat", {"annotations": structs(listed["test"])}
    )
    write_unread(devkit, ["README.txt", "eval_train.m"])
    write_lines(devkit / "train_perfect_preds.txt", [x["class"] for x in listed["train"]])
    return truth


def write_dtd(parent, torchvision=False):
    """After a published listing of ``dtd-r1.0.1.tar.gz``. torchvision has it in a second dtd/."""
    truth = Download(parent / "dtd")
    folder = truth.root / "dtd" if torchvision else truth.root
    names = [f"{kind}/{kind}_{index:04}.jpg" for index in range(9) for kind in ("banded", "dotted")]
    for number in range(1, 11):
        for turn, split in enumerate(SPLITS):
            own = [name for i, name in enumerate(names) if (i + number) % 3 == turn]
            write_lines(folder / "labels" / f"{split}{number}.txt", sorted(own))
            for name in own * (number == 1):
                truth.add(folder / "images" / name, name.split("/")[0], split)
    joint = (f"{name} {name.split('/')[0]} " for name in names)
    write_lines(folder / "labels/labels_joint_anno.txt", joint)
    write_mat(folder / "imdb/imdb.mat", {"images": {"name": np.array(names, object)}})
    return truth


def write_aircraft(parent):
    """After published listings of ``fgvc-aircraft-2013b``, which has labels at three levels."""
    truth = Download(parent / "fgvc-aircraft-2013b")
    folder, stems = truth.root / "data", {}
    levels = {
        ("variant", "variants"): ["707-320", "Cessna 172", "F-16A/B"],
        ("family", "families"): ["Boeing 707", "Cessna 172", "F-16"],
        ("manufacturer", "manufacturers"): ["Boeing", "Cessna", "Lockheed Martin"],
    }
    for split in SPLITS:
        stems[split] = [f"{34309 + len(truth.rows) + index:07}" for index in range(3)]
        for stem, name in zip(stems[split], levels["variant", "variants"], strict=True):
            truth.add(folder / "images" / f"{stem}.jpg", name, split)
        write_lines(folder / f"images_{split}.txt", stems[split])
    write_lines(folder / "images_box.txt", (f"{x.stem} 3 4 30 25" for x, _, _ in truth.rows))
    for (level, plural), names in levels.items():
        write_lines(folder / f"{plural}.txt", names)
        for split, own in {**stems, "trainval": stems["train"] + stems["val"]}.items():
            lines = (f"{stem} {names[index % 3]}" for index, stem in enumerate(own))
            write_lines(folder / f"images_{level}_{split}.txt", lines)
    write_unread(truth.root, ["README.md", "README.html", "evaluation.m", "example_evaluation.m"])
    return truth


def write_caltech101(parent, torchvision=False):
    """``caltech-101.zip`` holds two more archives, which are unpacked here beside themselves.
    torchvision's Caltech101 has the same in caltech101/.
    """
    truth = Download(parent / ("caltech101" if torchvision else "caltech-101"))
    for name in ("BACKGROUND_Google", "ant"):
        for number in range(1, 32):
            truth.add(truth.root / f"101_ObjectCategories/{name}/image_{number:04}.jpg", name)
    write_mat(truth.root / "Annotations/ant/annotation_0001.mat", {"box_coord": [2, 30, 3, 38]})
    write_unread(
        truth.root, ["101_ObjectCategories.tar.gz", "Annotations.tar", "show_annotation.m"]
    )
    write_unread(parent / "__MACOSX" / truth.root.name, ["._101_ObjectCategories.tar.gz"])
    return truth


def write_flowers102(parent, torchvision=False):
    """``102flowers.tgz`` unpacks into jpg/, and the labels are two downloads of their own, as
    torchvision's Flowers102 lists them. The optional segmim/ holds images that are not its own.
    """
    truth = Download(parent / ("flowers-102" if torchvision else "flowers"))
    labels, ids = [77, 1] * 4, {"trnid": [8, 1], "valid": [3, 2], "tstid": [4, 5, 6, 7]}
    for split, numbers in zip(SPLITS, ids.values(), strict=True):
        for number in numbers:
            truth.add(truth.root / f"jpg/image_{number:05}.jpg", f"{labels[number - 1]:03}", split)
    write_image(truth.root / "segmim/segmim_00001.jpg")
    write_mat(truth.root / "imagelabels.mat", {"labels": np.array(labels, np.uint8)})
    write_mat(truth.root / "setid.mat", {key: np.array(x, np.uint16) for key, x in ids.items()})
    return truth


def write_cub(parent):
    """After published listings of ``CUB_200_2011.tgz``, which also drops attributes.txt beside."""
    truth, names = Download(parent / "CUB_200_2011"), ["001.Black_footed_Albatross", "002.Laysan"]
    lists = {"images": [], "image_class_labels": [], "train_test_split": [], "bounding_boxes": []}
    for index in range(8):
        name, trains = names[index // 4], index % 2
        file = f"{name}/{name[4:]}_{index:04}_796111.jpg"
        truth.add(truth.root / "images" / file, name, "train" if trains else "test")
        cells = (file, index // 4 + 1, trains, "3.0 4.0 30.0 25.0")
        for lines, cell in zip(lists.values(), cells, strict=True):
            lines.append(f"{index + 1} {cell}")
    lists["classes"] = [f"{number} {name}" for number, name in enumerate(names, 1)]
    lists |= {"parts/parts": ["1 back"], "parts/part_locs": ["1 1 12.0 9.0 1"]}
    lists["attributes/image_attribute_labels"] = ["1 1 0 3 27.7080"]
    for name, lines in lists.items():
        write_lines(truth.root / f"{name}.txt", lines)
    write_lines(parent / "attributes.txt", ["1 has_bill_shape::dagger"])
    write_unread(truth.root, ["README"])
    return truth


def write_plant_disease(parent):
    """Kaggle's saroz014/plant-disease, with the paths that the CD-FSL benchmark's loaders use."""
    truth = Download(parent / "plant-disease")
    for index, split in enumerate(["train"] * 4 + ["test"] * 2):
        name = ("Apple___Apple_scab", "Pepper,_bell___healthy")[index % 2]
        path = truth.root / "dataset" / split / name / f"0a5e9323___FREC_Scab {index}.JPG"
        truth.add(path, name, split)
    return truth


def write_domainnet(parent, domain, lists="official"):
    """A domain's archive, and lists shaped like those of virajprabhu/SENTRY, which keep 40 classes.

    With ``official`` the lists lie beside the images and have every class, of which axe and zebra
    are not among the 40. With ``sentry`` they are that repository's, in txt/.
    """
    truth = Download(parent / "domainnet")
    for split in ("train", "test"):
        lines = []
        for number, name in enumerate(("airplane", "axe", "truck", "zebra")):
            for index in range(2):
                file = f"{domain}/{name}/{domain}_{number + 1:03}_{index + 2 * len(split):06}.jpg"
                if kept := name in ("airplane", "truck"):
                    truth.add(truth.root / file, name, split)
                else:
                    write_image(truth.root / file)
                lines += [f"{file} {number}"] * (kept or lists == "official")
        name = f"{domain}_{split}.txt" if lists == "official" else f"txt/{domain}_{split}_mini.txt"
        write_lines(truth.root / name, lines)
    return truth


def write_imagenet_shift(parent, kind):
    """ImageNet-R and -A unpack into a folder of their name with a README, and -Sketch into sketch/,
    as the data pages of projects that use them list them.
    """
    truth = Download(parent / ("sketch" if kind == "sketch" else f"imagenet-{kind}"))
    file = {"r": "art_{}.jpg", "a": "0.00011{}_fox _ fox_0.99.jpg", "sketch": "sketch_{}.JPEG"}[
        kind
    ]
    for index, wnid in enumerate(("n01443537", "n01484850") * 2):
        truth.add(truth.root / wnid / file.format(index), wnid, "test")
    write_unread(truth.root, ["README.txt"] * (kind != "sketch"))
    return truth


def write_imagenet_part(parent, name, form="archives"):
    """ImageNet as `published.imagenet` writes it, with the list that makes it the set `name`.

    BREEDS is a program, so its lists are in the form that our manual asks for.
    """
    tree = write_imagenet(parent, form, counts=(2, 1, 1))
    first, second, third, fourth = tree.wnids
    kept = {wnid: wnid for wnid in tree.wnids}
    if name == "imagenet100":
        kept = {wnid: wnid for wnid in (second, fourth)}
        write_lines(tree.root / "imagenet100.txt", kept)
    elif name != "imagenet":
        for number in range(996):
            (tree.data / "train" / f"n1{number:07}").mkdir()
        made = [["n1", "n2"], [[[0], [2]], [[1], [3]]], {0: "carp", 1: "shark"}]
        write_lines(tree.root / f"{name.partition('-')[0]}.json", [json.dumps(made)])
        wnids = (second, fourth) if name.endswith("-target") else (first, third)
        kept = dict(zip(wnids, ("carp", "shark"), strict=True))
    rows = [
        (path, kept[tree.classes[path]], split)
        for split in ("train", "val")
        for path in tree.images[split]
        if tree.classes[path] in kept
    ]
    return Download(tree.root, rows)
