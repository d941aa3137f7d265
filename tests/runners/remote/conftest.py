"""An AWS account on loopback: moto for EC2, our fake for SSM, and dummy credentials."""

import os
import socket
import uuid

import boto3
import pytest
from moto.server import ThreadedMotoServer

from tests.runners.remote.fake_ssm import FakeSsm
from workbench.runners.remote import instance as waiting


@pytest.fixture(scope="module")
def session():
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "BOTO_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        for name, value in {
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "BOTO_CONFIG": os.devnull,
            "NO_PROXY": "*",
            "MOTO_EC2_LOAD_DEFAULT_AMIS": "false",
            "MOTO_IAM_LOAD_MANAGED_POLICIES": "true",
        }.items():
            patch.setenv(name, value)
        server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
        server.start()
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        patch.setattr(socket, "getaddrinfo", loopback_only(socket.getaddrinfo))
        shared = boto3.Session()
        # One session for all tests, as each new one parses EC2's large description again.
        patch.setattr(boto3, "Session", lambda **options: shared)
        yield shared
        server.stop()


def loopback_only(resolve):
    def guarded(host, *rest, **options):
        assert host == "127.0.0.1", f"a test tried to reach {host}"
        return resolve(host, *rest, **options)

    return guarded


class Account:
    def __init__(self, ec2, folder):
        self.ec2, self.name = ec2, f"trn {uuid.uuid4()}"
        self.disk = folder
        self.ssm = FakeSsm(folder, self.is_running)
        self._seen_running = set()

    def add_instance(self, state="stopped", name=None):
        tags = [{"ResourceType": "instance", "Tags": [{"Key": "Name", "Value": name or self.name}]}]
        made = self.ec2.run_instances(
            ImageId="ami-1", MinCount=1, MaxCount=1, TagSpecifications=tags
        )
        instance = made["Instances"][0]["InstanceId"]
        if state == "stopped":
            self.ec2.stop_instances(InstanceIds=[instance])
        elif state == "terminated":
            self.ec2.terminate_instances(InstanceIds=[instance])
        return instance

    def state(self, instance):
        reservation = self.ec2.describe_instances(InstanceIds=[instance])["Reservations"][0]
        return reservation["Instances"][0]["State"]["Name"]

    def is_running(self, instance):
        if instance not in self._seen_running and self.state(instance) == "running":
            self._seen_running.add(instance)
        return instance in self._seen_running


@pytest.fixture
def account(session, tmp_path, monkeypatch):
    for folder in ("instance", "project"):
        (tmp_path / folder).mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(waiting, "FIRST_PAUSE_SECONDS", 0.005)
    monkeypatch.setattr(waiting, "LONGEST_PAUSE_SECONDS", 0.05)
    account = Account(session.client("ec2"), tmp_path / "instance")
    monkeypatch.setenv("AWS_ENDPOINT_URL_SSM", account.ssm.url)
    yield account
    account.ssm.close()
