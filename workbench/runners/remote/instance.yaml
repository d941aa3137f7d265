AWSTemplateFormatVersion: "2010-09-09"
Description: >-
  One Trainium or Inferentia2 instance for `workbench remote`.
  It is reached through SSM only, and stops itself when idle.

Metadata:
  cfn-lint:
    config:
      ignore_checks: [W2506]  # with the type that it asks for, each update would read Image anew

Parameters:
  Name:
    Description: The instance's Name tag, which `workbench remote --name` takes
    Type: String
    Default: nki-workbench
    MinLength: 1
  InstanceType:
    Description: The smallest are trn1.2xlarge, trn2.3xlarge and inf2.xlarge
    Type: String
    Default: trn1.2xlarge
    AllowedPattern: (trn|inf2).+
  Image:
    Description: >-
      An image's id, or the SSM parameter that holds one. EC2 reads that only as it launches, so a
      newer image does not replace the instance
    Type: String
    Default: resolve:ssm:/aws/service/neuron/dlami/multi-framework/ubuntu-24.04/latest/image_id
    AllowedPattern: (ami-|resolve:ssm:).+
  Zone:
    Description: An availability zone that has the instance type. By default EC2 chooses
    Type: String
    Default: ""
  Vpc:
    Description: With Subnet, in place of the default VPC
    Type: String
    Default: ""
  Subnet:
    Description: It must reach SSM and pip's indexes
    Type: String
    Default: ""
  Reservation:
    Description: The id of a capacity reservation, in Zone or in the zone of Subnet
    Type: String
    Default: ""
  IsCapacityBlock:
    Description: Whether Reservation is a Capacity Block
    Type: String
    Default: "true"
    AllowedValues: ["true", "false"]
  DiskGiB:
    Type: Number
    Default: 200
    MinValue: 100
  IdleMinutes:
    Description: The instance stops after so long without a command, a session or a busy core
    Type: Number
    Default: 30
    MinValue: 5

Conditions:
  HasZone: !Not [!Equals [!Ref Zone, ""]]
  HasVpc: !Not [!Equals [!Ref Vpc, ""]]
  HasSubnet: !Not [!Equals [!Ref Subnet, ""]]
  HasReservation: !Not [!Equals [!Ref Reservation, ""]]
  IsBlock: !Equals [!Ref IsCapacityBlock, "true"]

Resources:
  Role:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: ec2.amazonaws.com}
            Action: sts:AssumeRole
      ManagedPolicyArns:
        - !Sub arn:${AWS::Partition}:iam::aws:policy/AmazonSSMManagedInstanceCore

  Profile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      Roles: [!Ref Role]

  SecurityGroup:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: No ingress. SSM and pip only need to reach out
      VpcId: !If [HasVpc, !Ref Vpc, !Ref AWS::NoValue]

  Reserved:
    Type: AWS::EC2::LaunchTemplate
    Condition: HasReservation
    Properties:
      LaunchTemplateData:
        CapacityReservationSpecification:
          CapacityReservationTarget: {CapacityReservationId: !Ref Reservation}
        InstanceMarketOptions: !If [IsBlock, {MarketType: capacity-block}, !Ref AWS::NoValue]

  Instance:
    Type: AWS::EC2::Instance
    Properties:
      ImageId: !Ref Image
      InstanceType: !Ref InstanceType
      AvailabilityZone: !If [HasZone, !Ref Zone, !Ref AWS::NoValue]
      SubnetId: !If [HasSubnet, !Ref Subnet, !Ref AWS::NoValue]
      LaunchTemplate: !If
        - HasReservation
        - {LaunchTemplateId: !Ref Reserved, Version: !GetAtt Reserved.LatestVersionNumber}
        - !Ref AWS::NoValue
      IamInstanceProfile: !Ref Profile
      SecurityGroupIds: [!GetAtt SecurityGroup.GroupId]
      InstanceInitiatedShutdownBehavior: stop
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeType: gp3, VolumeSize: !Ref DiskGiB, Encrypted: true}
      Tags:
        - {Key: Name, Value: !Ref Name}
      UserData:
        Fn::Base64: !Sub |
          #!/bin/sh
          cat > /usr/local/sbin/stop-when-idle <<'END'
          #!/bin/sh
          # Cron calls this every minute with a file, under /run so that each boot counts afresh.
          if pgrep -f 'ssm-(document|session)-worker' > /dev/null || [ -n "$(who)" ] ||
              [ -n "$(find /proc/[0-9]*/fd -lname '/dev/neuron*' -print -quit 2> /dev/null)" ] ||
              [ ! -e "$1" ]; then
              touch "$1"
          elif [ -n "$(find "$1" -mmin +${IdleMinutes})" ]; then
              shutdown -h now
          fi
          END
          chmod +x /usr/local/sbin/stop-when-idle
          printf '%s\n' PATH=/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin \
              '* * * * * root stop-when-idle /run/last-busy' > /etc/cron.d/stop-when-idle

          # From NKI 0.7 a launch needs nrtpy, which the image lacks. Earlier ones conflict with it.
          # It must match the runtime, and without a bound pip may take PyPI's unrelated package.
          runtime=$(dpkg-query -W -f '${!Version}' aws-neuronx-runtime-lib | cut -d. -f1-3)
          for nki in /opt/aws_neuronx_venv_*/lib/python3*/site-packages/nki-*.dist-info; do
              case "$nki" in
                  */nki-0.[0-6].* | *'*'*) ;;
                  *) "${!nki%/lib/*}/bin/pip" install "nrtpy==$runtime.*" \
                      --extra-index-url https://pip.repos.neuron.amazonaws.com ;;
              esac
          done
          python3 -m venv /opt/workbench ||
              { apt-get update && apt-get install -y python3-venv && python3 -m venv /opt/workbench; }

Outputs:
  InstanceId:
    Value: !Ref Instance
