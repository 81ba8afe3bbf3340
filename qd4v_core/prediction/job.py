"""``qd4v predict``: plans the files, skips what is done, and writes the rest."""

import base64
import io
import os
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from qd4v_core.data.finding.parts import MASKS
from qd4v_core.data.finding.results import DATA_SET, OVERLAYS
from qd4v_core.data.finding.words import GROUPS_FILE
from qd4v_core.errors import InputError, ProblemsError, raise_problems, some
from qd4v_core.parallel.processes import Processes
from qd4v_core.prediction.journal import Journal
from qd4v_core.prediction.model import Model
from qd4v_core.prediction.overlapping import predict_each
from qd4v_core.prediction.planning import Planner
from qd4v_core.prediction.results import Result
from qd4v_core.prediction.sources import Frames, open_source
from qd4v_core.prediction.videos import writing_video
from qd4v_core.prediction.writer import Named, Writer, numbered, read_table, renamed
from qd4v_core.progress import bar, log
from qd4v_core.reporting.reports import as_csv
from qd4v_core.storage.outputs import LOCK, Outputs, working_alone
from qd4v_core.storage.ownership import LONGEST_NAME, OUTPUTS, Folder, Record, encode_image


class _Plan(NamedTuple):
    """`done` images are in the journal, and `kept` ones have labels that are not to be touched.

    `lists` has the text of each list of classes, and `groups` is the table for a video's frames.
    """

    done: set[str]
    kept: set[str]
    lists: dict[str, str]
    groups: str | None
    outputs: Outputs


class _Done(NamedTuple):
    """An image's line in the journal, and the contents of its files."""

    line: dict[str, Any]
    files: list[bytes]


class Job:
    """Every process makes one and runs it. `identity` has all that the results depend on, besides
    the images.
    """

    def __init__(
        self,
        model: Model[Any],
        writer: Writer,
        source: Path,
        out: Path,
        identity: Mapping[str, Any],
        *,
        resume: bool,
        overwrite: bool,
    ) -> None:
        self.model = model
        self.writer = writer
        self.out = out
        self.resume = resume
        self.overwrite = overwrite
        mirrored = writer.overlays or bool(writer.files("an image"))
        home = out / writer.image_folder if writer.key else None
        self.source = open_source(source, out, model._bands, mirrored, writer.overlays, home)
        self.video = self.source.video if isinstance(self.source, Frames) else None
        self._things = "frames" if self.video else "images"
        self.overlay = renamed(source.name, ".mp4", OVERLAYS)
        self.journal = Journal(out, source, writer.key, identity)
        self.problems = self._leave_out_long_names()
        writer.check(self.source.names)

    def files(self, name: str) -> list[str]:
        """A data set needs a video's frames as files. Their overlays make a video."""
        files = self.writer.files(name)
        if self.video is None and self.writer.overlays:
            return [*files, renamed(name, ".jpg", OVERLAYS)]
        if self.video is not None and self.writer.key:
            return [*files, self._frame(name)]
        return files

    def _frame(self, name: str) -> str:
        return renamed(name, ".jpg", self.writer.image_folder)

    def _leave_out_long_names(self) -> list[str]:
        """Those that a longer ending takes past the limit. They do not stop the others."""

        def fits(name: str) -> bool:
            lengths = (len(os.fsencode(PurePosixPath(file).name)) for file in self.files(name))
            return max(lengths, default=0) <= LONGEST_NAME

        fitting = {name for name in self.source.names if fits(name)}
        paths = dict.fromkeys(x for name, x in self.source.paths.items() if name not in fitting)
        problems = [f"{path}: its name is too long for its results. Shorten it." for path in paths]
        if self.video or not fitting:
            raise_problems("Nothing can be written:", problems)
        self.source.names = [name for name in self.source.names if name in fitting]
        return problems

    def run(self, processes: Processes) -> list[Path]:
        with ExitStack() as stack:
            skipped = set[str]()
            with processes.together():
                if processes.main:
                    if not os.path.lexists(self.out / LOCK):
                        self._plan()  # so that a refusal leaves no folder or lock behind
                    stack.enter_context(working_alone(self.out))
                    plan = self._plan()
                    self._announce(plan)
                    # Every frame is predicted, as the overlay needs them all.
                    skipped = plan.done if self.video else plan.done | plan.kept
            skipped, listed = processes.collect((set(skipped), self.source.names))[0]
            with processes.together():
                if listed != self.source.names:
                    raise InputError(
                        "The machines see different images. Give each the same folder."
                    )
            # The first process has fitted its writer to the folder, which only it need see.
            self.writer = processes.collect(self.writer)[0]
            if not processes.main:
                self._predict(skipped, lambda _: None, processes)
                return []
            with plan.outputs as folder, self.journal, self._writing(plan, folder) as write:
                self._predict(skipped, write, processes)
            return self._conclude([x for x in listed if x in plan.done or x in plan.kept])

    def _plan(self) -> _Plan:
        writer, names = self.writer, self.source.names
        self.journal.recall(self.resume, strictly=writer.kind is None)
        record = Record(self.out / OUTPUTS).read()
        place = self.model._predictor.destination(writer, self.out, names)
        if place is None:
            lists = {x: text for x, text in writer.class_lists().items() if record.is_free(x)}
        else:
            lists = writer.fit_into(place)
        planner = Planner(self.source, writer, self.files, self.journal, record, place)
        done = planner.done()
        planner.require_own_names(self.overwrite)
        kept = planner.kept(done, self.resume, self.overwrite)
        new = [name for name in names if name not in done and name not in kept]
        groups = None
        if place is not None:
            place.require_listed(new)
            if self.video and writer.key:
                groups = numbered(GROUPS_FILE, record.is_free)
        self._require_room_in_shared(record)

        written = [writer.shared, *lists, *(file for name in new for file in self.files(name))]
        if self.video:
            written += [self.overlay, groups]
        inputs = set(self.source.paths.values())
        outputs = Outputs(self.out, filter(None, written), inputs=inputs, locked=True)
        return _Plan(done, kept, lists, groups, outputs)

    def _require_room_in_shared(self, record: Record) -> None:
        file = self.writer.shared
        if not file or not record.owns(file) or self.writer.can_extend(self.out / file):
            return
        for name, _ in self.writer.read(self.out / file):
            if name not in self.source.paths:
                raise InputError(
                    f"{self.out / file} has another kind of result for other images, such as "
                    f"{name}, which would be lost. Choose another --out."
                )

    def _announce(self, plan: _Plan) -> None:
        total = f"{len(self.source.names)} {self._things}"
        if plan.done:
            log.info(f"Resuming: {len(plan.done)} of {total} are done.")
        if kept := plan.kept - plan.done:
            log.info(f"{len(kept)} of {total} have labels already, which are kept.")

    def _predict(
        self, skipped: set[str], write: Callable[[Any], None], processes: Processes
    ) -> None:
        items = self.source.items(frozenset(skipped))
        batch_size = self.model._predictor.batch_size(self.source.size)
        predict_each(items, self.model._predict, self._encode, write, batch_size, processes)

    def _encode(self, named: Named, result: Result) -> _Done:
        files, entry = self.writer.encode(named, result)
        remarks = [result._remark] if result._remark else []
        line = {"name": named.name, "entry": entry, "remarks": remarks}
        contents = list(files)
        if self.video is not None:
            marks: Any = result._marks()
            np.savez_compressed(packed := io.BytesIO(), **marks)
            line["marks"] = base64.b64encode(packed.getvalue()).decode()
            if self.writer.key:
                contents.append(encode_image(result.image, "JPEG", quality=95))
        elif self.writer.overlays:
            contents.append(encode_image(result.plot(), "JPEG", quality=90))
        return _Done({**line, "sums": [zlib.crc32(x) for x in contents]}, contents)

    @contextmanager
    def _writing(self, plan: _Plan, folder: Folder) -> Iterator[Callable[[Any], None]]:
        """Gives the function that takes each image's result, and adds its name to those done."""
        names = self.source.names
        done = plan.done
        if self.writer.kind is not None or plan.lists:
            state = DATA_SET + (self.writer.key or MASKS)
            if state not in folder.record.states:
                folder.record.add(state=state)
        for file, text in plan.lists.items():  # first, as labels mean nothing without them
            folder.write(file, text)

        def write(own: _Done | InputError) -> None:
            shown.update()
            if isinstance(own, InputError):
                self.problems.append(str(own))
                return
            name = own.line["name"]
            if name not in plan.kept:
                for file, content in zip(self.files(name), own.files, strict=True):
                    folder.write(file, content)
            self.journal.add({**own.line, "stamp": self.source.stamp(name)})
            done.add(name)
            if self.video:
                add_overlay(own.line["marks"])

        with ExitStack() as stack:
            if isinstance(self.source, Frames):
                add_overlay = stack.enter_context(self._overlay_video(folder, self.source))
                for name in names[: len(done)]:
                    add_overlay(self.journal[name]["marks"])
            start = len(done if self.video else done | plan.kept)
            shown = stack.enter_context(bar("Predicting", len(names), start))
            try:
                yield write
            except KeyboardInterrupt:
                log.info(f"{len(done)} {self._things} are done. To go on, give the command again.")
                raise
            finally:
                if plan.groups is not None and done:  # the frames are data even after a stop
                    self._write_groups(plan.groups, names[: len(done)], folder)
        self._write_shared([x for x in names if x in done and x not in plan.kept], folder)
        self._warn([name for name in names if name in done])
        if not self.problems:
            self.journal.add({"finished": True})

    @contextmanager
    def _overlay_video(self, folder: Folder, source: Frames) -> Iterator[Callable[[str], None]]:
        """Gives a function that takes each frame's marks in turn. The journal keeps those, so the
        video is whole after resuming too.
        """
        frames = source.items()
        predictor = self.model._predictor

        def add(text: str) -> None:
            named, read = next(frames)
            marks = dict(np.load(io.BytesIO(base64.b64decode(text))))
            add_frame(predictor.result._draw(read(), marks, predictor.legend), named.seconds or 0)

        with writing_video(folder.writing(self.overlay), source.video, source.size) as add_frame:
            yield add

    def _write_groups(self, file: str, names: list[str], folder: Folder) -> None:
        """Each frame's path, with its video's name and its time."""
        assert isinstance(self.source, Frames)
        rows: dict[str, list[Any]] = {"image": ["image", "group", "seconds"]}
        if folder.record.owns(file):
            rows = {row[0]: row for row in read_table(self.out / file)}
        for name in names:
            frame = self._frame(name)
            rows[frame] = [frame, self.source.paths[name].stem, self.source.seconds[name]]
        folder.write(file, as_csv(rows.values()))

    def _write_shared(self, names: list[str], folder: Folder) -> None:
        """With the entries that earlier jobs gave to other images."""
        file = self.writer.shared
        if not (file and names):
            return
        path = self.out / file
        new = set(names)
        extends = folder.record.owns(file) and self.writer.can_extend(path)

        def entries() -> Iterator[tuple[str, Any]]:
            if extends:
                yield from (pair for pair in self.writer.read(path) if pair[0] not in new)
            yield from ((name, self.journal[name]["entry"]) for name in names)

        with folder.writing(file) as partial, partial.open("wb") as opened:
            opened.writelines(x.encode(errors="replace") for x in self.writer.finish(entries))

    def _warn(self, names: list[str]) -> None:
        counts = Counter[str]()
        first: dict[str, str] = {}
        for name in names:
            for remark in self.journal[name]["remarks"]:
                counts[remark] += 1
                first.setdefault(remark, name)
        for remark, count in counts.items():
            log.warning(f"{count} of the {self._things}, such as {first[remark]}, {remark}")

    def _conclude(self, names: list[str]) -> list[Path]:
        own = [self.out / files[0] for files in map(self.writer.files, names) if files]
        shared = self.writer.shared
        if not (shared and (self.out / shared).exists()):
            shared = type(self.writer).shared  # the corrected file has every image
        parts = [*(file for name in names[:1] for file in self.files(name)), shared]
        if self.video:
            parts.append(self.overlay)
        written = f"The results of {len(names)} {self._things} are in {self.out}"
        log.info(f"{written}, such as {some([x for x in parts if x])}.")
        if len(self.source.names) == 1:
            with suppress(OSError):  # there is nothing to resume
                self.journal.path.unlink()
        if self.problems:
            heading = f"{written}, but {len(self.problems)} cannot be read. Mend or remove these,"
            raise ProblemsError([(f"{heading} and give the command again:", self.problems)])
        if self.video and self.video.problem:
            raise InputError(f"{self.video.problem} {written}. For the rest, copy the video again.")
        return [path for path in own or [self.out / str(shared)] if path.exists()]
