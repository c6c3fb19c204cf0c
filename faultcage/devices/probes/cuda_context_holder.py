"""A harness that keeps a context open on the first visible CUDA device, and probes the device on each command.

While any process has a context, the driver stays initialized, and other processes initialize CUDA faster. A command
is any JSON line. The reply is `{"problem": ERROR_MESSAGE}`, with an empty message if the device is healthy. If no
context can be created, the harness sends `{"problem": ..., "busy": ...}` instead of its ready message, and exits with
the probe's status.
"""

import os
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from faultcage.agent.channel import Channel
    from faultcage.devices.probes import common, cuda_probe
else:  # It runs as a script, outside the package.
    sys.path.append(os.path.normpath(os.path.join(os.path.abspath(__file__), "../../../agent")))
    import common
    import cuda_probe
    from channel import Channel


def main() -> None:
    channel = Channel()
    try:
        workload = next(cuda_probe.create_workloads(), None)
        if workload is None:
            raise common.ProbeError("no device is visible")
        # The driver may allocate memory at a kernel's first launch, and none may be free later.
        common.verify_workload(workload)
    except common.ProbeError as error:
        channel.send({"problem": str(error), "busy": error.exit_status == common.EXIT_BUSY})
        common.exit_probe(error.exit_status, str(error))
    for _ in channel.iterate_commands():
        try:
            common.verify_workload(workload)
            channel.send({"problem": ""})
        except common.ProbeError as error:
            channel.send({"problem": str(error)})
    common.exit_probe(common.EXIT_HEALTHY, "the context is released")


if __name__ == "__main__":
    main()
