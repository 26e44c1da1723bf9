#!/bin/sh
# Installs the system libraries that are missing, and makes a virtual environment with a torch in it.
# Usage: setup.sh PYTHON VENV
set -eu
python=$1
venv=$2

packages="g++ cmake ccache libgtest-dev libgmock-dev libbenchmark-dev"
"$python" -c 'import ensurepip' 2>/dev/null || packages="$packages python3-venv"
[ -e "$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" ] || packages="$packages python3-dev"
if command -v apt-get >/dev/null; then
  missing=
  for package in $packages; do
    dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing="$missing $package"
  done
  if [ -n "$missing" ]; then
    echo "Installing$missing"
    [ "$(id -u)" = 0 ] && sudo= || sudo=sudo
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq -o DPkg::Lock::Timeout=300 $missing >/dev/null
  fi
else
  echo "There is no apt-get here. If the build fails, install the equivalents of: $packages"
fi

[ -x "$venv/bin/python" ] || "$python" -m venv "$venv"
"$venv/bin/pip" install -q 'pip>=25.1'
has_torch='import torch; assert torch.__version__ >= "2.11"'
if ! "$venv/bin/python" -c "$has_torch" 2>/dev/null; then
  if "$python" -c "$has_torch" 2>/dev/null; then
    # A path file also reaches into another virtual environment, which --system-site-packages does not.
    "$python" -c 'import pathlib, torch; print(pathlib.Path(torch.__file__).parents[1])' \
      >"$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/existing_torch.pth"
  else
    echo "Installing torch"
    "$venv/bin/pip" install -q 'torch>=2.11'
  fi
fi
