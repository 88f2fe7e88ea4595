"""A pytest plugin, for `make test-sanitized`, that puts another build of csrc/cpu/ in the extension's place.

That build has AddressSanitizer, UBSan and this folder's emulated AMX.
"""

import sys

import setup
from tests.emulator import HERE, SANITIZED, SANITIZERS, build, load

assert SANITIZED, "AddressSanitizer must be preloaded"
assert "fastlm.backends.cpu" not in sys.modules, "the back end already has its extension"


def checked(command):
    compiler = len(setup.CXX)
    return [*command[:compiler], f"-I{HERE}", *command[compiler:], "-O1", *SANITIZERS]


objects, link = setup.cpu_recipe()
objects = {name: (source, checked(command)) for name, (source, command) in objects.items()}
sys.modules["fastlm._cpu"] = load("sanitized._cpu", build("cpu.sanitized", objects, checked(link)))
