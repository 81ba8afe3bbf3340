"""``qd4v predict``: plans the files, skips what is done, and writes the rest."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from qd4v_dense.inference.journal import Journal
from qd4v_dense.inference.model import Model
from qd4v_dense.inference.overlapping import predict_each
from qd4v_dense.inference.overlay_video import marks_as_text, overlay_video
from qd4v_dense.inference.plain import encode_overlay, overlay_name
from qd4v_dense.inference.results import Result
from qd4v_dense.inference.sources import Frames, open_source
from qd4v_dense.inference.writer import Named, Writer, renamed
from qd4v_pretrain.core.errors import InputError, ProblemsError, some
from qd4v_pretrain.core.ownership import (
    OUTPUTS,
    Record,
    atomic_path,
    encode_image,
    write_bytes,
)
from qd4v_pretrain.core.processes import Processes
from qd4v_pretrain.core.progress import bar, log
from qd4v_pretrain.core.storage.outputs import Outputs
from qd4v_pretrain.data.finding.results import DATA_SET, OVERLAYS


class _Done(NamedTuple):
    """An image's line in the journal, and the contents of its files."""

    line: dict[str, Any]
    files: list[bytes]


class Job:
    """Every process makes one and runs it. `identity` has all else that the results depend on."""

    def __init__(
        self,
        model: Model[Any],
        writer: Writer,
        source: Path,
        out: Path,
        identity: Mapping[str, Any],
    ) -> None:
        self.model, self.writer, self.out = model, writer, out
        mirrored = writer.overlays or bool(writer.files("an image"))
        self.source = open_source(source, out, model._bands, mirrored, writer.overlays)
        self.video = self.source.video if isinstance(self.source, Frames) else None
        self.shared = [*writer.shared, *[renamed(source.name, ".mp4", OVERLAYS)] * bool(self.video)]
        self.journal, self.problems = Journal(out, source, writer.key, identity), list[str]()
        writer.check(self.source.names)

    def files(self, name: str) -> list[str]:
        """A data set needs a video's frames as files. Their overlays make a video."""
        if self.video is None:
            return [*self.writer.files(name), *[overlay_name(name)] * self.writer.overlays]
        frame = renamed(name, ".jpg", self.writer.image_folder)
        return [*self.writer.files(name), *[frame] * bool(self.writer.key)]

    def run(self, resume: bool, processes: Processes) -> list[Path]:
        done = set[str]()
        with processes.together():
            if processes.main:
                done = self._done_before(resume)
                outputs = self._plan(done)
        done, listed = processes.collect((done, self.source.names))[0]
        with processes.together():
            if listed != self.source.names:
                raise InputError("The machines see different images. Give each the same folder.")
        if not processes.main:
            self._predict(done, lambda _: None, processes)
            return []
        with outputs, self.journal, self._writing(done, outputs) as write:
            self._predict(done, write, processes)
        return self._conclude([name for name in listed if name in done])

    def _done_before(self, resume: bool) -> set[str]:
        """A result that the user has corrected is done too. A video goes on from one place."""

        def is_done(name: str) -> bool:
            if self.journal.stamps.get(name) != self.source.stamp(name):
                return False
            return all(map(is_kept, self.files(name), self.journal[name]["sums"]))

        def is_kept(file: str, checksum: int) -> bool:
            """Another job may have written its own result under that name."""
            if record.owns(file):
                return zlib.crc32((self.out / file).read_bytes()) == checksum
            return (self.out / file).is_file()

        self.journal.recall(resume)
        names, record = self.source.names, Record(self.out / OUTPUTS).read()
        if done := set((takewhile if self.video else filter)(is_done, names)):
            log.info(f"Resuming: {len(done)} of {len(names)} {self._things} are done.")
        return done

    @property
    def _things(self) -> str:
        return "frames" if self.video else "images"

    def _plan(self, done: set[str]) -> Outputs:
        def unedited(path: Path) -> bool:
            name = self._owners[path]
            return self.writer.is_unedited(path, self.out, name, self.source.paths[name])

        own = [file for name in self.source.names if name not in done for file in self.files(name)]
        known: dict[str, Any] = {"unedited": unedited, "familiar": self.writer.is_familiar}
        return Outputs(
            self.out, [*self.shared, *own], inputs={*self.source.paths.values()}, **known
        )

    @cached_property
    def _owners(self) -> dict[Path, str]:
        return {self.out / file: name for name in self.source.names for file in self.files(name)}

    def _predict(self, done: set[str], write: Callable[[Any], None], processes: Processes) -> None:
        items = self.source.items(frozenset(done))
        batch_size = self.model._predictor.batch_size(self.source.size)
        predict_each(items, self.model._predict, self._encode, write, batch_size, processes)

    def _encode(self, named: Named, result: Result) -> _Done:
        files, entry = self.writer.encode(named, result)
        line = {"name": named.name, "entry": entry, "remarks": result._remarks()}
        if self.video is None:
            more = [encode_overlay(result.plot())] if self.writer.overlays else []
        else:
            more = [encode_image(result.image, "JPEG", quality=95)] if self.writer.key else []
            line["marks"] = marks_as_text(result)
        return _Done({**line, "sums": [zlib.crc32(x) for x in (*files, *more)]}, [*files, *more])

    @contextmanager
    def _writing(self, done: set[str], outputs: Outputs) -> Iterator[Callable[[Any], None]]:
        """Gives the function that takes each image's result, and adds its name to `done`."""
        names = self.source.names
        if self.writer.key and DATA_SET + self.writer.key not in outputs.record.states:
            outputs.record.add(state=DATA_SET + self.writer.key)

        def write(own: _Done | InputError) -> None:
            shown.update()
            if isinstance(own, InputError):
                self.problems.append(str(own))
                return
            name = own.line["name"]
            for file, content in zip(self.files(name), own.files, strict=True):
                write_bytes(self.out / file, content)
            self.journal.add({**own.line, "stamp": self.source.stamp(name)})
            done.add(name)
            if self.video:
                add_overlay(own.line["marks"])

        with ExitStack() as stack:
            if isinstance(self.source, Frames):
                video = overlay_video(self.out / self.shared[-1], self.source, self.writer.legend)
                add_overlay = stack.enter_context(video)
                for name in names[: len(done)]:
                    add_overlay(self.journal[name]["marks"])
            shown = stack.enter_context(bar("Predicting", len(names), len(done)))
            try:
                yield write
            except KeyboardInterrupt:
                log.info(f"{len(done)} {self._things} are done. To go on, give the command again.")
                raise
        self._finish([name for name in names if name in done])

    def _finish(self, names: list[str]) -> None:
        texts = self.writer.finish(lambda: ((x, self.journal[x]["entry"]) for x in names))
        for file, pieces in zip(self.writer.shared, texts, strict=True):
            with atomic_path(self.out / file) as partial, partial.open("wb") as opened:
                opened.writelines(piece.encode(errors="replace") for piece in pieces)
        counts, first = Counter[str](), dict[str, str]()
        for name in names:
            for remark in self.journal[name]["remarks"]:
                counts[remark] += 1
                first.setdefault(remark, name)
        for remark, count in counts.items():
            log.warning(f"{count} of the {self._things}, such as {first[remark]}, {remark}")
        if not self.problems:
            self.journal.add({"finished": True})

    def _conclude(self, names: list[str]) -> list[Path]:
        own = [self.out / files[0] for files in map(self.writer.files, names) if files]
        parts = dict.fromkeys([*self.files(names[0]), *self.shared])
        written = f"The results of {len(names)} {self._things} are in {self.out}"
        log.info(f"{written}, such as {some(list(parts))}.")
        if len(self.source.names) == 1:
            with suppress(OSError):  # there is nothing to resume
                self.journal.path.unlink()
        if self.problems:
            heading = f"{written}, but {len(self.problems)} cannot be read. Mend or remove these,"
            raise ProblemsError([(f"{heading} and give the command again:", self.problems)])
        if self.video and self.video.problem:
            raise InputError(f"{self.video.problem} {written}. For the rest, copy the video again.")
        return own or [self.out / self.shared[0]]
