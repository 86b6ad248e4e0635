#!/bin/sh
# Installs this checkout into .venv, with the CUDA packages that suit the machine's driver.
set -eu
cd "$(dirname "$0")"
cuda=$(nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: *\([0-9]*\).*/\1/p')
if [ "${cuda:-0}" -ge 13 ]; then
    extras='[cuda13]'
elif [ "${cuda:-0}" -eq 12 ]; then
    extras='[cuda12]'
else
    extras=
    echo "No NVIDIA driver for CUDA 12 or later was found: installing for the host only."
fi
python3 -m venv .venv
.venv/bin/python -m pip install ".$extras"
