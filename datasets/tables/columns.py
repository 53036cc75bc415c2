"""Each column's role: a target, an input, what splits the rows, or nothing."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..paths import IMAGE_SUFFIXES, SPLIT_NAMES, as_names, words
from ..splits import BY_POSITION
from ..statistics import listed
from .cells import MISSING, Column, are_dates, holds_numbers, is_amount, is_numeral, sample_of
from .sheet import TARGET_NAMES, Sheet, Table

# These match a name's words, in lower case and with nothing between them.
_NUMBERED = "(id|no|nr|num|number)?"
_SUBJECT = re.compile(
    "(subject|patient|participant|person|user|customer|speaker|session|recording|device|machine)"
    + _NUMBERED
)
_ID = re.compile("(uu|gu|order|item|product|passenger|store|shop|account|employee|student|class)id")
_INDEX = re.compile(f"(index|idx|row|record|sample|case|entry|line|obs|seq|serial|key)?{_NUMBERED}")
_BIRTH = re.compile(".*(birth|born|geburt).*|dob")
_PERIOD = re.compile("t|.*(time|timestamp|date|year|quarter|month|week|day|hour|step|period)")

# Fewer values than this may be consecutive by chance, and are too few to split by.
_MIN_VALUES = 10
_MIN_YEARS, _MIN_SUBJECTS = 5, 3
# A column that mixes words with more distinct numbers than this is one of numbers, with faults.
_MAX_LEVELS, _MAX_UNITS = 20, 6
# With fewer rows for each value, a column may match the target by chance.
_MIN_ROWS_PER_VALUE = 10

_Kind: TypeAlias = Literal["whole", "fractions", "amounts", "dates", "text"]


@dataclass
class Choices:
    """What the user says of the columns."""

    ignore: Any = ()
    include: Any = ()
    categorical: Any = ()
    split_by: str | None = None

    def __post_init__(self) -> None:
        for name in ("ignore", "include", "categorical"):
            setattr(self, name, as_names(getattr(self, name)))

    @property
    def names_columns(self) -> bool:
        """Whether any column is named."""
        return bool(self.ignore or self.include or self.categorical or self.split_column)

    @property
    def split_column(self) -> str | None:
        """The column that `split_by` names, if it names one."""
        return None if self.split_by in (None, "random", BY_POSITION) else str(self.split_by)


class _Content(NamedTuple):
    """What a column holds.

    Attributes:
        kind: "amounts" are numbers with a unit, or with some cells that are no numbers.
        first: Where it starts, if it is a counter: consecutive whole numbers, each once.
    """

    kind: _Kind
    distinct: int
    filled: int
    rows: int
    first: float | None = None


class _Role(NamedTuple):
    """A column's role, and why. Of several that could split the rows, the least `rank` does."""

    name: Literal["input", "group", "time", "year", "counter", "left out"]
    reason: str = ""
    rank: tuple[int, int] = (0, 0)


@dataclass
class Roles:
    """The columns that a model takes, and the one that splits the rows."""

    inputs: list[int] = field(default_factory=list)
    categorical: set[int] = field(default_factory=set)
    group: int | None = None
    time: int | None = None
    notes: list[str] = field(default_factory=list)


class Division(NamedTuple):
    """What `Dataset` takes as `split_by`, `groups` and `times`."""

    split_by: str | None = None
    groups: NDArray[Any] | None = None
    times: NDArray[np.float64] | None = None

    def subset(self, rows: Any) -> "Division":
        """That of some `rows`."""
        return Division(self.split_by, *(None if each is None else each[rows] for each in self[1:]))


def choose_targets(sheet: Sheet, named: Sequence[str], among: Sequence[int]) -> list[int]:
    """The columns that the user named, or else the one of `among` that is plainly the target."""
    if named:
        return sheet.find_all(named)
    if sheet.has_header:
        found = [i for name in TARGET_NAMES for i in sheet.matches(name) if i in among]
        # Beside an x, a y is an axis.
        found = [i for i in found if not (sheet.matches("x") and i in sheet.matches("y"))]
    else:
        found = [i for i in among if not holds_numbers(sheet.first_cells(i))]
        found *= found == list(among[-1:])
    if len(found) != 1:
        raise ValueError(
            f"say which column of {sheet.path} to predict, with --target: {sheet.contents()}"
        )
    return found


def split_column(sheet: Sheet) -> int | None:
    """The column that says which split each row is in, if there is one."""
    for column, name in enumerate(sheet.names):
        values = {cell.lower() for cell in sheet.first_cells(column)}
        is_called_so = {"split", "set", "subset", "partition"}.intersection(words(name))
        known = values & SPLIT_NAMES.keys()
        if known and sheet.columns:
            values = {cell.lower() for cell in sheet.columns[column].coded().names} - MISSING
            known = values & SPLIT_NAMES.keys()
        is_stated = known == values or not known.isdisjoint({"train", "training"})
        if (known and is_called_so and is_stated) or (known == values and len(values) > 1):
            return column
    return None


def stated_splits(column: Column) -> NDArray[np.str_]:
    """Each row's split, or "" where its cell is empty."""
    names, codes = column.coded()
    splits = [SPLIT_NAMES.get(name.lower(), "") for name in names]
    for code, name in enumerate(names):
        if name and not splits[code]:
            where = column.row((codes == code).argmax())
            raise ValueError(f"{where}: the split is train, val or test, not {name!r}")
    return np.array(splits)[codes]


def choose_roles(
    table: Table,
    targets: Sequence[int],
    taken: Collection[int | None],
    choices: Choices,
    is_recording: bool = False,
    inputs: Collection[int] | None = None,
) -> Roles:
    """The role of each column that is neither a target nor `taken`.

    Where the `inputs` are settled, as a trained model's are, only the split is chosen.
    """
    if inputs is None:
        ignored, named = (set(table.find_all(n)) for n in (choices.ignore, choices.categorical))
        wanted = named | set(table.find_all(choices.include))
    else:
        ignored, named, wanted = set(), set(), set(inputs)
    if both := sorted(wanted & {*targets, *ignored}):
        flag = "--target" if both[0] in targets else "--ignore"
        raise ValueError(
            f"{table.names[both[0]]!r} is one of the model's inputs, so it is no {flag}"
        )
    asked = None if choices.split_column is None else table.find(choices.split_column)
    if asked in targets:
        raise ValueError(f"{choices.split_by!r} is the target, so it cannot be --split-by")
    roles, left_out, candidates = Roles(), {}, []
    for index, column in enumerate(table.columns):
        name = [] if index in table.unnamed and table.has_header else words(column.name)
        is_settled = index in taken or (index in (inputs or ()) and name != ["year"])
        if index in targets or (is_settled and index != asked):
            continue
        content = _content(column)
        role = _role(name, content)
        if index == asked and role.name != "year":
            role = _Role(_asked_role(name, content))
        splits = role.name == "year" or (role.name in ("group", "time") and index not in wanted)
        if index == asked or (splits and choices.split_by is None):
            candidates.append((role.rank, column.name, index, role.name == "group"))
        if inputs is not None or not (content.filled or name):
            continue
        if index not in wanted | ignored and index != asked:
            _refuse_doubtful(table, index, role, content, targets)
        is_text = content.kind in ("text", "dates") and role.name != "time"
        is_category = is_text or index in named | table.categorical
        if index in ignored:
            left_out[index] = "--ignore"
        elif index not in wanted and role.name not in ("input", "year"):
            left_out[index] = role.reason
        elif index not in wanted and is_category and is_recording:
            left_out[index] = "text, in a recording"
        else:
            roles.inputs.append(index)
            roles.categorical |= {index} if is_category else set()
    for _, _, index, is_group in sorted(candidates):
        # Holding out groups that are the classes would leave classes unlearnt.
        if index == asked or not (is_group and _spells_target(table, index, targets)):
            roles.group, roles.time = (index, None) if is_group else (None, index)
            left_out.pop(index, None)
            break
    roles.notes = _notes(table, roles, left_out)
    return roles


def _refuse_doubtful(
    table: Table, index: int, role: _Role, content: _Content, targets: Sequence[int]
) -> None:
    """Stop at a column that may be a measurement, and may as well give the answer away."""
    may_leak = content.kind == "whole" and role.name in ("input", "group")
    if role.name == "counter":
        doubt = f"counts up from {content.first:g}, as a row number does"
    elif may_leak and _spells_target(table, index, targets):
        doubt = (
            f"has one value for each of {table.names[targets[0]]!r}, so it gives the answer away"
        )
    else:
        return
    name = table.names[index] if table.has_header else str(index + 1)
    name = f'"{name}"' if " " in name else name
    raise ValueError(
        f"{table.source}: {table.names[index]!r} {doubt}. Leave it out with --ignore {name}, or if "
        f"it is a measurement, add --include {name}"
    )


def division(table: Table, roles: Roles, choices: Choices) -> Division:
    """Each row's group or time."""
    if roles.group is not None:
        names, codes = table.columns[roles.group].categories()
        return Division(table.names[roles.group], groups=np.array(names)[codes])
    if roles.time is None:
        return Division(choices.split_by)
    column = table.columns[roles.time]
    times = column.values()
    if not np.isinf(times).any():
        return Division(column.name, times=times)
    if (days := column.days(only_order=True)) is None:
        raise ValueError(
            f"{table.source}: the dates of {column.name!r} are not all in one known format: write "
            "them as 2024-12-31, or if the order of time does not matter, give --split-by random"
        )
    return Division(column.name, times=days)


def joined_division(parts: Sequence[Division]) -> Division:
    """That of the rows of several tables, if one column splits them all."""
    split_by, *columns = zip(*parts, strict=True)
    if len(set(split_by)) > 1:
        return Division()
    return Division(split_by[0], *(None if c[0] is None else np.concatenate(c) for c in columns))


def _content(column: Column) -> _Content:
    values = column.values()
    distinct = np.unique(values[values == values])
    # Text is infinite here. And beyond 2 ** 53, floats do not tell ids apart.
    if (np.abs(distinct) >= 2**53).any():
        counts = column.coded().counts()
        cells = [cell for cell in counts if cell not in MISSING]
        filled = sum(counts[cell] for cell in cells)
        return _Content(_kind_of_text(cells, filled), len(cells), filled, len(values))
    filled, first = int((values == values).sum()), None
    kind: _Kind = "fractions" if not filled or (distinct % 1).any() else "whole"
    if kind == "whole" and len(distinct) >= _MIN_VALUES:
        is_in_range = 1900_01_01 <= distinct[0] <= distinct[-1] <= 2100_12_31
        if is_in_range and are_dates(sample_of([f"{value:.0f}" for value in distinct])):
            kind = "dates"
        elif distinct[-1] - distinct[0] + 1 == len(distinct) == filled:
            first = distinct[0]
    return _Content(kind, len(distinct), filled, len(values), first)


def _kind_of_text(cells: list[str], filled: int) -> _Kind:
    """Many amounts with few kinds of other text are meant as numbers. 1 min and 15 min are not."""
    some = sample_of(cells)
    if all(map(is_numeral, cells)):
        return "whole" if all(map(str.isdecimal, some)) else "fractions"
    if are_dates(some):
        return "dates"
    amounts = sum(is_amount(cell) and not cell.isalpha() for cell in some)
    if len(cells) <= min(_MAX_LEVELS, filled // 2) or 2 * amounts < len(some):
        return "text"
    units = Counter(re.sub(r"[-\d.,\s]", "", cell) for cell in some)
    is_uniform = 4 * max(units.values()) >= 3 * len(some) or 2 * len(cells) > filled
    return "amounts" if is_uniform and len(units) <= _MAX_UNITS else "text"


def names_subject(name: list[str]) -> bool:
    """Whether these words of a column's name are those of a subject, a session or a device."""
    return bool(_SUBJECT.fullmatch("".join(name)))


def names_id(name: list[str]) -> bool:
    """Whether these words of a column's name are those of an id."""
    return name[-1:] == ["id"] or bool(_ID.fullmatch("".join(name)))


def _role(name: list[str], content: _Content) -> _Role:
    """The role of a column whose name has these words. The first case that fits decides."""
    kind, distinct, filled, rows, first = content
    joined, last = "".join(name), "".join(name[-1:])
    is_whole, is_label = kind == "whole", kind in ("whole", "text", "amounts")
    is_subject, is_id = names_subject(name), names_id(name)
    is_birth = bool(_BIRTH.fullmatch(joined))
    is_stamp = joined.endswith("timestamp") and kind == "fractions"
    is_date = kind == "dates" or is_stamp or (is_label and last in ("date", "timestamp"))
    if not filled:
        return _Role("left out", "empty")
    if is_date and is_birth:
        return _Role("left out", "dates of birth")
    if is_date and distinct >= _MIN_VALUES:
        return _Role("time", "dates", (2, -distinct))
    if joined in ("t", "time", "timestamp") and first is not None:
        return _Role("time", "times", (3, 0))
    if is_whole and joined == "year" and distinct >= _MIN_YEARS:
        return _Role("year", rank=(4, 0))
    if is_label and (is_subject or is_id) and distinct < filled:
        least = _MIN_SUBJECTS if is_subject else _MIN_VALUES
        # Where only a few rows came twice, a time guards the score better.
        rank = 5 if 10 * distinct > 9 * filled else 0 if is_subject else 1
        if distinct >= least:
            return _Role("group", "ids", (rank, distinct))
    if is_label and distinct == filled and (is_subject or is_id or _INDEX.fullmatch(joined)):
        return _Role("left out", "ids")
    if first in (0, 1) or (is_whole and joined in ("", "unnamed0", "index")):
        return _Role("left out", "row numbers")
    if first is not None:
        return _Role("counter")
    if kind in ("text", "dates") and (2 * distinct > rows or distinct == filled):
        return _Role("left out", f"text with {distinct:,} values")
    return _Role("input")


def _asked_role(name: list[str], content: _Content) -> Literal["group", "time"]:
    """What the column that --split-by names is."""
    is_ordered = content.distinct == content.filled or _PERIOD.fullmatch("".join(name))
    is_time = content.kind in ("dates", "fractions") or (content.kind == "whole" and is_ordered)
    return "time" if is_time else "group"


def _spells_target(table: Table, column: int, targets: Sequence[int]) -> bool:
    """Whether a column has one value for each of the target's, as a class's number does."""
    if len(targets) != 1:
        return False
    # The first cells clear most columns.
    firsts = [next(table.columns[i].blocks(), None) for i in (column, targets[0])]
    if firsts[0] and firsts[1] and not _are_paired(*firsts):
        return False
    coded = [table.columns[i].categories() for i in (column, targets[0])]
    own, labels = ([names[code] for code in codes.tolist()] for names, codes in coded)
    return (
        _are_paired(own, labels) and 1 < len(set(labels) - {""}) <= len(own) // _MIN_ROWS_PER_VALUE
    )


def _are_paired(*columns: Any) -> bool:
    pairs = {(a.strip().lower(), b.strip().lower()) for a, b in set(zip(*columns, strict=True))}
    pairs = {(a, b) for a, b in pairs if a not in MISSING and b not in MISSING}
    return len(pairs) == len({a for a, _ in pairs}) == len({b for _, b in pairs})


def _notes(table: Table, roles: Roles, left_out: dict[int, str]) -> list[str]:
    for index in left_out:
        if next(table.columns[index].blocks(), [""])[0].strip().lower().endswith(IMAGE_SUFFIXES):
            left_out[index] = "names of images, which --dataset folder reads"
    lines = {
        "categories": [table.names[index] for index in sorted(roles.categorical)],
        "groups, which stay whole": [] if roles.group is None else [table.names[roles.group]],
        "time, of which the latest is held out": (
            [] if roles.time is None else [table.names[roles.time]]
        ),
        "left out": [f"{table.names[index]} ({reason})" for index, reason in left_out.items()],
    }
    return [f"{role}: {listed(names)}" for role, names in lines.items() if names]
