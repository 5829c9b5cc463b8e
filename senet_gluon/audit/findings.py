"""What an audit returns. For arrays, a `path` is a name such as "train image 7"."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LabelIssue:
    """`probability` is that of the given label, from a classifier that wasn't fitted on this image."""

    path: str
    split: str
    label: str
    suggested_label: str
    probability: float


@dataclass(frozen=True)
class Outlier:
    path: str
    split: str
    label: str
    ood_score: float


@dataclass(frozen=True)
class DataAudit:
    """Issues and outliers are ranked, the most suspect first. `leaks` are the groups that span splits."""

    image_count: int
    label_issues: list[LabelIssue]
    duplicate_groups: list[list[str]]
    leaks: list[list[str]]
    outliers: list[Outlier]

    def summarize(self) -> str:
        return (
            f"{self.image_count} images: {len(self.label_issues)} suspect labels, "
            f"{len(self.duplicate_groups)} groups "
            f"of near-duplicates, {len(self.leaks)} of them across splits, and {len(self.outliers)} outliers"
        )
