"""Unpack the Python source of the GPU packages into the environment, for test_vendors.py. Needs no GPU or compiler."""

import hashlib
import os
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

PINS = Path(__file__).with_name("vendor_sources.txt")
FOLDER = Path(sys.prefix, "share", "vendor-sources", hashlib.sha256(PINS.read_bytes()).hexdigest()[:12])
# pip runs each source archive's setup.py to read its version, and these keep that from looking for CUDA.
NO_BUILD = {f"{name}_SKIP_CUDA_BUILD": "TRUE" for name in ("CAUSAL_CONV1D", "FLASH_ATTENTION", "MAMBA")}


def main():
    if FOLDER.exists():
        return
    FOLDER.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FOLDER.parent) as scratch:
        download = ["download", "--quiet", "--no-deps", "--no-build-isolation", "-r", PINS, "-d", scratch]
        subprocess.run([sys.executable, "-m", "pip", *download], env=os.environ | NO_BUILD, check=True)
        unpacked = Path(scratch, "unpacked")
        for wheel in Path(scratch).glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(unpacked / wheel.name.split("-")[0])
        for source in Path(scratch).glob("*.tar.gz"):
            with tarfile.open(source) as archive:
                archive.extractall(unpacked, [each for each in archive if each.name.endswith(".py")], filter="data")
            (unpacked / source.name.removesuffix(".tar.gz")).rename(unpacked / source.name.split("-")[0])
        unpacked.rename(FOLDER)


if __name__ == "__main__":
    main()
