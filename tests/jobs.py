"""Runs a script as a torch job on loopback."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

from servers.ports import reserved_port


def job_environment():
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(reserved_port()),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "PYTHONPATH": os.pathsep.join(paths),
        "OMP_NUM_THREADS": "1",
    }


def run_job(folder, code, *arguments, ranks=None, fails=False):
    """Runs the code, under torchrun if `ranks` is given. Returns the values passed to `report`."""
    reports = folder / "reports"
    reports.write_text("")
    (folder / "job.py").write_text(
        "import json\n"
        "def report(value):\n"
        f"    with open({str(reports)!r}, 'a') as file:\n"
        "        file.write(json.dumps(value) + '\\n')\n" + textwrap.dedent(code)
    )
    environment, launcher = job_environment(), []
    if ranks:
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        launcher += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
        launcher += [f"--master-port={environment['MASTER_PORT']}"]
    command = [sys.executable, *launcher, "job.py", *map(str, arguments)]
    result = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=280
    )
    assert (result.returncode != 0) == fails, result.stderr
    return [json.loads(line) for line in reports.read_text().splitlines()]
