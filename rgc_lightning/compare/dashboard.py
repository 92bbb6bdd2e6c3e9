"""The W&B workspace of RAND against RGC."""

from pathlib import Path
from typing import Any

from rgc_lightning.compare.arms import arm_name
from rgc_lightning.compare.measures import ACCURACY, Measure
from rgc_lightning.compare.results import Summary
from rgc_lightning.runs import tracking
from rgc_lightning.runs.settings import DEFAULT_PROJECT
from rgc_lightning.training.curve import SECONDS

_AXES = {"trainer/global_step": "steps", SECONDS: "seconds"}
_RESULTS = {
    "study/seconds_to_target": "Seconds to RAND's final {}",
    "study/steps_to_target": "Steps to RAND's final {}",
}
_DIAGNOSTICS = {
    "rgc/held_out_accuracy": "Held-out accuracy of the solved head",
    "rgc/ridge": "Ridge",
    "rgc/scale": "Logit scale",
    "rgc/rows": "Rows in the feature pass",
    "rgc/seconds": "Seconds for the pass and the solve",
}


def build_workspace(entity: str, project: str, measure: Measure = ACCURACY) -> Any:
    """Return the workspace, with runs grouped by arm. Building it needs no server."""
    tracking.require("wandb_workspaces")
    import wandb_workspaces.reports.v2 as panels
    import wandb_workspaces.workspaces as spaces

    by_arm: dict[str, Any] = {"groupby": panels.Config("arm"), "groupby_aggfunc": "mean", "groupby_rangefunc": "minmax"}

    def bars(titles: dict[str, str]) -> list[Any]:
        return [
            panels.BarPlot(title=title.format(measure.noun), metrics=[key], **by_arm) for key, title in titles.items()
        ]

    sections: dict[str, list[Any]] = {
        "RAND against RGC": [
            panels.LinePlot(title=f"{title} against {unit}", x=axis, y=[key], **by_arm)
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
        name="RAND against RGC",
        sections=[spaces.Section(name=name, panels=members, is_open=True) for name, members in sections.items()],
        runset_settings=spaces.RunsetSettings(groupby=[spaces.Config("arm")]),
    )


def save_dashboard(project: str | None = None, measure: Measure = ACCURACY) -> str:
    """Save the workspace to `project`, given as PROJECT or ENTITY/PROJECT, and return its link."""
    tracking.require("wandb_workspaces")
    if not tracking.is_logged_in():
        raise PermissionError("W&B has no login, or is offline. Run `wandb login` and try again; no run is affected.")
    import wandb

    entity, _, name = (project or DEFAULT_PROJECT).rpartition("/")
    return build_workspace(entity or wandb.Api().default_entity or "", name, measure).save().url


def log_results(project: str, folder: Path, study_id: str, group: str, summaries: list[Summary]) -> None:
    """Log each arm's time to the target in a run of its own, because no training run knows the target yet."""
    for summary in summaries:
        arm = arm_name(summary.arm, summary.lr)
        described = {"name": f"{arm}-summary", "group": group, "job_type": "summary", "config": {"arm": arm}}
        run = tracking.create_logger(project, folder, f"{study_id}-{summary.arm}", **described).experiment
        figures = {key: getattr(summary, key.removeprefix("study/")) for key in _RESULTS}
        run.log({key: value for key, value in figures.items() if value is not None})
        run.finish()
