"""torchrun, with nothing listening beyond loopback. Its arguments are torchrun's.

torchrun's store listens on every interface, whatever --master-addr says. It shares a store that
its process already has on that port, so this opens one on a loopback socket first.
"""

import os
import socket
import sys

import torch
from torch.distributed import TCPStore, run

if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    # In torch 2.6, only the older store takes a socket.
    options = {"use_libuv": False} if torch.__version__ < "2.7" else {}
    os.environ |= {"USE_LIBUV": "0"} if options else {}
    store = TCPStore(
        host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach(), **options
    )
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    run.main(["--master-addr", host, "--master-port", str(port), *sys.argv[1:]])
