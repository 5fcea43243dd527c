"""A fake gcloud. A TPU is a directory under $CLOUD, with a home directory for each worker."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

EXPECTED_FLAGS = {  # From the manual of gcloud 588, without the flags that tpu.sh does not use.
    "tpu-vm create": {"version", "accelerator-type", "autocheckpoint-enabled"},
    "tpu-vm ssh": {"worker", "command"},
    "tpu-vm scp": {"worker"},
    "tpu-vm list": {"format"},
    "tpu-vm delete": set(),
    "queued-resources create": {
        "runtime-version",
        "accelerator-type",
        "node-id",
        "spot",
        "autocheckpoint-enabled",
    },
    "queued-resources list": {"format"},
    "queued-resources delete": {"force"},
}


def parse_arguments(arguments):
    """Returns the flags by name, and the positional arguments."""
    flags = {}
    positionals = []
    for argument in arguments:
        if argument.startswith("--"):
            name, _, value = argument.removeprefix("--").partition("=")
            flags[name] = value
        else:
            positionals.append(argument)
    return flags, positionals


def main():
    cloud_directory = Path(os.environ["CLOUD"])
    flags, positionals = parse_arguments(sys.argv[1:])
    group, subcommand, *operands = positionals[positionals.index("tpus") + 1 :]
    expected_flags = EXPECTED_FLAGS[f"{group} {subcommand}"] | {"zone", "quiet"}
    assert flags.keys() - {"project"} == expected_flags, flags
    assert positionals[0] == "alpha" or "autocheckpoint-enabled" not in flags
    assert subcommand != "scp" or (cloud_directory / "key in agent").exists()
    with (cloud_directory / "calls").open("a") as log:
        print(group, subcommand, file=log)

    tpu_directory = cloud_directory / "tpu"
    workers = ["0", "1"] if flags.get("worker", "all") == "all" else ["0"]
    home_directories = [tpu_directory / worker for worker in workers]
    if subcommand == "create":
        for home in home_directories:
            home.mkdir(parents=True)
        (tpu_directory / "state").write_text("ACTIVE" if "spot" in flags else "READY")
    elif subcommand == "delete":
        shutil.rmtree(tpu_directory)
    elif subcommand == "list":
        print("test-tpu-2\tFAILED")
        if tpu_directory.exists():
            print("test-tpu", (tpu_directory / "state").read_text(), sep="\t")
    elif subcommand == "scp":
        for home in home_directories:
            for file in operands[:-1]:
                shutil.copy(file, home)
    else:
        for home in home_directories:
            environment = os.environ | {"HOME": str(home)}
            subprocess.run(["bash", "-c", flags["command"]], cwd=home, env=environment, check=True)


if __name__ == "__main__":
    main()
