"""What a script sees under `launch`, and what its user sees."""

import json
import os
import pty
import select
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from gradwire.stack.choice import own_stack
from tests.ranks import RUN_PY, finish, launch, run_cli, start_cli

PRINT_ENVIRONMENT = """
    import json, os
    prefixes = ("OMPI_MCA_", "HOROVOD_", "TF_", "GRADWIRE_")
    print(json.dumps({k: v for k, v in os.environ.items() if k.startswith(prefixes)}))
"""


@pytest.fixture
def script(tmp_path):
    def write(source):
        path = tmp_path / "script.py"
        path.write_text(textwrap.dedent(source))
        return path

    return write


def rank_environments(script, ranks, env=None):
    result = launch(script(PRINT_ENVIRONMENT), ranks, env=env)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def under_mpirun(*python_args):
    stack = own_stack()
    flags = ["--allow-run-as-root", "--oversubscribe", "--quiet", "--mca", "plm", "isolated"]
    command = [stack.mpirun(), *flags, "--mca", "oob_tcp_if_include", "lo", "-np", "2"]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command += [sys.executable, *map(str, python_args)]
    return finish(subprocess.Popen(command, env=stack.environment(), text=True, **pipes), 60)


def test_only_the_scripts_own_output_is_shown(script):
    path = script("""
        import warnings
        import horovod.tensorflow as hvd
        import tensorflow as tf
        hvd.init()
        with tf.Session() as session:
            print(session.run(hvd.allreduce(tf.to_float(hvd.rank()))))
        if hvd.rank() == 0:
            tf.contrib.layers
            tf.logging.warning("from the log")
            warnings.formatwarning = lambda message, *_: f"{message}\\n"
            warnings.warn("from warnings", FutureWarning)
    """)
    result = launch(path, 2)

    assert (result.returncode, result.stdout) == (0, "0.5\n0.5\n")
    assert result.stderr == "WARNING:tensorflow:from the log\nfrom warnings\n"


def test_a_script_runs_as_it_would_under_python(script, tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "__init__.py").write_text("OWNER = 'user'")
    path = script("""
        import json, sys, gradwire, models
        print(json.dumps([__name__, models.OWNER, input(), sys.argv[1:]]))
    """)
    arguments = ["--learning_rate=1", "--np", "9", "-m", "--", ":", "two words", "--help"]
    job = start_cli("launch", "--np", 1, path, *arguments, stdin=subprocess.PIPE)
    job.stdin.write("typed\n")

    assert json.loads(finish(job).stdout) == ["__main__", "user", "typed", arguments]


def test_long_lines_from_several_ranks_stay_whole(script):
    path = script("""
        import os
        for _ in range(50):
            print(os.environ["OMPI_COMM_WORLD_RANK"] * 20000)
    """)
    lines = launch(path, 3).stdout.splitlines()

    assert sorted(lines) == [digit * 20000 for digit in "012" for _ in range(50)]


def test_ranks_may_end_at_different_times(script):
    path = script("""
        import time
        from mpi4py import MPI
        rank = MPI.COMM_WORLD.rank
        time.sleep(0.6)
        MPI.Finalize()
        time.sleep(1.5 * rank)
        print(rank)
    """)
    result = launch(path, 2)

    assert (result.returncode, sorted(result.stdout.split()), result.stderr) == (0, ["0", "1"], "")


def test_a_progress_bar_reaches_a_terminal_before_its_line_ends(script):
    path = script("""
        import os
        print("\\rwidth", os.environ["GRADWIRE_TERMINAL_COLUMNS"], end="")
        input()
    """)
    screen, terminal = pty.openpty()
    options = {"stdin": subprocess.PIPE, "stdout": terminal, "env": {"COLUMNS": 97}}
    job = start_cli("launch", "--np", 1, path, **options)
    shown = b""
    while not shown.endswith(b"97") and select.select([screen], [], [], 30)[0]:
        shown += os.read(screen, 100)
    job.stdin.write("\n")

    assert finish(job).returncode == 0
    assert shown == b"\rwidth 97"
    os.close(screen)
    os.close(terminal)


@pytest.mark.parametrize("ranks, fusion", [(2, None), (3, "0")])
def test_ranks_are_tuned_for_the_job(script, ranks, fusion):
    environments = rank_environments(script, ranks)

    assert len(environments) == ranks
    for environ in environments:
        assert environ.get("HOROVOD_FUSION_THRESHOLD") == fusion
        assert environ["OMPI_MCA_mpi_yield_when_idle"] == "1"
        assert int(environ["TF_NUM_INTRAOP_THREADS"]) <= max(1, os.cpu_count() // ranks)
        assert int(environ["TF_NUM_INTEROP_THREADS"]) >= 2
        assert "GRADWIRE_TERMINAL_COLUMNS" not in environ


def test_the_users_settings_win(script):
    chosen = {
        "HOROVOD_FUSION_THRESHOLD": "4096",
        "OMPI_MCA_btl": "tcp,self",
        "OMPI_MCA_mpi_yield_when_idle": "0",
        "TF_NUM_INTRAOP_THREADS": "37",
    }
    environ = rank_environments(script, 3, chosen)[0]

    assert {name: environ[name] for name in chosen} == chosen


def test_mpiruns_own_failure_is_shown(script):
    result = launch(script("pass"), 2, env={"OMPI_MCA_plm": "no_such_component"})

    assert result.returncode != 0
    assert "no_such_component" in result.stderr
    assert "mpirun ended with code" in result.stderr.splitlines()[-1]


def test_under_mpirun_it_joins_the_job(script):
    path = script("""
        import os
        from mpi4py import MPI
        os.write(1, b"%d/%d\\n" % (MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size))
    """)
    result = under_mpirun(RUN_PY, "launch", path)

    assert (result.returncode, sorted(result.stdout.split())) == (0, ["0/2", "1/2"])


def test_under_mpirun_another_rank_count_is_refused_once(script):
    result = under_mpirun(RUN_PY, "launch", "--np", 3, script("pass"))

    assert result.returncode == 2
    assert result.stderr.count("--np 3 contradicts") == 1


def test_a_prepared_rank_fails_at_once_without_the_launcher(script):
    path = script("""
        import threading, time
        from gradwire.runtime import prepare_rank
        prepare_rank()
        from mpi4py import MPI
        if MPI.COMM_WORLD.rank == 1:
            threading.Thread(target=time.sleep, args=(600,)).start()
            raise KeyError("label")
        MPI.COMM_WORLD.Barrier()
    """)
    result = under_mpirun(path)

    assert result.returncode == 1
    assert "error on rank 1: KeyError: 'label'" in result.stderr


def test_doctor_describes_a_working_stack_and_a_competing_package(tmp_path):
    rival = tmp_path.resolve() / "grace_dl"
    (rival / "tensorflow").mkdir(parents=True)
    (rival / "tensorflow" / "__init__.py").write_text("class Compressor: pass\n")
    result = run_cli("doctor", "--np", 1, env={"PYTHONPATH": tmp_path})

    assert (result.returncode, result.stderr) == (0, "")
    facts = dict(line.split(None, 1) for line in result.stdout.splitlines())
    assert facts["TensorFlow"].startswith("1.15.")
    assert facts["job"].endswith("right on 1 rank(s)")
    assert Path(facts["ops"].split(", ", 1)[1]).is_file()
    assert f"a competing copy is in {rival}, and" in facts["grace_dl"]


LISTENING = """
import os, socket, psutil
from mpi4py import MPI
own = socket.socket()
own.bind(("", 0))  # Bound, and never listening.
if MPI.COMM_WORLD.rank == 0:
    launcher = psutil.Process().parents()[2]
    family = [launcher, *launcher.children(recursive=True)]
    sockets = [one for each in family for one in each.connections() if one.status == "LISTEN"]
    print(*{one.laddr.ip for one in sockets}, own.getsockname()[0], os.environ["LD_PRELOAD"])
MPI.COMM_WORLD.barrier()
"""


def test_a_job_on_one_host_listens_on_loopback_and_leaves_the_scripts_sockets_alone(tmp_path):
    (tmp_path / "listening.py").write_text(LISTENING)
    result = launch(tmp_path / "listening.py", 2, env={"LD_PRELOAD": "libm.so.6"})

    assert result.stdout == "127.0.0.1 0.0.0.0 libm.so.6\n", result.stderr
