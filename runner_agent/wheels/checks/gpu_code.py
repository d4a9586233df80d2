"""The GPU code in a wheel, and whether it runs on a given GPU."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from runner_agent.errors import InputError, MachineError
from runner_agent.findings import Finding, judged, some_of
from runner_agent.wheels.elf import Binary
from runner_agent.wheels.fatbin import Code


class Target(NamedTuple):
    capability: int
    newest_ptx: tuple[int, int] | None = None  # that its driver can compile, if that is known

    def __str__(self) -> str:
        return "compute capability {}.{}".format(*divmod(self.capability, 10))


def parse_targets(texts: Iterable[str], where: object) -> list[Target]:
    targets = []
    for text in texts:
        if text == "host":
            targets += _own_gpus()
        elif match := re.fullmatch(r"([1-9][0-9]?)\.([0-9])|(?:sm_?)?([1-9][0-9]?)([0-9])", text):
            targets.append(Target(int("".join(filter(None, match.groups())))))
        else:
            raise InputError(f'"{text}" is not a compute capability', "write 8.6, sm_86 or host", where)
    return list(dict.fromkeys(targets))


def _own_gpus() -> list[Target]:
    from runner_agent.gpu import nvml

    if not (found := [gpu.compute_capability for gpu in nvml.list_gpus() if gpu.compute_capability]):
        raise MachineError("this machine has no GPU that tells its compute capability", "give --gpu-arch 8.6")
    cuda = nvml.cuda_version()
    return [Target(int(capability.replace(".", "")), cuda and newest_ptx(cuda)) for capability in found]


def newest_ptx(cuda: tuple[int, int]) -> tuple[int, int]:
    """CUDA 11.x brought PTX 7.x, and so on; but 12.6 brought none."""
    major, minor = cuda
    return major - 4, minor - (major == 12 and minor >= 6)


def summary(binaries: Sequence[Binary]) -> dict[str, list[str]]:
    """The code that all source files were compiled to, and that only some were."""
    containers = [
        {Code(code.architecture, code.suffix, code.ptx and (1, 0)) for code in codes}
        for item in binaries
        for codes in item.gpu_code
    ]
    common = set.intersection(*containers) if containers else set()
    groups = {"all": common, "some": set().union(*containers) - common}
    return {
        key: [str(code) for code in sorted(codes, key=lambda code: (code.ptx, code))]
        for key, codes in groups.items()
    }


def check(binaries: Sequence[Binary], targets: Sequence[Target]) -> Iterator[Finding]:
    with_code = [item for item in binaries if item.gpu_code]
    if unread := [f"{item.path}: {item.gpu_code_fault}" for item in binaries if item.gpu_code_fault]:
        yield judged(
            "wheel.gpu-code", unread, "its GPU code can be read", "look at it with cuobjdump", "unknown"
        )
    found = summary(with_code)
    inside = "; ".join(f"{', '.join(codes)} for {key} source files" for key, codes in found.items() if codes)
    if with_code:
        yield Finding("wheel.gpu-code", "pass", "its GPU code can be read", inside)
    for target in targets:
        expected = f"it runs on {target}"
        if with_code:
            yield _runs(with_code, target, expected, inside)
        else:
            actual = "no GPU code was found; kernels that are compiled at run time cannot be seen"
            yield Finding("wheel.gpu-arch", "unknown", expected, actual)


def _runs(binaries: Sequence[Binary], target: Target, expected: str, inside: str) -> Finding:
    lacking, compiled_at_load, total, unusable = [], False, 0, 0
    for binary in binaries:
        usable = {codes: [code for code in codes if code.runs_on(*target)] for codes in binary.gpu_code}
        count, without = (
            sum(binary.gpu_code.values()),
            sum(binary.gpu_code[codes] for codes in usable if not usable[codes]),
        )
        compiled_at_load |= any(codes and all(code.ptx for code in codes) for codes in usable.values())
        lacking += [f"{without} of {count} in {binary.path}"] * bool(without)
        total, unusable = total + count, unusable + without
    remedy = "add {}.{} to the build's architectures".format(*divmod(target.capability, 10))
    if unusable == total:
        if any(
            code.runs_on(target.capability) for item in binaries for codes in item.gpu_code for code in codes
        ):
            remedy += ", or upgrade the driver, which is too old for its PTX"
        return Finding(
            "wheel.gpu-arch", "fail", expected, f"nothing runs on {target}: it has {inside}", remedy
        )
    if lacking:
        actual = f"some source files have no code for {target}: {some_of(lacking, 5)}"
        return Finding(
            "wheel.gpu-arch", "warn", expected, actual, f"unless they are meant for other GPUs, {remedy}"
        )
    return Finding(
        "wheel.gpu-arch",
        "pass",
        expected,
        expected + ", through PTX that is compiled at first use" * compiled_at_load,
    )
