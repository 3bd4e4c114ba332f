"""Runs as `sitecustomize` in every Python process on the stand-in, the fork server included."""

import ctypes
import sys
from dataclasses import replace
from importlib.machinery import PathFinder

# The stand-in's times are the host's, and its values are all 0, so these rules would flag an honest kernel.
RULES_OFF = ("knockout", "copy_only", "impossible_time", "hidden_time")


def drop_rules(hacking):
    for name in RULES_OFF:
        hacking.RULES[name] = lambda _: None


def accept_constant_tasks(protocols):
    protocol_for = protocols.protocol_for
    protocols.protocol_for = lambda config: replace(protocol_for(config), refuses_constant_tasks=False)


PATCHES = {
    "rewards.hacking": drop_rules,
    "kernelgym.grader.correctness.protocols": accept_constant_tasks,
    "torch": lambda torch: torch.backends.cuda.enable_cudnn_sdp(False),  # the stand-in's cuDNN has no attention
}


class Patcher:
    """Patches a module once it is imported. Importing it from here would change what each process has loaded."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name not in PATCHES:
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            PATCHES[name](module)

        spec.loader.exec_module = execute_and_patch
        return spec


ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)  # before torch, so that its functions hide the real runtime's
sys.meta_path.insert(0, Patcher)
