"""The nginx that is on PATH, in front of a server, with its default buffering."""

import contextlib
import socket
import subprocess

from tests.support.processes import free_port, wait_for
from tests.support.tools import find_tool

_CONFIG = """
daemon off; master_process off; pid {folder}/pid; events {{}}
http {{
  access_log off;
  {paths}
  server {{
    listen 127.0.0.1:{port};
    proxy_set_header Host $http_host;
    location /chat/ {{ proxy_pass {url}/; }}
    location /impatient/ {{ proxy_pass {url}/; proxy_read_timeout 2s; }}
  }}
}}
"""


@contextlib.contextmanager
def nginx(url, folder):
    """Its address. It serves `url` under /chat/, and under /impatient/."""
    port, kinds = free_port(), ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    paths = " ".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
    (config := folder / "nginx.conf").write_text(_CONFIG.format(**locals()))
    with subprocess.Popen([find_tool("nginx"), "-e", folder / "log", "-c", config]) as process:
        try:
            wait_for(lambda: _is_listening(port))
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
