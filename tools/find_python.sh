#!/bin/sh
# Prints a Python that can hold the workbench: the first of the arguments, or else of those on
# PATH and in the environments of AWS's machine image, whose `python3` may be too old.
[ $# -gt 0 ] || set -- python3 python3.14 python3.13 python3.12 python3.11 \
    "${IMAGE_FOLDER:-/opt}"/aws_neuronx_venv_*/bin/python
for python in "$@"; do
    if "$python" -c 'import ensurepip, sys, venv; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
    then
        command -v "$python"
        exit
    fi
done
echo "Found no Python 3.11 or later with its venv module. Install one. On Ubuntu 24.04 or Amazon Linux:" >&2
echo "  sudo apt install python3-venv    or    sudo dnf install python3.12" >&2
echo "and if it is not on PATH, name it: make PYTHON=/path/to/python" >&2
exit 1
