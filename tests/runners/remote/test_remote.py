import os
import signal
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from tests.runners.remote.fake_ssm import Refusal
from tests.standins.machine import survivors_among
from workbench.cli import main
from workbench.runners import remote as command
from workbench.runners import remote as snapshot
from workbench.runners.remote import instance as channel


def remote(account, *words):
    return main(["remote", "--name", account.name, *words])


def test_current_code_goes_out_and_full_output_comes_back(account, capsysbinary):
    instance = account.add_instance()
    account.add_instance("terminated")
    noise = np.random.default_rng(0).bytes(100_000)  # several requests each way
    Path("noise").write_bytes(noise)

    assert remote(account, "--", "sh", "-c", "cat noise; seq 9000 >&2; exit 7") == 7
    printed = capsysbinary.readouterr()
    assert printed.out == noise
    assert "".join(f"{n}\n" for n in range(1, 9001)).encode() in printed.err
    assert account.state(instance) == "stopped"
    assert list(account.disk.iterdir()) == []


def test_a_repository_sends_what_git_tracks_and_what_is_named(account, capsys, monkeypatch):
    account.add_instance()
    Path("sub dir").mkdir()
    for name in ("sub dir/tracked", "deleted", "secret"):
        Path(name).write_text("old")
    Path(".gitignore").write_text("secret")
    for words in (["init", "-q"], ["add", "."]):
        subprocess.run(["git", *words], check=True)
    Path("deleted").unlink()
    Path("sub dir/tracked").write_text("edited\n")
    for name in (".env", "untracked", "named", "included"):
        Path(name).touch()
    monkeypatch.chdir("sub dir")
    script = "cat tracked ../named; LC_ALL=C ls -A .."

    assert remote(account, "--include", "../included", "--", "sh", "-c", script) == 0
    printed = capsys.readouterr()
    assert printed.out == "edited\n.gitignore\nincluded\nnamed\nsub dir\n"
    assert "leaving out 2 files that git does not track: .env, untracked." in printed.err


def test_outside_a_repository_only_code_is_sent(account, capsys):
    account.add_instance()
    for name in ("helper.py", "credentials.json"):
        Path(name).touch()
    assert remote(account, "--", "ls") == 0
    printed = capsys.readouterr()
    assert printed.out == "helper.py\n" and "credentials.json" in printed.err


def test_arguments_stay_text(account, capsys):
    account.add_instance()
    words = [
        "a b",
        "$(echo x)",
        "`echo y`; *",
        "it's",
        '"',
        "{{ssm:/key}}",
        "",
        "é\n",
        "--",
        "--warm",
    ]
    assert remote(account, "--", "printf", "[%s]", *words) == 0
    assert capsys.readouterr().out == "".join(f"[{word}]" for word in words)


def test_warm_runs_twice_and_a_running_instance_is_left_running(account, capsys):
    instance = account.add_instance("running")
    assert remote(account, "--warm", "--", "sh", "-c", "echo x >> cache; wc -l < cache") == 0
    assert capsys.readouterr().out.split() == ["1", "2"]
    assert account.state(instance) == "running"


def test_keep_running_and_an_unknown_command(account, capsys):
    instance = account.add_instance()
    assert remote(account, "--keep-running", "--", "no-such-program") == 127
    assert account.state(instance) == "running"
    assert "billed" in capsys.readouterr().err


def test_no_match_and_two_matches_start_nothing(account, capsys):
    first = account.add_instance()
    assert main(["remote", "--name", account.name[:-1] + "*", "--", "true"]) == 2
    assert "no instance in us-east-1 has the Name tag" in capsys.readouterr().err
    second = account.add_instance()
    assert remote(account, "--", "true") == 2
    message = capsys.readouterr().err
    assert "2 instances" in message and first in message and second in message
    assert {account.state(first), account.state(second)} == {"stopped"}


HANG = "echo so far; sleep 600 & echo $! > ../../child; wait"


def child_of(account):
    return int((account.disk / "child").read_text())


def test_a_timeout_ends_the_command_and_keeps_its_output(account, capsys):
    instance = account.add_instance()
    assert remote(account, "--timeout", "1", "--", "sh", "-c", HANG) == 124
    printed = capsys.readouterr()
    assert printed.out == "so far\n" and "ended after 1 s" in printed.err
    assert survivors_among([child_of(account)]) == [] and account.state(instance) == "stopped"


@pytest.mark.parametrize(
    ("number", "state"), [(signal.SIGINT, "stopped"), (signal.SIGTERM, "running")]
)
def test_an_interruption_ends_the_command_and_restores_the_instance(account, capsys, number, state):
    def interrupt():
        deadline = time.monotonic() + 60
        while not (account.disk / "child").exists():
            if time.monotonic() > deadline:
                return
            time.sleep(0.02)
        signal.pthread_kill(threading.main_thread().ident, number)

    instance = account.add_instance(state)
    previous = signal.signal(number, signal.default_int_handler)  # a test runner may ignore it
    threading.Thread(target=interrupt).start()
    try:
        assert remote(account, "--", "sh", "-c", HANG) == 130
    finally:
        signal.signal(number, previous)
    assert capsys.readouterr().out == "so far\n"
    assert survivors_among([child_of(account)]) == [] and account.state(instance) == state


def refuse(what):
    raise Refusal("AccessDeniedException")


@pytest.mark.parametrize(
    ("trouble", "value", "words"),
    [
        ("online_after", 10**9, "AmazonSSMManagedInstanceCore"),
        ("before", refuse, "AccessDeniedException"),
        ("forced", {"running the command": {"Status": "TimedOut"}}, "ended as TimedOut"),
        ("forced", {"fetching the output": {"StandardOutputContent": "AAAA"}}, "damaged"),
    ],
)
def test_a_failure_in_aws_is_explained_and_the_instance_stopped(
    account, capsys, monkeypatch, trouble, value, words
):
    instance = account.add_instance()
    if trouble == "online_after":
        monkeypatch.setattr(channel, "AGENT_SECONDS", 0.05)
    setattr(account.ssm, trouble, value)
    assert remote(account, "--", "true") == 2
    assert words in capsys.readouterr().err
    assert account.state(instance) == "stopped"


def test_bad_requests_are_refused_before_anything_starts(account, capsys, monkeypatch):
    account.add_instance()
    assert remote(account, "--") == remote(account, "--timeout", "0", "--", "true") == 2
    Path("weights.bin").touch()
    os.truncate("weights.bin", snapshot.MAX_BYTES + 1)
    assert remote(account, "--", "cat", "weights.bin") == 2
    message = capsys.readouterr().err
    assert "weights.bin" in message and "starting" not in message


def test_the_command_gets_the_images_best_environment_and_its_libraries(
    account, capsys, monkeypatch, tmp_path
):
    account.add_instance()
    for package in ("a/nki", "b/nki", "b/nrtpy", "c/nki", "d/neuronxcc"):
        (tmp_path / "opt" / package.replace("/", "/lib/python3.12/site-packages/")).mkdir(
            parents=True
        )
    monkeypatch.setattr(command, "IMAGE_ENVIRONMENTS", f"{tmp_path}/opt/*")
    assert remote(account, "--", "printenv", "PATH", "LD_LIBRARY_PATH") == 0
    path, libraries = capsys.readouterr().out.split()
    assert path.startswith(f"/opt/workbench/bin:{tmp_path}/opt/b/bin:")
    assert libraries.endswith("/opt/aws/neuron/lib")
