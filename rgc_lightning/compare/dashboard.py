"""The W&B workspace of RAND against RGC."""

import html
from pathlib import Path
from typing import Any

from rgc_lightning.compare.measures import ACCURACY, MAP, MEASURES, Measure
from rgc_lightning.compare.record import Record
from rgc_lightning.compare.report import Report
from rgc_lightning.runs import tracking
from rgc_lightning.runs.settings import DEFAULT_PROJECT
from rgc_lightning.training.curve import SECONDS

_AXES = {"trainer/global_step": "steps", SECONDS: "seconds, the feature pass included"}
_VERDICT = "study/verdict"
_RESULTS = {
    "study/lead": "Lead over RAND in {}",
    "study/seconds_to_target": "Seconds to RAND's final {}",
    "study/steps_to_target": "Steps to RAND's final {}",
}
_DIAGNOSTICS = {
    "rgc/held_out_accuracy": "Held-out accuracy of the solved head",
    "rgc/ridge": "Ridge",
    "rgc/scale": "Logit scale",
    "rgc/rows": "Samples in the feature pass",
    "rgc/seconds": "Seconds for the pass and the solve",
}


def build_workspace(entity: str, project: str, measure: Measure = ACCURACY, record: Record | None = None) -> Any:
    """Return the workspace of `record`'s study, or else of all studies, kept apart. Building it needs no server."""
    tracking.require("wandb_workspaces")
    import wandb_workspaces.reports.v2 as panels
    import wandb_workspaces.workspaces as spaces

    filters = [spaces.Metric("State").notin(["crashed", "failed", "killed"])]  # a study trains those again
    grouped: dict[str, Any] = {"groupby_aggfunc": "mean", "groupby_rangefunc": "minmax"}
    if record:
        # Release 0.1 marked a study's runs only by their group.
        filters.append((spaces.Metric("Group") if record.is_legacy else spaces.Config("study")) == record.id)
        filters += [spaces.Config("arm").isin(record.chosen)] if record.chosen else []
        grouped["groupby"] = panels.Config("arm")  # otherwise a panel follows the grouping of the runs

    def bars(titles: dict[str, str]) -> list[Any]:
        return [
            panels.BarPlot(title=title.format(measure.noun), metrics=[key], **grouped) for key, title in titles.items()
        ]

    sections: dict[str, list[Any]] = {
        "Verdict": [panels.MediaBrowser(title="Verdict", media_keys=[_VERDICT])],
        "RAND against RGC": [
            panels.LinePlot(title=f"{title} against {unit}", x=axis, y=[key], **grouped)
            for key, title in measure.curves.items()
            for axis, unit in _AXES.items()
        ],
        "Results": bars({measure.score: "Final {}", **_RESULTS}),
        "The solved head": bars(_DIAGNOSTICS),
        "Images": [panels.MediaBrowser(title=measure.gallery[1], media_keys=[measure.gallery[0]])],
    }
    return spaces.Workspace(
        entity=entity,
        project=project,
        name="RAND against RGC" + (f", study {record.id}" if record else ""),
        sections=[spaces.Section(name=name, panels=members, is_open=True) for name, members in sections.items()],
        runset_settings=spaces.RunsetSettings(
            filters=spaces.And(*filters), groupby=[spaces.Config("study"), spaces.Config("arm")]
        ),
    )


def save_dashboard(project: str = DEFAULT_PROJECT, study: Path | None = None, detection: bool = False) -> str:
    """Save the workspace to `project`, given as [ENTITY/]PROJECT, and return its link."""
    record = Record.read(study) if study else None
    if study and not record:
        raise FileNotFoundError(f"{study} holds no study. Give the folder that `compare` wrote.")
    tracking.require("wandb_workspaces")
    if not tracking.is_logged_in():
        raise PermissionError("W&B has no login, or is offline. Run `wandb login` and try again; no run is affected.")
    import wandb

    entity, _, name = project.rpartition("/")
    measure = MEASURES[record.score] if record else MAP if detection else ACCURACY
    return build_workspace(entity or wandb.Api().default_entity or "", name, measure, record).save().url


def log_results(project: str, folder: Path, study: str, group: str, report: Report) -> None:
    """Log each arm's result in a run of its own, because no training run knows the others' results."""
    import wandb

    for runs, summary, verdict in zip(report.results, report.summaries, [None, *report.verdicts], strict=True):
        figures: dict[str, Any] = {key: getattr(summary, key) for key in ("seconds_to_target", "steps_to_target")}
        if verdict:
            figures |= verdict._asdict()
        name, config = runs.trial.name, {"study": study, "arm": runs.trial.name}
        labels = {"name": f"{name}-summary", "group": group, "job_type": "summary", "config": config}
        run = tracking.create_logger(project, folder, f"{study}-{name}".replace(".", "_"), **labels).experiment
        media = {_VERDICT: wandb.Html(f"<p>{html.escape(verdict.text)}</p>")} if verdict else {}
        run.log({f"study/{key}": value for key, value in figures.items() if isinstance(value, int | float)} | media)
        run.finish()
