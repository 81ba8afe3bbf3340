import re

import pytest
import torch
from samples import random_model

from qd4v_core.models.loading import load_ensemble
from qd4v_tools.convert import convert

IMAGENET, HALF = (0.485, 0.456, 0.406), (0.5, 0.5, 0.5)


def saved(folder, name, prefix=""):
    state = {prefix + key: x for key, x in random_model(name).state_dict().items()}
    torch.save(state, folder / "weights.pth")
    return folder / "weights.pth"


@pytest.mark.parametrize("flags", [[], ["--architecture", "vit_tiny_patch16_224"]])
def test_a_bare_state_dict_gets_what_its_candidates_agree_on(tmp_path, flags):
    path, out = saved(tmp_path, "vit_tiny_patch16_224"), tmp_path / "out.safetensors"
    convert(path, out=out, architecture=flags[1] if flags else None)
    assert load_ensemble(out).spec.preprocessing.mean == HALF


@pytest.mark.lengthy
@pytest.mark.parametrize("name", ["vit_small_patch16_224", "resnet18d"])
def test_where_they_differ_each_printed_flag_chooses_one(tmp_path, refused, labelled, name):
    path, out = saved(tmp_path, name), tmp_path / "out.safetensors"
    run = ["--data", labelled, "--work-dir", tmp_path / "run"]
    message = refused("linear-eval", "--backbone", path, *run)
    assert "normalised" in refused("convert", path, "--out", out, "--architecture", name)
    means = []
    for offered in re.findall(r"--architecture (\S+) for", message):
        convert(path, out=out, architecture=offered, overwrite=True)
        means.append(load_ensemble(out).spec.preprocessing.mean)
    assert means == [IMAGENET, HALF]


def test_the_program_that_wrote_a_file_settles_it(tmp_path):
    path = saved(tmp_path, "resnet18d", "module.encoder_q.")
    assert load_ensemble(path).spec.preprocessing.mean == IMAGENET
