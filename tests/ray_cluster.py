"""A Ray cluster on loopback that contacts nothing else."""

import os
import secrets
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

# A process keeps its first cluster's token, so every later cluster must have the same.
TOKEN = secrets.token_hex(32)


@contextmanager
def ray_cluster(cpus=2):
    # The name is short because Ray puts Unix sockets beneath it.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home:
        # Without this file, Ray asks the clouds' metadata services where it is, even when usage
        # statistics and the dashboard are off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        variables = {
            "HOME": home,
            "PYTHONPATH": os.pathsep.join(paths),
            "RAY_AUTH_TOKEN": TOKEN,
            "RAY_USAGE_STATS_ENABLED": "0",
            # Despite its name, this keeps Ray on 127.0.0.1 on every system. It is read on import.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            # Ray's own limits are too tight for a busy machine.
            "RAY_raylet_start_wait_time_s": "240",
            "RAY_agent_register_timeout_ms": "240000",
            "RAY_worker_register_timeout_seconds": "240",
            "GLOO_SOCKET_IFNAME": "lo" if os.uname().sysname == "Linux" else "lo0",
        }
        with mock.patch.dict(os.environ, variables):
            import ray

            with mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False):
                ray.init(
                    address="local",
                    num_cpus=cpus,
                    num_gpus=0,
                    resources={"TPU": 0},  # Detecting TPUs would query the metadata service.
                    include_dashboard=False,
                    object_store_memory=500 << 20,
                    _node_ip_address="127.0.0.1",
                    _temp_dir=home,
                )
                try:
                    yield ray
                finally:
                    ray.shutdown()
