"""The Typer application: the commands, with their arguments and options.

Each handler imports its job when it is called, which keeps `--help` fast. A handler's docstring is
the command's help text.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option, Typer

from localecb_jobs.cli.parsing import register_command

if TYPE_CHECKING:
    from localecb_jobs.runtime.context import Job, Result

_MAX_COUNT = 10**6
_MAX_PORT = 65534

app = Typer(
    help="Train and serve contextual-bandit recommenders.",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    add_completion=False,
    # Plain text: Rich is slow to import, and would interpret brackets in arguments as markup.
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

LogArgument = Annotated[
    str, Argument(metavar="LOG", help="A file, directory, glob or object-store URI.")
]
EvaluationLogArgument = Annotated[
    str | None, Argument(metavar="LOG", help="A log with propensities. Default: the journal.")
]
OutputDirectoryOption = Annotated[
    str | None, Option(metavar="DIR|URI", help="The output directory. Default: inside the home.")
]
PortOption = Annotated[int, Option(metavar="N", min=1, max=_MAX_PORT, help="The TCP port.")]


def _declare_count_option(help_text: str) -> Any:
    return Option(metavar="N", min=1, max=_MAX_COUNT, help=help_text)


@register_command(app, "demo", is_batch=False)
def handle_demo(job: Job) -> Result:
    """Train, serve and learn on a simulated city."""
    from localecb_jobs.operations.demo import run_demo

    return run_demo(job)


@register_command(app, "init", is_batch=False)
def handle_init(
    job: Job,
    log: LogArgument,
    output: Annotated[str, Option(metavar="FILE", help="The file to write.")] = "scenario.yaml",
) -> Result:
    """Propose a scenario file for a log."""
    from localecb_jobs.data.init import run_init

    return run_init(job, log, Path(output))


@register_command(app, "prepare")
def handle_prepare(job: Job, log: LogArgument, output: OutputDirectoryOption = None) -> Result:
    """Validate a log and write it as Parquet."""
    from localecb_jobs.data.prepare import run_prepare

    return run_prepare(job, log, output)


@register_command(app, "augment")
def handle_augment(
    job: Job,
    log: LogArgument,
    output: OutputDirectoryOption = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only print the number of calls and tokens.")
    ] = False,
) -> Result:
    """Have an LLM describe items and users, and simulate choices."""
    from localecb_jobs.augment.augment import run_augment

    return run_augment(job, log, output, dry_run)


@register_command(app, "replay")
def handle_replay(
    job: Job,
    log: LogArgument,
    policy: Annotated[
        list[str] | None,
        Option(
            metavar="NAME [NAME ...]",
            help="The policies to compare. Default: the ensemble, with its rankers or, in the "
            "catalogue protocol, with four baselines.",
        ),
    ] = None,
    seeds: Annotated[int, _declare_count_option("The number of runs to average.")] = 1,
    protocol: Annotated[
        Literal["streaming", "next-day", "online", "catalogue"],
        Option(metavar="streaming|next-day|online|catalogue", help="The evaluation protocol."),
    ] = "streaming",
) -> Result:
    """Compare policies on a log."""
    from localecb_jobs.experiments.replay import run_policy_comparison

    return run_policy_comparison(job, log, policy, seeds, protocol)


@register_command(app, "reproduce")
def handle_reproduce(
    job: Job,
    log: LogArgument,
    only: Annotated[
        list[str] | None,
        Option(metavar="NAME [NAME ...]", help="The experiments to run. Default: all."),
    ] = None,
    seeds: Annotated[int, _declare_count_option("The number of runs per variant.")] = 5,
) -> Result:
    """Run the papers' experiments."""
    from localecb_jobs.experiments.reproduce import run_reproduce

    return run_reproduce(job, log, only, seeds)


@register_command(app, "train")
def handle_train(job: Job, log: LogArgument) -> Result:
    """Fit a log and register a model version."""
    from localecb_jobs.training.train import run_train

    return run_train(job, log)


@register_command(app, "tune")
def handle_tune(
    job: Job,
    log: LogArgument,
    space: Annotated[str, Option(metavar="FILE|small|full", help="The search space.")] = "small",
    trials: Annotated[int, _declare_count_option("The number of trials.")] = 20,
    metric: Annotated[
        str,
        Option(
            metavar="NAME",
            help="nar, ndcg@10 (catalogue protocol), or a next-day metric such as recall@10.",
        ),
    ] = "nar",
    min_diversity: Annotated[
        float, Option(metavar="X", help="The minimum share of items that a trial must show.")
    ] = 0.0,
) -> Result:
    """Sweep settings and register the best as challenger."""
    from localecb_jobs.training.tune import run_tuning

    return run_tuning(job, log, space, trials, metric, min_diversity)


@register_command(app, "serve", is_batch=False)
def handle_serve(
    job: Job,
    host: Annotated[
        str,
        Option(
            metavar="ADDRESS",
            help="The address to listen on. Beyond loopback, LOCALECB_API_KEY must be set.",
        ),
    ] = "127.0.0.1",
    port: PortOption = 8000,
) -> Result:
    """Serve the champion until Ctrl-C."""
    from localecb_jobs.operations.serve import run_serve

    return run_serve(job, host, port)


@register_command(app, "status")
def handle_status(
    job: Job,
    url: Annotated[
        str | None,
        Option(
            "--url", metavar="URL", help="The service. Default: the one started from this home."
        ),
    ] = None,
) -> Result:
    """Show versions, the journal and the running service."""
    from localecb_jobs.operations.status import run_status

    return run_status(job, url)


@register_command(app, "evaluate")
def handle_evaluate(
    job: Job,
    log: EvaluationLogArgument = None,
    *,
    target: Annotated[str, Option(metavar="T", help="A version, an alias or uniform.")],
) -> Result:
    """Estimate a version's reward off-policy."""
    from localecb_jobs.release.evaluate import run_evaluate

    return run_evaluate(job, log, target)


@register_command(app, "buckets")
def handle_buckets(
    job: Job,
    table: Annotated[
        list[str] | None,
        Argument(
            metavar="NAME=SHARE:VERSION[:frozen]",
            help="One for each bucket. VERSION may be an alias or holdout.",
        ),
    ] = None,
) -> Result:
    """Split traffic between versions, and show each bucket's lift."""
    from localecb_jobs.release.buckets import run_buckets

    return run_buckets(job, table or [])


@register_command(app, "promote")
def handle_promote(
    job: Job,
    log: EvaluationLogArgument = None,
    target: Annotated[str, Option(metavar="T", help="A version or an alias.")] = "challenger",
    force: Annotated[
        bool, Option("--force", help="Skip the promotion gate. This is recorded.")
    ] = False,
) -> Result:
    """Make the challenger champion, if it passes the promotion gate."""
    from localecb_jobs.release.promote import run_promote

    return run_promote(job, log, target, force)


@register_command(app, "rollback")
def handle_rollback(
    job: Job,
    to: Annotated[
        str | None, Option(metavar="T", help="A version or an alias. Default: previous.")
    ] = None,
    leave_out: Annotated[
        tuple[str, str] | None,
        Option(metavar="FROM TO", help="A time interval of the journal to exclude from learning."),
    ] = None,
) -> Result:
    """Restore an earlier champion."""
    from localecb_jobs.release.rollback import run_rollback

    return run_rollback(job, to, list(leave_out) if leave_out else None)


@register_command(app, "export")
def handle_export(
    job: Job,
    output: Annotated[
        str, Option(metavar="FILE|URI", help="A .parquet or .dsjson file.")
    ] = "export.parquet",
) -> Result:
    """Write the journal as a log."""
    from localecb_jobs.data.export import run_export

    return run_export(job, output)


@register_command(app, "transfer")
def handle_transfer(job: Job, log: LogArgument) -> Result:
    """Add other interfaces' feedback to the journal."""
    from localecb_jobs.data.transfer import run_transfer

    return run_transfer(job, log)


@register_command(app, "snapshot")
def handle_snapshot(
    job: Job,
    keep: Annotated[int, _declare_count_option("The number of snapshots to keep.")] = 24,
) -> Result:
    """Report on recent traffic, and register what the champion has learned."""
    from localecb_jobs.release.snapshot import run_snapshot

    return run_snapshot(job, keep)


@register_command(app, "retrain")
def handle_retrain(
    job: Job,
    log: Annotated[
        str | None,
        Argument(metavar="LOG", help="A log to train on as well, if the champion was not."),
    ] = None,
    other_interfaces: Annotated[
        str | None,
        Option(metavar="LOG", help="Feedback to add to the journal first, as `transfer` does."),
    ] = None,
    held_out: Annotated[
        float,
        Option(
            metavar="SHARE", gt=0, lt=1, help="The share of new decisions held out for evaluation."
        ),
    ] = 0.2,
) -> Result:
    """Train on the journal, and promote the result if it passes the gate."""
    from localecb_jobs.release.retrain import run_retrain

    return run_retrain(job, log, other_interfaces, held_out)


@register_command(app, "compact")
def handle_compact(job: Job) -> Result:
    """Remove erased users from the journal and all files now."""
    from localecb_jobs.operations.compact import run_compact

    return run_compact(job)


@register_command(app, "compile", is_batch=False)
def handle_compile(job: Job) -> Result:
    """Compile the kernels ahead of first use."""
    from localecb_jobs.runtime.compilation import run_compile

    return run_compile(job)


@register_command(app, "ui", is_batch=False)
def handle_ui(job: Job, port: PortOption = 5000) -> Result:
    """Open MLflow on this home's runs and versions."""
    from localecb_jobs.operations.ui import run_ui

    return run_ui(job, port)
