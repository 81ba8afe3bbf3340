"""Trains and scores a segmenter through mmengine's runner, so that a config's hooks are called."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from qd4v_core.data.parts import Parts
from qd4v_core.models.features import Compute
from qd4v_core.pipeline.task import Record, Resources
from qd4v_core.stopping import stopping_cleanly
from qd4v_dense.data.masks.layouts import Pair
from qd4v_dense.pixels.outcomes import Outcome
from qd4v_dense.pixels.task.config_files import copied, value_at
from qd4v_dense.pixels.task.plugin import uses_solver
from qd4v_dense.pixels.task.store import Configured
from qd4v_dense.seg.loop import FIT_RECORD
from qd4v_dense.seg.running.resuming import Saver
from qd4v_dense.seg.running.runner import ReadAhead, open_runner
from qd4v_dense.seg.segmentor import QDSegmentor, build_segmentor
from qd4v_dense.seg.tta import QDTTAModel


def train(
    segmenter: Configured, parts: Parts[Pair], resources: Resources[Outcome], compute: Compute
) -> Record:
    """`compute` gives the solver its maps. SGD sees other views at each step, and keeps none."""
    cfg, processes = copied(segmenter.cfg), resources.processes
    model: Any = segmenter.model
    model.tile = "auto"
    interval = value_at(cfg, "default_hooks.checkpoint.interval") or -1
    if uses_solver(cfg):
        model.compute = compute
    elif cfg.get("share_batch"):
        cfg["train_dataloader"]["batch_size"] //= processes.count
    cfg["resume"] = segmenter.checkpoint is not None
    pairs = {"fit": parts.fit, "held_out": parts.held_out}
    with ExitStack() as stack:
        runner = stack.enter_context(
            open_runner(cfg, model, pairs, resources, segmenter.checkpoint)
        )
        if not uses_solver(cfg):
            keeper = resources.checkpoints.keeper(resources.identity)
            stop = stack.enter_context(stopping_cleanly())
            runner.register_hook(Saver(keeper, interval, processes, stop))
        runner.train()
        return dict(runner.message_hub.get_info(FIT_RECORD))


def score(
    segmenter: Configured,
    pairs: Sequence[Pair],
    resources: Resources[Outcome],
    compute: Compute,
    tta: bool,
) -> list[Outcome]:
    """Only the first process gets them."""
    cfg = copied(segmenter.cfg)
    model: Any = segmenter.model
    if not isinstance(model, QDSegmentor):
        model = build_segmentor(cfg).eval()
        model.load_state_dict(segmenter.model.state_dict())
    model.tile = "auto"
    model.compute = compute
    cfg.update(default_scope="mmseg", test_cfg={"type": "TestLoop"}, load_from=None)
    dataset = cfg["test_dataloader"]["dataset"]
    dataset["part"] = "report"
    if tta:
        dataset["pipeline"] = cfg["tta_pipeline"]
    scored = QDTTAModel(model) if tta else model
    with open_runner(cfg, scored, {"report": pairs}, resources, training=False) as runner:
        metric = runner.test_evaluator.metrics[0]
        metric.keeps_masks = True
        runner.test_loop.dataloader = ReadAhead(runner.test_loop.dataloader)
        runner.test()
    return [metric.outcomes[str(x.image)] for x in pairs] if resources.processes.main else []
