"""Sensor logs for the data set `table`: a folder of CSV files, or one with --window."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nplayers.progress import tracked

from ..anomalies import are_named
from ..dataset import Dataset, Trained
from ..folders.folder import Folder
from ..folders.labels import Labeled
from ..paths import Root, as_names, existing, words
from ..splits import BY_POSITION
from ..tables.columns import Choices, Division, choose_targets, split_column, stated_splits
from ..tables.labels import TargetReader
from ..tables.reading import FILES, lacks_targets, schema_like, split_files, table_file
from ..tables.rows import Dialect
from ..tables.schema import Inputs, Schema
from ..targets import Targets
from .files import PEOPLE, in_one_class, labeled_by_layout, log_folder, refuse_unread, unlabeled
from .logs import LABEL_NAMES, MAX_RATE_RATIO, USUAL_WINDOW, Log, Stretch, read_log
from .windows import (
    by_split,
    can_split,
    check_steps,
    is_far_shorter,
    keep_apart,
    lay_out,
    name_in,
    window_targets,
    windowed,
)

# Recordings are each a sample if they usually have no more rows, and a class has this many.
_MAX_WHOLE_ROWS, _MIN_WHOLE_PER_CLASS = 2048, 3
# One that is this many times longer than usual is cut into windows, and sets no length.
_MAX_LENGTH_RATIO = 2
# A file with fewer rows than this, and more columns, has its steps along the rows.
_MIN_STEPS = 16
# So many windows of the default length fit in a usual recording, so that its end can be held out.
_MIN_WINDOWS = 8


def are_recordings(root: Root, options: Mapping[str, Any], like: Trained | None = None) -> bool:
    """Whether `table` reads this data as sensor logs, and not as rows or as signals."""
    given = existing(root, FILES)
    schema = Schema.stored_in(like.preprocessing if like else None)
    if schema.window or any(options.get(name) is not None for name in ("window", "hop")):
        return True
    if schema.columns or schema.length:
        return False
    return log_folder(given, options.get("encoding"), bool(options.get("target"))) is not None


def sensor_splits(
    root: Root,
    *,
    like: Trained | None = None,
    task: str | None = None,
    normal: Sequence[str] = (),
    target: str | Sequence[str] = (),
    labels: str | None = None,
    ignore: str | Sequence[str] = (),
    include: str | Sequence[str] = (),
    categorical: str | Sequence[str] = (),
    split_by: str | None = None,
    window: int | None = None,
    hop: int | None = None,
    test_size: float = 0.2,
    encoding: str | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
) -> Callable[[str], Dataset]:
    """Reads each split of recordings: each is a sample if it is short, or else has windows."""
    given = existing(root, FILES)
    check_steps(window=window, hop=hop)
    schema, split_by = schema_like(like, target, task, split_by)
    schema.window, schema.hop = window or schema.window, hop or schema.hop
    if hop and not schema.window:
        raise ValueError("--hop is the distance between windows, so it needs --window")
    choices = Choices(ignore, include, categorical, split_by)
    known = like.classes if like and like.classes else None
    readers: dict[tuple[str, ...], Callable[[str], Dataset]] = {}
    template = _Reader(schema, Dialect(encoding, decimal, sheet), choices, known, normal)
    folder = log_folder(given, encoding, bool(target))
    in_folder = folder and template.find(folder, as_names(target), labels)

    def read(split: str) -> Dataset:
        found, is_inside = in_folder or template.find_beside(given, like is not None, split)
        if (key := tuple(found.paths)) not in readers:
            reader = replace(template, schema=replace(schema), notes=list(found.notes))
            dataset, splits = reader.read(found, is_inside)
            readers[key] = by_split(given, dataset, splits, split_by, test_size)
        return readers[key](split)

    return read


class _Piece(NamedTuple):
    """A stretch of one of the files. `first` is where that file's rows start among those of all."""

    file: int
    first: int
    log: Log
    stretch: Stretch
    split: str
    interval: float | None


@dataclass
class _Reader:
    """Parses the files of one data set, so that they share channels, classes and a length."""

    schema: Schema
    dialect: Dialect
    choices: Choices
    classes: Sequence[str] | None
    normal: Sequence[str]
    notes: list[str] = field(default_factory=list)

    @property
    def task(self) -> str | None:
        """How labels are read. Those of anomaly detection are classes."""
        return None if self.schema.task == "anomaly" else self.schema.task

    def find(self, folder: Folder, target: list[str], labels: str | None) -> tuple[Labeled, bool]:
        """A folder's files with their labels, and whether those are in a column of each instead."""
        named, is_optional = [] if labels else self.schema.targets, self.schema.task == "anomaly"
        split_by = self.choices.split_by
        if found := folder.table_labels(target or named, labels, self.task, self.dialect, split_by):
            return found, False
        refuse_unread(found := unlabeled(folder, split_by))
        with self.schema.open(Path(found.paths[0]), self.dialect) as sheet:
            has_column = any(map(sheet.matches, named or LABEL_NAMES * (not is_optional)))
        if target or (has_column and not labels):
            return found, True
        return labeled_by_layout(folder, labels, split_by, is_optional), False

    def find_beside(self, given: Path, is_trained: bool, split: str) -> tuple[Labeled, bool]:
        """`find` for one table, and those beside it that are named as its other splits."""
        files = split_files(table_file(given), self.schema, is_trained, split == "all")
        found = in_one_class(files[next(iter(files))].parent, [*map(str, files.values())], [*files])
        if len(files) > 1:
            found.notes.append(", ".join(f"{part} is {path.name}" for part, path in files.items()))
        return found, bool(self.schema.targets) or self.schema.task != "anomaly"

    def read(self, found: Labeled, is_inside: bool) -> tuple[Dataset, NDArray[Any]]:
        """All samples, and the split that the data states for each."""
        schema, is_new = self.schema, self.schema.columns is None
        reader = TargetReader(self.task, self.classes) if is_inside else None
        pieces = self._parse(found, reader)
        targets, present = reader.finish() if reader else (found.targets, None)
        if is_new:
            schema.task = targets.task if self.task or not schema.task else schema.task
            schema.file = Path(found.paths[0]).name
            self._settle(pieces, targets, is_inside)
        window = int(schema.window or 1)
        schema.window, schema.hop = window, int(schema.hop or max(1, window // 2))
        pieces = self._long_enough(pieces, targets, is_inside)
        steps, rows, owners, starts = _joined(pieces, window, schema.hop)
        if present is None:
            labels = targets.labels[[pieces[owner].file for owner in owners]]
        else:
            labels = window_targets(targets.labels[rows], targets.task, starts, window)
            lacking = np.cumsum(np.r_[0, ~present[rows]])
            if not (whole := lacking[starts + window] == lacking[starts]).all():
                self.notes.append(f"left out: {(~whole).sum():,} windows with unlabeled rows")
                labels, owners, starts = labels[whole], owners[whole], starts[whole]
        lengths = np.array([len(piece.stretch.rows) for piece in pieces])
        if (lengths > window).any():
            self.notes.append(f"windows of {window} rows, one every {schema.hop}")
        if padded := (lengths < window).sum():
            self.notes.append(f"{padded:,} recordings go on at their last value to {window} rows")
        classes = targets.names
        if is_inside and is_new and targets.task == "classification":
            used, labels = np.unique(labels, return_inverse=True)  # A label may fill no window.
            classes = [classes[number] for number in used]
        targets = Targets(labels, classes, targets.task)
        dataset = windowed(steps, window, schema.hop, starts, targets, schema.preprocessing())
        dataset.notes = self.notes
        splits = np.array([piece.split for piece in pieces], object)[owners]
        names = [f"{name_in(found.top, found.paths[p.file])} {p.stretch.session}" for p in pieces]
        division = self._division(found, pieces, owners, dataset)
        stated = splits if self.choices.split_by is None else None
        keep_apart(dataset, np.array(names, object)[owners], division, stated)
        return dataset, splits

    def _parse(self, found: Labeled, targets: TargetReader | None) -> list[_Piece]:
        """The stretches of all files. The labels in their rows are added to `targets`."""
        schema, choices, pieces, first = self.schema, self.choices, list[_Piece](), 0
        is_trained, is_old = schema.columns is not None, choices.split_by == BY_POSITION
        order = sorted(range(len(found.paths)), key=lambda file: found.splits[file] != "train")
        for file in tracked(order, "reading", "files"):
            path, split = Path(found.paths[file]), found.splits[file]
            if path.suffix.lower() == ".ts":
                raise ValueError(f"{path} holds whole signals: --window is for tables with columns")
            with schema.open(path, self.dialect) as sheet:
                if targets and pieces and split != "train" and lacks_targets(sheet, schema):
                    message = f"{path} has no targets, so it is not the {split} split"
                    warnings.warn(message, stacklevel=2)
                    continue
                is_unlike = sheet.has_header and not any(map(sheet.matches, schema.columns or ()))
                if pieces and is_unlike:
                    raise ValueError(
                        f"{path} has none of the channels of {pieces[0].log.path}: give one table, "
                        "or a folder of recordings that share their columns"
                    )
                among = range(len(sheet.names))
                chosen = choose_targets(sheet, schema.targets, among) if targets else []
                if choices.split_column and not is_trained and found.division.split_by is None:
                    sheet.find(choices.split_column)
                stated = None if is_old else split_column(sheet)
                log, notes = read_log(sheet, schema, choices, [*chosen, stated], is_trained)
            if targets:
                sheet.settle_decimal(chosen * (targets.task == "regression"))
                targets.add([sheet.columns[column] for column in chosen])
                schema.targets = [sheet.names[column] for column in chosen]
                notes += [f"target: {', '.join(schema.targets[:20])}"]
            self.notes += [] if pieces else [*notes, *sheet.notes]
            splits = None
            if stated is not None and choices.split_by is None and len(set(found.splits)) == 1:
                splits = stated_splits(sheet.columns[stated])
            if is_old:
                stretches = [Stretch(np.arange(len(log.values)), 0)]
            else:
                stretches = log.stretches(schema.window or USUAL_WINDOW, splits)
            log.check_interval(stretches, schema.interval)
            for each in stretches:
                own = split if splits is None else str(splits[each.rows[0]]) or "train"
                pieces.append(_Piece(file, first, log, each, own, log.interval(each.rows)))
            log.clock = log.times = None  # which would keep the file's text in memory
            first += len(log.values)
        return pieces

    def _settle(self, pieces: list[_Piece], targets: Targets, is_inside: bool) -> None:
        """Measure the training values, and if the user gave no window, choose one."""
        schema = self.schema
        if schema.task != "anomaly" and not self.normal:  # A detector looks for unusual values.
            seen = [each for each in pieces if each.split == "train"] or pieces
            values = np.concatenate([each.log.values[each.stretch.rows] for each in seen])
            schema.measure(Inputs(values, schema.categories or []))
            schema.smallest = [0.0] * values.shape[1]  # Small readings are a sensor at rest.
        if intervals := [each.interval for each in pieces if each.interval]:
            # Where the rates differ already, there is none to insist on.
            is_one_rate = max(intervals) <= MAX_RATE_RATIO * min(intervals)
            schema.interval = float(f"{np.median(intervals):.3g}") if is_one_rate else None
        if not is_inside and targets.task == "classification":
            self._refuse_class_numbers(pieces, targets)
        if schema.window:
            return
        classes = len(targets.names) if targets.task == "classification" else 1
        if self.normal:  # Anomalies have no say in a detector.
            firsts = [p.first + p.stretch.rows[0] if is_inside else p.file for p in pieces]
            chosen = are_named(targets.labels[firsts], targets.names, self.normal)
            pieces, classes = list(compress(pieces, chosen)), len(self.normal)
        lengths = np.array([len(piece.stretch.rows) for piece in pieces])
        usual = float(np.median(lengths))
        is_whole = usual <= _MAX_WHOLE_ROWS and len(pieces) >= _MIN_WHOLE_PER_CLASS * classes
        if is_inside and is_whole:
            labels = (targets.labels[each.first + each.stretch.rows] for each in pieces)
            is_whole = all((each == each[0]).all() for each in labels)
        if not is_inside and schema.width and usual < _MIN_STEPS < schema.width:
            raise ValueError(
                f"{pieces[0].log.path} has {len(pieces[0].log.values)} row(s) of {schema.width} "
                "numbers, and a recording has a row for each step: transpose the files, or if "
                f"each column is a channel, give --window {int(usual)}"
            )
        if is_whole:
            alike = (usual <= 2 * _MAX_LENGTH_RATIO * lengths) & (
                lengths <= _MAX_LENGTH_RATIO * usual
            )
            schema.window, schema.shortest = int(lengths[alike].max()), int(lengths[alike].min())
        elif is_inside:
            raise ValueError(
                f"{pieces[0].log.path.parent} holds several tables with a target in each row. If "
                "they are recordings, say how many rows make a sample, with --window; if each row "
                "is one, give one table"
            )
        else:
            schema.window = int(min(USUAL_WINDOW, max(usual // _MIN_WINDOWS, min(usual, 16))))

    def _refuse_class_numbers(self, pieces: list[_Piece], targets: Targets) -> None:
        """Stop at a column that holds its file's class as a number, beside others that vary."""
        firsts = np.array([each.log.values[0] for each in pieces])
        is_fixed = np.all([(each.log.values == each.log.values[0]).all(0) for each in pieces], 0)
        labels = targets.labels[[each.file for each in pieces]].tolist()
        for name, values, fixed in zip(self.schema.columns or (), firsts.T, is_fixed, strict=True):
            pairs = set(zip(values.tolist(), labels, strict=True))
            is_paired = len(pairs) == len(set(values)) == len(set(labels)) > 1
            is_doubtful = fixed and is_paired and not (is_fixed.all() or (values % 1).any())
            if is_doubtful and not self.choices.include:
                flag = name.removeprefix("column ")
                raise ValueError(
                    f"{name!r} has one value for each class, so it gives the answer away. Leave it "
                    f"out with --ignore {flag}, or if it is a measurement, add --include {flag}"
                )

    def _long_enough(self, pieces: list[_Piece], targets: Targets, is_inside: bool) -> list[_Piece]:
        """Those that fill a window, or for a model of whole recordings, enough of one."""
        window, shortest = self.schema.window or 1, self.schema.shortest

        def fits(piece: _Piece) -> bool:
            rows = len(piece.stretch.rows)
            return rows >= window if shortest is None else not is_far_shorter(rows, shortest)

        kept, short = list(filter(fits, pieces)), [each for each in pieces if not fits(each)]
        if not short:
            return kept
        lost = short * (not kept)
        if targets.task == "classification" and not is_inside:
            classes = {targets.labels[each.file] for each in kept}
            lost = [each for each in short if targets.labels[each.file] not in classes]
        longest = max(lost or short, key=lambda each: len(each.stretch.rows))
        rows = len(longest.stretch.rows)
        has = f"{rows} rows" + " in a stretch" * (rows < len(longest.log.values))
        if lost:
            raise ValueError(f"{longest.log.path} has {has}, too few for --window {window}")
        warnings.warn(
            f"{len(short):,} of {len(pieces):,} recordings are too short for a sample of {window} "
            f"rows, and are left out: {longest.log.path} has {has}",
            stacklevel=2,
        )
        return kept

    def _division(
        self, found: Labeled, pieces: list[_Piece], owners: NDArray[np.intp], dataset: Dataset
    ) -> Division:
        """Each sample's subject or time: from the table of labels, or a column of the files."""
        if found.division.groups is not None or found.division.times is not None:
            return found.division.subset(np.array([piece.file for piece in pieces])[owners])
        asked, candidates = self.choices.split_column, []
        for name in pieces[0].log.sources:
            if all(name in piece.log.sources for piece in pieces):
                own = np.array([p.log.sources[name][p.stretch.rows[0]] for p in pieces])[owners]
                if asked and words(name) in (words(asked), ["column", asked]):
                    candidates = [(False, 0, name, own)]
                    break
                if self.choices.split_by is None and can_split(own, dataset.labels, dataset.task):
                    candidates.append((PEOPLE.isdisjoint(words(name)), len(set(own)), name, own))
        if not candidates:
            return Division(self.choices.split_by)
        *_, name, groups = min(candidates, key=lambda each: each[:3])
        self.notes.append(f"groups, which stay whole: {name}")
        return Division(name, groups)


def _joined(pieces: list[_Piece], window: int, hop: int) -> tuple[NDArray[Any], ...]:
    """All steps in one array, and the row of each; and each window's piece and first step."""
    offsets, owners, starts = lay_out(np.array([len(p.stretch.rows) for p in pieces]), window, hop)
    steps = np.empty((offsets[-1], pieces[0].log.values.shape[1]), np.float32)
    rows = np.empty(offsets[-1], np.intp)
    for piece, start, end in zip(pieces, offsets, offsets[1:], strict=False):
        own = piece.stretch.rows.take(np.arange(end - start), mode="clip")  # The last row repeats.
        steps[start:end], rows[start:end] = piece.log.values[own], piece.first + own
    return steps, rows, owners, starts
