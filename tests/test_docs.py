"""The manual's examples, page by page, in a folder where the README's have run.

Only the schedules and sizes are cut, and the backbone has random weights.
"""

import argparse
import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from darts import write_darts
from samples import ROOT, tiny_defaults, tiny_ensemble, write_image, write_values

from qd4v_core.models.loading import save_ensemble
from qd4v_tools.cli import COMMANDS, main
from qd4v_tools.console import Parser
from qd4v_tools.scenes import draw_scene, write_scenes

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_BRIEF = "train_cfg.max_locations=500 train_cfg.steps=2"
_CROPS = (
    "model.data_preprocessor.size=(64,64) train_dataloader.dataset.pipeline.3.crop_size=(64,64)"
)
_NO_WORKERS = "{0}_dataloader.num_workers=0 {0}_dataloader.persistent_workers=False"
# What is added to a command that starts so. The first that fits is taken.
SHORTER = {
    "qd4v pretrain": "--cfg-options steps=2 size=32 batch_size=4 report_images=4",
    "qd4v train-seg uper.py": f"--cfg-options train_cfg.max_iters=1 {_CROPS}",
    "qd4v train-seg": f"--cfg-options {_BRIEF} train_cfg.l2=0.01",
    "qd4v audit --data runs": f"--folds 2 --cfg-options {_BRIEF}",
    "qd4v distill": "--steps 1",
    "python docs/make_scenes.py": "--width 64",
    "qd4v train-det": "SOLVER.MAX_ITER 1 MODEL.RPN.POST_NMS_TOPK_TEST 9 INPUT.MIN_SIZE_TEST 64",
    "python mmsegmentation/tools/train.py": (
        f"--cfg-options train_cfg.max_iters=1 {_CROPS} {_NO_WORKERS.format('train')} "
        f"{_NO_WORKERS.format('val')} train_dataloader.dataset.pipeline.2.scale=(96,64) "
        "val_dataloader.dataset.pipeline.1.scale=(96,64)"
    ),
    "python train_net.py": (
        "SOLVER.MAX_ITER 1 SOLVER.IMS_PER_BATCH 1 INPUT.MIN_SIZE_TRAIN (64,) "
        "DATALOADER.NUM_WORKERS 0 MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE 4 SOLVER.STEPS () "
        "SOLVER.WARMUP_ITERS 0 INPUT.MIN_SIZE_TEST 64 MODEL.RPN.POST_NMS_TOPK_TEST 4"
    ),
}


def blocks_of(page):
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), flags=re.M | re.S)


def examples_of(page):
    return [(kind, text) for kind, text in blocks_of(page) if kind in ("sh", "python", "yaml")]


def with_random_weights(text):
    text = text.replace("vit_small_patch14_dinov2.lvd142m", "test_vit.safetensors")
    return text.replace("resnet18.a1_in1k", "random.safetensors")


def run_line(line, patch):
    line = with_random_weights(line)
    added = next((words for start, words in SHORTER.items() if line.startswith(start)), "")
    program, *words = [*shlex.split(line, comments=True), *added.split()]
    if program == "qd4v":
        assert main(words) == 0
    elif program == "python":  # in this process, which has imported the frameworks already
        patch.setattr(sys, "argv", words)
        runpy.run_path(words[0], run_name="__main__")
    elif program != "source":
        subprocess.run(["bash", "-ec", line.replace("python ", f"{sys.executable} ")], check=True)


def follow(page, patch):
    for kind, text in examples_of(page):
        if named := re.match(r"# (\w+\.(py|yaml))\n", text):
            Path(named[1]).write_text(with_random_weights(text))
        elif kind == "sh":
            for line in text.splitlines():
                run_line(line, patch)
        else:
            exec(compile(text, page.name, "exec"), {})


def write_stock_data():
    for index, split in enumerate(["train", "train", "val"]):
        image, mask, _ = draw_scene((96, 64), index)
        root, stem = Path("data/cityscapes"), f"{split}/a/a_{index}"
        write_values(root / f"leftImg8bit/{stem}_leftImg8bit.png", image)
        write_values(root / f"gtFine/{stem}_gtFine_labelTrainIds.png", mask)
    from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES

    write_image(Path("datasets/coco/train2017/1.jpg"), (64, 64))
    box = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [8, 8, 40, 40], "iscrowd": 0}
    box["segmentation"] = [[8, 8, 48, 8, 8, 48]]
    coco = {
        "images": [{"id": 1, "file_name": "1.jpg", "width": 64, "height": 64}],
        "annotations": [box],
        "categories": [x for x in COCO_CATEGORIES if x["isthing"]],
    }
    Path("datasets/coco/annotations").mkdir()
    Path("datasets/coco/annotations/instances_train2017.json").write_text(json.dumps(coco))


@pytest.fixture(scope="module")
def after_the_readme(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        ensemble = tiny_ensemble(0, "resnet18", num_classes=1000)
        save_ensemble(ensemble, folder / "random.safetensors")
        tiny_defaults(folder, patch)
        write_scenes(folder / "my_data", {"train": 4, "val": 2, "test": 2}, (48, 32))
        for seed, name in enumerate(("new", "newer", "newest")):
            write_image(folder / "new_images" / f"{name}.jpg", seed=seed)
        write_image(folder / "image.jpg")
        write_stock_data()
        write_darts(folder / "my_coco", {"train": 4, "val": 1}, (96, 64))
        for name in ("configs", "docs"):
            (folder / name).symlink_to(ROOT / name)
        follow(PAGES[0], patch)
    return folder


@pytest.mark.lengthy
def test_the_readme_ends_with_masks(after_the_readme):
    assert (after_the_readme / "runs/masks/new.png").is_file()


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(x, id=x.stem, marks=[pytest.mark.slow] * (x.stem == "tutorial-paper"))
        for x in PAGES[1:]
        if examples_of(x)
    ],
)
def test_a_pages_examples_run(page, after_the_readme, monkeypatch, request):
    monkeypatch.chdir(after_the_readme)
    tiny_defaults(after_the_readme, monkeypatch)
    if "runs/det/" in page.read_text():
        shutil.copytree(request.getfixturevalue("det_run"), "runs/det")
    follow(page, monkeypatch)
    commands = "".join(text for kind, text in examples_of(page) if kind == "sh")
    for output in re.findall(r"(?:--work-dir|--out|OUTPUT_DIR) (\S+)", commands):
        assert Path(output).exists()


def test_every_command_in_the_manual_has_its_flags(capsys):
    known = {}
    for name in COMMANDS:
        with pytest.raises(SystemExit):
            main([name, "--help"])
        known[name] = set(re.findall(r"--[a-z0-9-]+", capsys.readouterr().out))
    text = "".join(page.read_text() for page in PAGES)
    used = re.findall(r"(?:^|`|-m )qd4v ([a-z][a-z-]+)([^`\n]*)", text, flags=re.M)
    assert {name for name, _ in used} == set(COMMANDS)
    for name, rest in used:
        assert set(re.findall(r"--[a-z0-9-]+", rest)) <= known[name], rest


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), flags=re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {name}"
            assert not anchor or anchor in anchors_of(target), f"{page.name}: {name}#{anchor}"
    assert [x.name for x in PAGES[1:] if f"(docs/{x.name})" not in PAGES[0].read_text()] == []


def test_every_flag_has_help_and_is_in_the_manual(monkeypatch):
    def look(parser, *_):
        for action in (x for x in parser._actions if x.help != argparse.SUPPRESS):
            assert action.help, f"{parser.prog} {action.dest}"
            flags = [x for x in action.option_strings if x.startswith("--")]
            assert not flags or flags[0] in text, f"{parser.prog} {flags[0]}"
        raise SystemExit

    text = "".join(page.read_text() for page in PAGES)
    for method in ("parse_known_args", "parse_intermixed_args"):
        monkeypatch.setattr(Parser, method, look)
    for name in COMMANDS:
        with pytest.raises(SystemExit):
            main([name])
