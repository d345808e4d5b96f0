"""The groups of flags that several commands share, and the typed values that they give."""

import argparse
import glob
from typing import Any, Optional, Type, TypeVar, Union

from gradwire.errors import UsageError
from gradwire.estimators.catalog import TASKS, require_known
from gradwire.files import is_address, names_something, user_path
from gradwire.jobs import values
from gradwire.jobs.comparison import Row
from gradwire.jobs.request import AUTO, JobFlags, LayoutFlags, Request, filled
from gradwire.jobs.settings import FLAGS, spelling
from gradwire.jobs.values import whole_number
from gradwire.launcher import JobOptions, read_hosts
from gradwire.launcher.hosts import host_file_in
from gradwire.launcher.options import FREEZE_SECONDS, HOST_SECONDS, STOP_SECONDS
from gradwire.pipelines.io import downloads
from gradwire.pipelines.io.public_sets import PUBLIC_SETS
from gradwire.pipelines.layout import ARRANGEMENTS, DELIVERIES
from gradwire.stack import run_in_stack
from gradwire.user_code import is_reference

Group = Any
"""A parser, or a group of its flags, for which argparse has no public type."""

R = TypeVar("R", bound=Request)


def add_setting(group: Group, name: str, **changes: Any) -> None:
    """The flag of one of a job's settings. `changes` are arguments of `add_argument`."""
    flag = FLAGS[name]
    usual = {
        "help": flag.help,
        "type": flag.parse,
        "choices": flag.choices,
        "metavar": flag.metavar,
    }
    group.add_argument(spelling(name), **{**usual, **changes})


def add_section(group: Group, section: str) -> None:
    for name, flag in FLAGS.items():
        if flag.section == section:
            add_setting(group, name)


def add_model(group: Group, model_dir_default: str = "the job in runs/ trained last") -> None:
    add_section(group, "model")
    group.add_argument(
        "--model-dir", metavar="DIR", help=f"the job's folder (default: {model_dir_default})"
    )
    group.add_argument(
        "--set",
        type=values.assignment,
        action="append",
        nargs="+",
        metavar="KEY=VALUE",
        help="any parameter of the model or the compression; a wrong key lists them all",
    )
    add_requirements(group)


def add_requirements(group: Group) -> None:
    group.add_argument(
        "--requirements",
        metavar="FILE",
        help="a pip requirements file for your own code; installed once, beside the stack",
    )


def add_data(group: Group, description: str, required: bool = False) -> None:
    add_setting(group, "data_path", required=required, help=description)
    add_setting(group, "on_bad_record")


def add_job(parser: argparse.ArgumentParser, model_dir_default: str) -> Group:
    job = parser.add_argument_group("the job")
    add_model(job, model_dir_default)
    add_data(
        job,
        f"your data, or one of {', '.join(PUBLIC_SETS)}, which is downloaded "
        "(default: the model's own, which needs no download)",
    )
    job.add_argument(
        "--config", metavar="FILE", help="a job's settings.json or its folder; other flags win"
    )
    add_section(job, "batches")
    return job


def add_training(job: Group) -> None:
    add_section(job.add_mutually_exclusive_group(), "length")
    add_section(job, "training")


def add_exchange(parser: argparse.ArgumentParser, has_one_compressor: bool = True) -> Group:
    exchange = parser.add_argument_group("the gradients")
    if has_one_compressor:
        add_section(exchange, "compressor")
    add_section(exchange, "compression")
    add_section(exchange, "exchange")
    return exchange


def add_split(parser: argparse.ArgumentParser, auto: bool) -> Group:
    def count(text: str) -> Union[int, str]:
        return AUTO if auto and text.lower() == AUTO else whole_number(0)(text)

    ranks = parser.add_argument_group("the ranks and their input")
    add_ranks(ranks)
    ranks.add_argument(
        "--pipeline",
        choices=ARRANGEMENTS,
        metavar="NAME",
        help="how examples reach the compute ranks: local, all_shared, single_bcast, multi_bcast "
        "or scatter (default: local, or with preprocessors what suits the delivery)",
    )
    ranks.add_argument(
        "--preprocessors",
        type=count,
        metavar="N",
        help="how many of the ranks read and preprocess for the others"
        + ("; auto measures what is fastest" if auto else ""),
    )
    ranks.add_argument(
        "--also-compute", action="store_true", default=None, help="the preprocessors compute too"
    )
    add_delivery(ranks)
    return ranks


def add_delivery(group: Group) -> None:
    group.add_argument(
        "--delivery",
        choices=DELIVERIES,
        help="shard: the compute ranks train one model (the default). replicate: each gets every "
        "example, and trains a member of an ensemble",
    )


def add_ranks(group: Group) -> None:
    group.add_argument(
        "--np",
        "-np",
        type=int,
        metavar="N",
        help="ranks in all (default: the slots of --hosts or a scheduler's tasks, or else 2)",
    )
    group.add_argument(
        "--hosts",
        metavar="HOSTS",
        help="where the ranks run: a:2,b:2 or a host file "
        "(default: a scheduler's nodes, or else this host)",
    )
    group.add_argument(
        "--interface",
        metavar="NAME",
        help="the network between the hosts, such as eth0 or 10.0.0.0/24 (default: any)",
    )
    group.add_argument(
        "--freeze-timeout",
        type=values.seconds,
        metavar="SECONDS",
        help="how long a rank may be frozen before it has failed; 0 is for ever "
        f"(default: {FREEZE_SECONDS:g})",
    )
    group.add_argument(
        "--stop-timeout",
        type=values.seconds,
        metavar="SECONDS",
        help="how long ranks get to save after SIGTERM, and a script's after Ctrl-C too "
        f"(default: {STOP_SECONDS:g})",
    )


def add_link(group: Group) -> None:
    group.add_argument(
        "--link",
        dest="link_mbits",
        type=values.positive_number,
        metavar="MBITS",
        help="runs the ranks on hosts that are emulated on this machine, at this rate in Mb/s",
    )
    group.add_argument(
        "--link-delay",
        dest="link_delay_ms",
        type=values.round_trip_ms,
        metavar="MS",
        help="the round trip between emulated hosts, which then have separate model directories",
    )
    group.add_argument(
        "--link-hosts",
        type=whole_number(2, 64),
        metavar="N",
        help="how many hosts are emulated (default: one for each rank)",
    )


def add_restarts(group: Group) -> None:
    group.add_argument(
        "--max-restarts",
        type=whole_number(0),
        metavar="N",
        help="how often to start the job again after a rank has died or frozen (default: 0)",
    )


def add_losses(group: Group) -> None:
    group.add_argument(
        "--min-hosts",
        type=whole_number(1),
        metavar="N",
        help="goes on without hosts that die, are cut off or get SIGTERM, as long as N are left, "
        "and takes them in when they return (default: the job needs all of them)",
    )
    group.add_argument(
        "--host-timeout",
        type=values.seconds,
        metavar="SECONDS",
        help=f"how long it waits below --min-hosts, before it ends (default: {HOST_SECONDS:g})",
    )


def job_options(args: argparse.Namespace) -> JobOptions:
    given = {name: getattr(args, name, None) for name in JobOptions._fields}
    if given["hosts"] is not None:
        given.update(hosts=read_hosts(args.hosts), host_file=host_file_in(args.hosts))
    if given["host_timeout"] is not None and given["min_hosts"] is None:
        raise UsageError("--host-timeout goes with --min-hosts.")
    options: Any = {name: value for name, value in given.items() if value is not None}
    return JobOptions(**options)


def check_model(model: Optional[str], args: argparse.Namespace) -> None:
    """The packages of `--requirements` may hold it, and only the stack sees those."""
    if model is not None and args.requirements is None:
        require_known(model)


def request_from(args: argparse.Namespace, kind: Type[R], **others: Any) -> R:
    """Makes those checks that need no stack. `model_dir` is empty if it was not given."""
    check_model(args.model, args)
    given = vars(args)
    rows = [Row.parse(text).compressor for text in given.get("compressors") or ()]
    code = [name for name in (given.get("compressor"), *rows) if name and is_reference(name)]
    code += [args.model] if args.model not in (None, *TASKS) else []
    job = filled(
        JobFlags,
        given,
        data_path=data_path(args),
        set=dict(pair for pairs in args.set or () for pair in pairs),
        code=[name for name in code if name not in given.get("unnamed_code", ())],
    )
    folders = {flag: _folder(flag, given.get(flag)) for flag in {"model_dir", "out"} - set(others)}
    parts = {"job": job, "layout": filled(LayoutFlags, given), **folders, **others}
    return filled(kind, given, **{**parts, "model_dir": parts["model_dir"] or ""})


def data_path(args: argparse.Namespace) -> Optional[str]:
    data: Optional[str] = getattr(args, "data", None)
    if data is None or is_address(data) and getattr(args, "model", None) not in (None, *TASKS):
        return data  # An address is for a user's model to open.
    if downloads.needs_download(data):  # That takes the stack's packages.
        code = run_in_stack(["-m", downloads.__name__, data])
        if code != 0:
            raise SystemExit(code)
    path = downloads.locate(data)
    if not data or not names_something(path):
        cause = "the pattern matches no file" if glob.has_magic(data) else "no such file or folder"
        raise UsageError(f"--data {data}: {cause}.")
    return str(path.resolve())


def _folder(flag: str, text: Optional[str]) -> Optional[str]:
    if text is None:
        return None
    folder = user_path(text)
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"--{flag.replace('_', '-')} {folder} is a file, not a folder.")
    return str(folder)
