"""A user's folder or archive, and the choice between its class folders and a table of labels."""

from collections.abc import Collection, Sequence
from pathlib import Path

from ..archives import unpack
from ..splits import BY_POSITION, Plan, plan_split
from ..tables.columns import Choices
from ..tables.rows import Dialect
from .labels import Labeled, find_tables, labels_from_tables, lists_files
from .layout import Media, check_layout, class_folders, class_list, nested_folders


class Folder:
    """The files of one kind of `media` under `home`.

    Attributes:
        top: The folder that has the splits or the classes, which may lie inside others.
        has_classes: Whether its `layout` has two class folders or more.
    """

    def __init__(self, home: Path, media: Media) -> None:
        self.media, self._nested = media, nested_folders(home)
        self.top = self._nested[-1]
        self.layout = class_folders(self.top, media)
        self.has_classes = len({each.name for part in self.layout.values() for each in part}) > 1

    def has_table(self) -> bool:
        """Whether a table names files that are here."""
        return any(lists_files(top, self.media) for top in self._nested)

    def table_labels(
        self,
        target: Sequence[str],
        labels: str | None,
        task: str | None,
        dialect: Dialect,
        split_by: str | None,
    ) -> Labeled | None:
        """The labels that a table gives, unless `labels` is "folders"."""
        if labels not in (None, "folders") or (labels and target):
            raise ValueError(
                "for a folder, --labels can only be folders, and then without --target"
            )
        nested, choices = [] if labels else self._nested, Choices(split_by=split_by)
        return labels_from_tables(
            nested, self.media, self.has_classes, target, task, dialect, choices
        )

    def is_meant_for_table(self) -> bool:
        """Whether the only class would be images/, beside a table that was meant to label it."""
        folders = [folder for each in self.layout.values() for folder in each]
        return all(map(self.media.is_wrapper, folders)) and bool(find_tables(self.top, self.media))

    def check_classes(self, labels: str | None) -> None:
        """Refuse class folders that may be something else, unless the user has confirmed them."""
        check_layout(self.top, self.media, self.layout, bool(labels or class_list(self.top)))


def home_of(given: Path, encoding: str | None) -> Path:
    """The folder itself, or that into which an archive is unpacked."""
    return unpack(given, encoding) if given.is_file() else given.resolve()


def plan_of(
    given: Path, present: Collection[str], split_by: str | None, split: str, test_size: float
) -> Plan:
    """Where a split of a folder comes from. With `split_by`, the stored splits count as one."""
    if split_by in (None, BY_POSITION) or len(present) == 1:
        return plan_split(given, present, split, test_size)
    return plan_split(given, ["train"], split, test_size)._replace(parts=list(present))
