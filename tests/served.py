"""A client for a workspace that a test has started on loopback."""

import gzip
import http.client
import json
from contextlib import contextmanager
from urllib.parse import quote, urlencode

import numpy as np
from ctprep import jobs
from helpers import needs, wait_for


class Refused(Exception):
    def __init__(self, status, message):
        super().__init__(f"{status}: {message}")


class Client:
    def __init__(self, server, tab="one"):
        self.server, self.tab = server, tab

    def raw(self, method, path, body=None, **headers):
        headers = {"Authorization": f"Bearer {self.server.token}"} | {
            k.replace("_", "-"): v for k, v in headers.items()
        }
        connection = http.client.HTTPConnection("127.0.0.1", self.server.port, timeout=120)
        try:
            connection.request(method, path, body, {name: value for name, value in headers.items() if value})
            answer = connection.getresponse()
            content = answer.read()
        finally:
            connection.close()
        return answer, gzip.decompress(content) if answer.getheader("content-encoding") else content

    def ask(self, method, path, body=None, **query):
        address = f"/api/{quote(path)}?{urlencode({'tab': self.tab} | query, doseq=True)}"
        answer, content = self.raw(method, address, body, Content_Type="application/json")
        if answer.status != 200:
            raise Refused(answer.status, json.loads(content)["error"])
        if dtype := answer.getheader("dtype"):
            return np.frombuffer(content, dtype)
        return json.loads(content) if answer.getheader("content-type") == "application/json" else content

    def get(self, path, **query):
        return self.ask("GET", path, **query)

    def post(self, path, **body):
        return self.ask("POST", path, json.dumps(body))

    def edit(self, case, *operations, **options):
        seal = self.get(f"cases/{case}")["seal"]
        return self.post(f"cases/{case}/edits", **{"operations": operations, "seal": seal} | options)

    def settle(self):
        """Wait for the server's work, and return its problems."""
        return wait_for(lambda: not (status := self.get("status"))["tasks"] and status, 200)["problems"]

    def save(self, case):
        version = self.post(f"cases/{case}/save")["version"]
        assert self.settle() == {}
        return version


@contextmanager
def served(folder, **options):
    needs("fastapi")
    with jobs.serve(folder, port=0, **options) as server:
        yield Client(server)


def ball(structure, voxel, radius_mm, erase=False):
    return {"op": "brush", "structure": structure, "points": [voxel], "radius_mm": radius_mm, "erase": erase}


def within(shape, spacing, voxel, radius_mm):
    """By brute force: the voxels that `ball` paints."""
    return radius_mm**2 + 1e-9 >= (((np.indices(shape).T - voxel) * spacing) ** 2).sum(axis=-1).T
