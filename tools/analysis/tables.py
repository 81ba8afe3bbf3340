"""Methods by tasks, with mean ranks, as Markdown, CSV and LaTeX."""

import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from qd4v_core.errors import InputError
from qd4v_core.reporting.reports import as_csv
from qd4v_tools.analysis.results import Result

_LATEX = {
    **{sign: rf"\{sign}" for sign in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


class Table:
    """Runs that the user gave one name are averaged, as for several seeds."""

    def __init__(self, results: Sequence[Result]) -> None:
        cells: dict[tuple[str, str], list[float]] = defaultdict(list)
        singles: dict[tuple[str, str], list[float]] = defaultdict(list)
        owners: dict[tuple[str, str], Result] = {}
        for result in results:
            for task, score in result.scores.items():
                owner = owners.setdefault((result.method, task), result)
                if owner is not result and not (owner.named and result.named):
                    raise InputError(
                        f"{owner.run} and {result.run} are both {result.method} on {task}. Name "
                        f"them, as in mine={result.run}: runs with one name are averaged."
                    )
                cells[result.method, task].append(score)
            if result.single is not None:
                for task, score in result.single[1].items():
                    singles[result.single[0], task].append(score)
        # Baselines that differ had different heads or seeds, and only a run of its own can say.
        agreed = {key: own[:1] for key, own in singles.items() if max(own) - min(own) < 0.05}
        self.cells = {**agreed, **cells}
        self.methods = list(dict.fromkeys(method for method, _ in self.cells))
        self.tasks = list(dict.fromkeys(task for _, task in cells))

    def mean(self, method: str, task: str) -> float | None:
        return statistics.fmean(self.cells[method, task]) if (method, task) in self.cells else None

    def mean_rank(self, method: str) -> float | None:
        """Over the tasks that every method has. Ties share their ranks."""
        ranks = []
        for task in self.tasks:
            scores = self._means(task)
            if len(scores) == len(self.methods):
                own = scores[self.methods.index(method)]
                ranks.append(sum(x > own for x in scores) + (scores.count(own) + 1) / 2)
        return statistics.fmean(ranks) if ranks else None

    def csv(self) -> str:
        rows = (
            [x, *(self.mean(x, task) for task in self.tasks), self.mean_rank(x)]
            for x in self.methods
        )
        return as_csv([["Method", *self.tasks, "Mean rank"], *rows])

    def markdown(self) -> str:
        header, *rows = self._rows(_as_markdown, bold="**{}**", plus_minus=" ± ")
        alignment = ["---"] + ["---:"] * (len(header) - 1)
        return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, alignment, *rows))

    def latex(self) -> str:
        cells = self._rows(_as_latex, bold=r"\textbf{{{}}}", plus_minus=r" $\pm$ ")
        header, *rows = (" & ".join(row) + r" \\" for row in cells)
        opening = rf"\begin{{tabular}}{{l{'r' * (len(self.tasks) + 1)}}}"
        lines = [opening, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}"]
        return "\n".join(lines) + "\n"

    def _rows(
        self, escape: Callable[[str], str], bold: str, plus_minus: str
    ) -> Iterator[list[str]]:
        def text(name: str) -> str:
            return escape(" ".join(name.split()))

        def cell(method: str, task: str) -> str:
            if (mean := self.mean(method, task)) is None:
                return ""
            shown = f"{mean:.1f}"
            if mean == max(self._means(task)):
                shown = bold.format(shown)
            if len(values := self.cells[method, task]) > 1:
                shown += f"{plus_minus}{statistics.stdev(values):.1f}"
            return shown

        yield ["Method", *map(text, self.tasks), "Mean rank"]
        for method in self.methods:
            rank = self.mean_rank(method)
            cells = (cell(method, task) for task in self.tasks)
            yield [text(method), *cells, "" if rank is None else f"{rank:.2f}"]

    def _means(self, task: str) -> list[float]:
        """Of the methods that have this task, in their order."""
        means = (self.mean(method, task) for method in self.methods)
        return [mean for mean in means if mean is not None]


def _as_markdown(text: str) -> str:
    return re.sub(r"([\\|*_`<>\[\]&])", r"\\\1", text)


def _as_latex(text: str) -> str:
    return text.translate(str.maketrans(_LATEX))
