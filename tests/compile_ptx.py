"""Run tests on the stand-in device, and then compile for an H100 each kernel that they launched, with the same types.

Run as a script with pytest's arguments, it prints what is wrong with the PTX. It needs no GPU and no driver.
"""

import re
import sys
import types

import numpy as np
import pytest


def parameter_bytes(kind):
    if isinstance(kind, tuple):
        return [size for member in kind for size in parameter_bytes(member)]
    return [8] * len(kind) if ":" in kind or kind == "?" else [np.dtype(kind).itemsize]


def faults_of(body, argument_types):
    from ctprep.kernels.backend import ptx

    text = ptx.compile_kernel(body, argument_types, "90")
    for fault, pattern in (("float64 arithmetic", r"\.f64"), ("local memory", r"\b(ld|st)\.local")):
        if count := len(re.findall(pattern, text)):
            yield f"{fault} on {count} lines"
    declared = re.findall(r"\.param \.[a-z](\d+)", text.partition(".entry")[2].partition(")")[0])
    if [int(bits) // 8 for bits in declared] != parameter_bytes(argument_types):
        yield "its parameters are not those that a launch passes"
    name, code = ptx.assemble(text, "90")
    if not code.startswith(b"\x7fELF") or name.encode() not in code:
        yield "its entry is not in the machine code"


def main():
    if pytest.main(["-q", "-p", "no:cacheprovider", *sys.argv[1:]]):
        return 1
    import cupy
    from ctprep.kernels.backend import ptx
    from ctprep.kernels.backend.vocabulary import KERNELS

    ptx.cuda.dispatcher.get_current_device = lambda: types.SimpleNamespace(compute_capability=(9, 0))
    launched = list(cupy.cuda.launched.values())
    faults = [f"{body.__name__}{kinds}: {fault}" for body, kinds in launched for fault in faults_of(body, kinds)]
    faults += [f"{body.__name__}: no test runs it" for body in set(KERNELS) - {body for body, _ in launched}]
    print("\n".join(faults) or f"{len(KERNELS)} kernels compiled cleanly, for {len(launched)} sets of types")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
