"""What must hold before a slot is offered for a job."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from runner_agent.config.settings import Settings
from runner_agent.findings import Finding
from runner_agent.gpu.devices import Devices, find_devices
from runner_agent.gpu.xids import read_xids
from runner_agent.runners import gpu_probe
from runner_agent.runners.gpu_probe import Card, Survey
from runner_agent.runners.labels import ec2_instance_type, slot_labels
from runner_agent.runners.pools import Host
from runner_agent.runners.slot import Slot
from runner_agent.runners.state import State

# What an operator can overrule with `resume`: a count or a flag, where the GPU itself still works.
_WAIVABLE = ("gpu.ecc", "gpu.remap-pending", "gpu.remap-failed", "gpu.retired-pages", "gpu.recovery")


class Verdict(NamedTuple):
    failures: list[Finding]
    devices: Devices
    labels: list[str]


def check_gpus(slot: Slot, host: Host, state: State, settings: Settings, *, forgive: bool = False) -> Verdict:
    """It also brings what `state` knows of the GPUs up to date."""
    survey = gpu_probe.survey(slot.gpus, {} if forgive else state.idle_bytes) if slot.gpus else Survey()
    by_uuid = {card.uuid: card for card in survey.cards}
    cards = [by_uuid[uuid] for uuid in slot.gpus if uuid in by_uuid]
    _note_xids(cards, host, state, settings)
    failures = [*_absences(slot, survey, cards), *survey.failures]
    if forgive:
        state.fatal_xids, state.idle_bytes = [], dict(survey.used_bytes)
        state.waived = [finding.actual for finding in failures if finding.check in _WAIVABLE]
    failures = [finding for finding in failures if finding.actual not in state.waived]
    failures += [Finding("gpu.xid", "fail", "no fatal Xid", *entry) for entry in state.fatal_xids]
    if not failures:
        state.idle_bytes = dict(survey.used_bytes) | state.idle_bytes
    state.minors = [card.minor for card in cards]
    devices = find_devices(settings.device_dir, state.minors, [card.minor for card in survey.cards])
    instance = ec2_instance_type() if len(cards) == len(survey.cards) else ""
    labels = slot_labels(host.pools[slot.pool], cards, survey.driver, os.uname().machine, instance)
    return Verdict(failures, devices, labels)


def _absences(slot: Slot, survey: Survey, cards: Sequence[Card]) -> Iterator[Finding]:
    if survey.fault:
        yield Finding("gpu.driver", "fail", "the driver answers", survey.fault, survey.remedy)
        return
    for uuid in sorted(set(slot.gpus) - {card.uuid for card in cards if card.minor >= 0}):
        remedy = "look for Xid errors in dmesg, then reboot"
        yield Finding(
            "gpu.answers", "fail", "the GPU answers", f"{uuid} is missing or does not answer", remedy
        )


def _note_xids(cards: Sequence[Card], host: Host, state: State, settings: Settings) -> None:
    """Kept in the state, because the kernel's log forgets."""
    by_address = {card.pci_address: card for card in cards}
    for xid in read_xids(settings.device_dir) if cards else ():
        if xid.sequence > state.last_xid:
            state.last_xid = xid.sequence
            card = by_address.get(xid.pci_address)
            if card and xid.remedy and xid.code not in host.harmless_xids:
                entry = [
                    f"GPU {card.index_on_host}: Xid {xid.code}",
                    f"{xid.remedy}, then run gpu-runner resume",
                ]
                state.fatal_xids += [entry] * (entry not in state.fatal_xids)
