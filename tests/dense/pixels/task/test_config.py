import copy

import pytest
from samples import ROOT

import qd4v
from qd4v_core.errors import InputError
from qd4v_dense.data.masks.drawing import default_palette
from qd4v_dense.data.masks.labels import Labels
from qd4v_dense.data.masks.layouts import Layout
from qd4v_dense.pixels.task import building
from qd4v_dense.pixels.task.config import read_config, resolve
from qd4v_dense.pixels.task.config_files import value_at
from qd4v_dense.pixels.task.plugin import needs_plugin

CONFIGS = ROOT / "configs"


@pytest.mark.parametrize(
    ("key", "nearest"),
    [
        ("train_cfg.memory_bg", "memory_gb"),
        ("trian_cfg.l2", "train_cfg"),
        ("dataset.ignore_idx", "ignore_index"),
        ("model.backbone.brnches", "branches"),
        ("model.backbone.outputs", "branches"),
        ("train_cfg.max_cells", "max_locations"),
        ("dataset.picture_suffix", "image_suffix"),
        ("model.fusion.methd", "method"),
        ("train_dataloader.batchsize", "batch_size"),
        ("optim_wrapper.optimizer.momentun", "momentum"),
        ("optim_wrapper.optimizer.nesterow", "nesterov"),
        ("param_scheduler.0.eta_mn", "eta_min"),
    ],
)
def test_a_misspelt_option_gets_the_nearest_key(key, nearest):
    with pytest.raises(InputError, match=f"Did you mean '{nearest}'"):
        read_config(CONFIGS / "camvid_qd.py", {key: 1})


def test_real_keys_that_the_config_does_not_set_are_accepted():
    options = {"train_cfg.iterations": 5, "optim_wrapper.optimizer.nesterov": True}
    cfg = read_config(CONFIGS / "camvid_qd.py", options)
    assert {key: value_at(cfg, key) for key in options} == options


@pytest.fixture
def with_fcn_head(tmp_path):
    head = "dict(_delete_=True, type='FCNHead', channels=8, num_convs=1)"
    base = str(CONFIGS / "folder_qd_sgd.py")
    (tmp_path / "fcn.py").write_text(f"_base_ = [{base!r}]\nmodel = dict(decode_head={head})\n")
    return tmp_path / "fcn.py"


@pytest.mark.parametrize(
    "options",
    [
        {"model.decode_head.in_channels": 512},
        {"model.decode_head.out_channels": 1},
        {
            "model.decode_head.ema_channels": 4,
            "model.decode_head.type": "EMAHead",
        },
        {"model.neck": {"type": "FPN", "in_channels": [8]}, "model.neck.out_channels": 8},
        {"train_cfg.val_begin": 5, "default_hooks.checkpoint.save_begin": 5},
        {"custom_hooks.0.priority": "LOW"},
    ],
)
def test_an_option_may_set_whatever_the_sections_class_takes(with_fcn_head, options):
    cfg = read_config(with_fcn_head, options)
    key, value = [*options.items()][-1]
    assert value_at(cfg, key) == value


def test_a_misspelt_argument_of_a_stock_head_gets_the_nearest_in_its_signature(with_fcn_head):
    with pytest.raises(InputError, match="Did you mean 'dropout_ratio'"):
        read_config(with_fcn_head, {"model.decode_head.dropout_rate": 0})


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("model = dict(fusion=dict(balanse=0))", "Did you mean 'balance'"),
        ("model = dict(type='EncoderDecoder')", "must be 'QDSegmentor'"),
        ("model = dict(", "cannot be read"),
        ("val_dataloader = dict(dataset=dict(ignore_index=3))", "belongs in the section"),
    ],
)
def test_a_wrong_config_file_is_explained(tmp_path, line, cause):
    (tmp_path / "mine.py").write_text(f"_base_ = [{str(CONFIGS / 'camvid_qd.py')!r}]\n{line}\n")
    labels = Labels("ab", default_palette(2), (0, 1))
    with pytest.raises(InputError, match=cause):
        resolve(read_config(tmp_path / "mine.py", {}), Layout("data"), labels)


@pytest.mark.parametrize("kind", ["", "_convnext"])
@pytest.mark.parametrize(("name", "batch"), [("cityscapes_qd", 8), ("ade20k_qd", 16)])
def test_the_published_configs_hold_the_published_settings(name, batch, kind):
    frozen, tuned = (read_config(CONFIGS / f"{name}{x}{kind}.py", {}) for x in ("", "_finetune"))
    published = {
        "train_cfg.max_iters": 40000,
        "optim_wrapper.optimizer.type": "SGD",
        "optim_wrapper.optimizer.lr": 0.001,
        "model.data_preprocessor.size": (512, 512),
        "train_dataloader.batch_size": batch,
        "model.backbone.output_stride": 16,
        "model.decode_head.in_index": (3,),
        "model.fusion.method": "least_squares",
        "model.fusion.baseline": False,
    }
    for cfg, frozen_stages in ((frozen, 4), (tuned, -1)):
        assert cfg["model"]["backbone"].get("frozen_stages", 4) == frozen_stages
        assert {key: value_at(cfg, key) for key in published} == published


def test_the_solvers_configs_need_no_framework_unless_they_resize_with_it():
    plain = {x.stem for x in CONFIGS.glob("*_*[a-z].py") if not needs_plugin(read_config(x, {}))}
    assert plain == {
        *("folder_detail", "folder_qd", "camvid_qd", "camvid_qd_published"),
        *("cityscapes_qd_fast", "cityscapes_qd_fast_convnext"),
    }


@pytest.mark.parametrize(
    "options",
    [
        {"custom_hooks": [{"type": "EmptyCacheHook"}]},
        {"default_hooks.visualization.draw": True},
        {"train_dataloader.sampler.shuffle": True},
        {"val_dataloader.dataset.pipeline.1": {"_delete_": True, "type": "CLAHE"}},
        {"model.data_preprocessor.test_cfg": {"size_divisor": 32}},
        {"model.decode_head.loss_decode": {"type": "DiceLoss"}},
        {"randomness.deterministic": True},
    ],
)
def test_what_only_the_runner_would_heed_goes_through_it(options):
    assert needs_plugin(read_config(CONFIGS / "folder_qd.py", options))


def test_a_runs_config_is_resolved_once_and_never_changed(scenes, backbone, tmp_path, monkeypatch):
    seen = []

    def watched(written, *others):
        before, cfg = copy.deepcopy(written), resolve(written, *others)
        seen.extend([(written, before), (cfg, copy.deepcopy(cfg))])
        return cfg

    monkeypatch.setattr(building, "resolve", watched)
    qd4v.train_seg("folder_qd.py", data=scenes, backbone=backbone, work_dir=tmp_path, max_side=48)
    assert [cfg == before for cfg, before in seen] == [True, True]
