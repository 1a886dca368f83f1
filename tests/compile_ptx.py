"""Compile every kernel for an H100, with no GPU or driver, for each set of types that the CPU suite uses.

Run as a script, it prints what is wrong with the PTX, or writes it to the folder given as an argument.
"""

import re
import sys
import types
from pathlib import Path

import pytest


def compile_all():
    from ctprep.kernels.backend import cpu, cuda

    if pytest.main(["-q", "-p", "no:cacheprovider", str(Path(__file__).with_name("kernels"))]):
        sys.exit("the CPU suite failed")
    cuda.cuda.dispatcher.get_current_device = lambda: types.SimpleNamespace(compute_capability=(9, 0))
    for (body, _), dispatcher in cpu.compiler.kernels.items():
        (signature,) = dispatcher.signatures
        ptx, _ = cuda.cuda.compile_ptx(cuda.compiler.translate(body), signature, cc=(9, 0), abi="numba")
        yield body, signature, ptx


def main():
    from ctprep.kernels.backend.vocabulary import KERNELS

    faults, seen = [], set()
    for number, (body, signature, ptx) in enumerate(compile_all()):
        seen.add(body)
        if len(sys.argv) > 1:
            Path(sys.argv[1], f"{body.__name__}-{number}.ptx").write_text(ptx)
        for fault, pattern in (("float64 arithmetic", r"\.f64"), ("local memory", r"\b(ld|st)\.local")):
            if count := len(re.findall(pattern, ptx)):
                faults.append(f"{body.__name__}{signature[1:3]}: {fault} on {count} lines")
    faults += [f"{body.__name__}: no test runs it" for body in KERNELS if body not in seen]
    print("\n".join(faults) or f"{len(seen)} kernels compiled cleanly")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
