"""The CloudFormation template, under cfn-lint and moto. Neither asks AWS."""

import os
import subprocess
import textwrap
import time

import pytest
from cfnlint.api import lint

from workbench.cli import main
from workbench.runners.remote.instance import find_instance


@pytest.fixture
def template(session, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["remote", "--template"])
    return capsys.readouterr().out


def test_cfn_lint_finds_nothing(template):
    assert lint(template, regions=["us-east-1"]) == []


def test_the_stack_holds_what_remote_needs(session, template):
    ec2, iam = session.client("ec2"), session.client("iam")
    given = {"Name": "from the stack", "Image": "ami-0123456789", "Zone": "us-east-1c"}
    session.client("cloudformation").create_stack(
        StackName="one",
        TemplateBody=template,
        Capabilities=["CAPABILITY_IAM"],
        Parameters=[{"ParameterKey": k, "ParameterValue": v} for k, v in given.items()],
    )
    found = ec2.describe_instances(InstanceIds=[find_instance(ec2, "from the stack")])
    (instance,) = found["Reservations"][0]["Instances"]
    assert (instance["ImageId"], instance["InstanceType"]) == ("ami-0123456789", "trn1.2xlarge")
    groups = ec2.describe_security_groups()["SecurityGroups"]
    (group,) = [group for group in groups if group["Description"].startswith("No ingress")]
    assert group["IpPermissions"] == []
    (profile,) = iam.list_instance_profiles()["InstanceProfiles"]
    assert "ec2.amazonaws.com" in str(profile["Roles"][0]["AssumeRolePolicyDocument"])


@pytest.mark.parametrize(
    ("idle_minutes", "pgrep", "who", "held", "stops"),
    [
        (None, "exit 1", "", "a", False),
        (20, "exit 1", "", "a", False),
        (40, "exit 1", "", "a", True),
        (40, "exit 0", "", "a", False),
        (40, "exit 1", "echo ubuntu", "a", False),
        (40, "exit 1", "", "/dev/neuron0", False),
    ],
)
def test_it_stops_only_when_idle(template, tmp_path, idle_minutes, pgrep, who, held, stops):
    script = textwrap.dedent(template.split("<<'END'\n")[1].split("END\n")[0])
    # Functions take the place of the programs, so the real `shutdown` is never reached.
    stubs = f"pgrep() ( {pgrep} ); who() ( :; {who} ); shutdown() ( echo stopped )\n"
    stamp = tmp_path / "last-busy"
    if idle_minutes:
        stamp.touch()
        os.utime(stamp, (time.time() - 60 * idle_minutes,) * 2)
    assert "/shutdown" not in script
    script = script.replace("${IdleMinutes}", "30").replace("/proc/", f"{tmp_path}/")
    (tmp_path / "7/fd").mkdir(parents=True)
    (tmp_path / "7/fd/3").symlink_to(held)
    command = ["sh", "-c", stubs + script, "sh", stamp]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (done.stdout == "stopped\n") == stops and stamp.exists()
