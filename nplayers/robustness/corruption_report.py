"""Corruption errors as tables, JSON and a plot."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from nplayers.artifact import Program
from nplayers.datasets import CIFAR10C, CORRUPTIONS
from nplayers.plotting import figure, label, optional_plots
from nplayers.reports import Report, markdown, percent, relative, table
from nplayers.scoring.held_out import Source, load_shared_data

from .corruption import CorruptionErrors, corruption_errors

Results: TypeAlias = Mapping[str, CorruptionErrors]


class WelchTest(NamedTuple):
    """The t statistic, positive where the first mean is the larger, and its two-sided p-value."""

    statistic: float
    pvalue: float


def welch(a: ArrayLike, b: ArrayLike) -> WelchTest:
    """Welch's t-test of whether two samples, whose variances may differ, have the same mean.

    Each sample is a sequence of two or more numbers. Where neither varies, equal means give
    t = 0 and p = 1, and different means an infinite t and p = 0.
    """
    from scipy.stats import ttest_ind_from_stats

    first, second = _sample(a), _sample(b)
    if np.ptp(first) == np.ptp(second) == 0:
        gap = first[0] - second[0]
        return WelchTest(math.copysign(math.inf, gap), 0.0) if gap else WelchTest(0.0, 1.0)
    moments = [value for x in (first, second) for value in (x.mean(), x.std(ddof=1), len(x))]
    statistic, pvalue = ttest_ind_from_stats(*moments, equal_var=False)
    return WelchTest(float(statistic), float(pvalue))


def _sample(values: ArrayLike) -> np.ndarray:
    sample = np.asarray(values, dtype=np.float64)
    if sample.ndim != 1 or len(sample) < 2:
        raise ValueError(f"a sample is a sequence of two or more numbers, not shape {sample.shape}")
    if not np.isfinite(sample).all():
        raise ValueError("a sample holds an infinity or a NaN")
    return sample


def provenance(results: Results) -> str:
    """Where the images came from, which decides what the scores compare with."""
    first = next(iter(results.values()))
    if first.official:
        return f"Official CIFAR-10-C images, {first.images:,} per set."
    return (
        f"Generated corruptions, {first.images:,} images per set: "
        "not comparable with scores on the official files."
    )


def summary(results: Results, baseline: str | None) -> dict[str, Any]:
    """Every error and score, as JSON-ready fractions. An undefined score is None."""
    first = next(iter(results.values()))
    models: dict[str, Any] = {}
    for name, errors in results.items():
        models[name] = asdict(errors) | {"scores": []}
        for group in _groups(first):
            part = errors.select(group)
            scores: dict[str, Any] = {"corruptions": len(group), "mean": part.mean}
            if baseline is not None:
                base = results[baseline].select(group)
                scores |= {"mce": part.mce(base), "relative_mce": part.relative_mce(base)}
            models[name]["scores"].append(scores)
        if baseline is not None and name != baseline:
            models[name]["welch_pvalue"] = pvalues(errors, results[baseline])
    source = "official" if first.official else "generated"
    return {"source": source, "baseline": baseline, "models": models}


def pvalues(a: CorruptionErrors, b: CorruptionErrors) -> dict[str, float]:
    """Welch's test between two models, over each corruption's five severities."""
    return {name: welch(a.corrupted[name], b.corrupted[name]).pvalue for name in a.corrupted}


def score_tables(results: Results, baseline: str | None) -> list[str]:
    """Paragraphs with each model's clean error, mean error, mCE and relative mCE."""
    paragraphs = []
    for group in _groups(next(iter(results.values()))):
        parts = {name: errors.select(group) for name, errors in results.items()}
        title = f"Over {len(group)} corruption{'s' * (len(group) > 1)}, in %"
        header = ["Model", "Clean error", "Mean error"]
        rows = [[name, percent(part.clean), percent(part.mean)] for name, part in parts.items()]
        if baseline is None:
            paragraphs += [f"{title}:", table(header, rows)]
            continue
        base = parts[baseline]
        for row, part in zip(rows, parts.values(), strict=True):
            row += [percent(part.mce(base)), percent(part.relative_mce(base))]
        paragraphs += [
            f"{title}, against {markdown(baseline)}:",
            table([*header, "mCE", "Relative mCE"], rows),
        ]
        if base.mce(base) is None:
            reason = f"{markdown(baseline)} makes no error under some corruption"
            paragraphs.append(f"mCE is undefined: {reason}.")
        if harmless := base.harmless():
            reason = f"{markdown(baseline)} does not degrade under {', '.join(harmless)}"
            paragraphs.append(f"Relative mCE is undefined: {reason}.")
    if baseline is not None:
        paragraphs.append("Relative mCE flatters a weak model: read it beside the clean error.")
    return paragraphs


def corruption_table(results: Results, baseline: str | None) -> list[str]:
    """Paragraphs with the mean error under each corruption, and Welch's test against a baseline."""
    columns = []
    for name, errors in results.items():
        cells = {c: percent(float(np.mean(values))) for c, values in errors.corrupted.items()}
        if baseline is not None and name != baseline:
            tests = pvalues(errors, results[baseline])
            cells = {c: f"{cell} (p {tests[c]:.2f})" for c, cell in cells.items()}
        columns.append(cells)
    title = "Error in %, as a mean over the five severities"
    if baseline is not None:
        title += f", with the p-value of Welch's t-test against {markdown(baseline)}"
    rows = ([c, *(column[c] for column in columns)] for c in columns[0])
    return [f"{title}:", table(["Corruption", *results], rows)]


def plot_errors(path: Path, *panels: Results) -> None:
    """The mean and standard deviation of the error over the severities, for each corruption."""
    size = 11, 1.3 + 3.4 * len(panels)
    with figure(path, nrows=len(panels), sharex=True, squeeze=False, figsize=size) as (fig, grid):
        for axes, results in zip(grid[:, 0], panels, strict=True):
            names = list(next(iter(results.values())).corrupted)
            for index, (name, errors) in enumerate(results.items()):
                values = 100 * np.array([[errors.clean] * 5, *errors.corrupted.values()])
                places = np.arange(len(values)) + 0.6 * ((index + 0.5) / len(results) - 0.5)
                axes.errorbar(
                    places, values.mean(1), values.std(1), fmt="o", lw=1, label=label(name)
                )
            axes.set_xticks(range(len(names) + 1), ["clean", *names], rotation=40, ha="right")
            axes.set_ylabel("Error (%), mean ± std over severities")
            axes.grid(False, axis="x")
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
        fig.suptitle(provenance(panels[0]), fontsize="medium")


def report_corruptions(
    programs: Mapping[str, Program],
    files: Mapping[str, Path],
    source: Source,
    out: Path,
    *,
    baseline: str | None = None,
    corruptions: Sequence[str] | None = None,
    official: str | None = None,
    frost: Sequence[str] = (),
    limit: int | None = None,
    seed: int = 0,
    batch_size: int = 128,
    progress: bool = False,
) -> None:
    """Score the artifacts that `files` hold, and report on them as `nplayers robustness` does.

    `baseline` is one of their names, and `official` the path of CIFAR-10-C.
    """
    saved = Report(out, "robustness", ["robustness"], list(files.values()))
    saved.paths()
    published = None
    if official is not None:
        published, source = CIFAR10C(official), replace(source, dataset=source.dataset or "cifar10")
    source, data = load_shared_data(source, programs, files, limit)
    out.mkdir(parents=True, exist_ok=True)

    results = corruption_errors(
        programs,
        data,
        corruptions,
        official=published,
        seed=seed,
        frost_photographs=frost,
        batch_size=batch_size,
        progress=progress,
    )
    facts = {
        "dataset": source.dataset,
        "split": source.split,
        "seed": seed,
        "frost_photographs": list(map(relative, frost)),
        "files": {name: relative(path) for name, path in files.items()},
    }
    paragraphs = [
        f"{source.dataset}, {source.split} split. {provenance(results)}",
        *corruption_table(results, baseline),
        *score_tables(results, baseline),
    ]
    facts |= summary(results, baseline)
    with saved.publishing(paragraphs, facts) as (plot,), optional_plots():
        plot_errors(plot, results)


def _groups(errors: CorruptionErrors) -> list[list[str]]:
    """What was scored, and when that is all 19, also the benchmark's 15."""
    scored = list(errors.corrupted)
    return [scored, list(CORRUPTIONS[:15])] if set(scored) == set(CORRUPTIONS) else [scored]
