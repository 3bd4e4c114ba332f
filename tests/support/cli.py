"""The `kernelgym` command in the tests' own process, which saves importing torch and starting a fork server."""

import io
from contextlib import chdir, nullcontext, redirect_stderr, redirect_stdout
from subprocess import CompletedProcess

import pytest

from kernelgym.cli import main
from tests.support.helpers import ROOT


def run_in_process(*arguments, cwd=ROOT, configured=None):
    """Run the command, and return its exit code and output as `subprocess.run` would. Log messages go to `caplog`.

    Given the fixture `configured`, `check` grades on `sim` with the shared grader's fork server.
    """

    def shared_grader(seed, device, **settings):
        assert seed == 0 and device in ("auto", "sim"), "the shared grader cannot stand in for this one"
        return nullcontext(configured(**settings))

    command, stdout, stderr = ["kernelgym", *map(str, arguments)], io.StringIO(), io.StringIO()
    with pytest.MonkeyPatch.context() as patch, chdir(cwd), redirect_stdout(stdout), redirect_stderr(stderr):
        patch.setattr("sys.argv", command)
        if configured:
            patch.setattr("kernelgym.grader.grader.Grader", shared_grader)
        with pytest.raises(SystemExit) as ending:
            main()
    return CompletedProcess(command, ending.value.code, stdout.getvalue(), stderr.getvalue())
