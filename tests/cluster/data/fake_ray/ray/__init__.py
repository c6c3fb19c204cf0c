"""The part of Ray's API that the relay uses, with actors in its own process. FAKE_RAY_NODES describes the nodes."""

import json
import os
import threading
from concurrent.futures import Future
from types import SimpleNamespace

from ray import exceptions

NODES = json.loads(os.environ["FAKE_RAY_NODES"])
_environment_lock = threading.Lock()


def init(address, **options):
    pass


def shutdown():
    pass


def nodes():
    common = {"NodeManagerAddress": "127.0.0.1", "Alive": True, "DeathReason": 0}
    return [
        {"NodeID": name, "NodeName": name, "Resources": node["resources"], **common} for name, node in NODES.items()
    ]


def get(future, timeout=None):
    if future.result() == [] and os.environ.get("FAKE_RAY_PREEMPTED"):
        raise exceptions.ActorDiedError("The actor died because its node has died.")
    return future.result()


def kill(actor):
    pass


class _Actor:
    def __init__(self, instance, node):
        self._instance, self._node = instance, node

    def __getattr__(self, name):
        method = getattr(self._instance, name)
        if name == "start_process":
            method = self._start_process

        def call_method(*arguments):
            future = Future()
            try:
                future.set_result(method(*arguments))
            except Exception as error:
                future.set_exception(exceptions.RayTaskError(error))
            return future

        return SimpleNamespace(remote=call_method)

    def _start_process(self, driver_version):
        with _environment_lock:
            original_environment = dict(os.environ)
            os.environ.update(NODES[self._node]["env"])
            try:
                self._instance.start_process(driver_version)
            finally:
                os.environ.clear()
                os.environ.update(original_environment)


def remote(actor_class):
    def apply_options(scheduling_strategy, **options):
        return SimpleNamespace(remote=lambda: _Actor(actor_class(), scheduling_strategy.node_id))

    return SimpleNamespace(options=apply_options)
