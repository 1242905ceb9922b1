"""torchrun on this machine alone. torch's own would listen on every interface."""

import os
import sys

from harness.ranks.loopback import stores_on_loopback

if __name__ == "__main__":
    from torch.distributed import run

    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    with stores_on_loopback():
        run.main(["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node", *sys.argv[1:]])
