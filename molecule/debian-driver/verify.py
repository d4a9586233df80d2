import pytest

pytestmark = pytest.mark.timeout(3600)  # two drivers are compiled

MODULE = "/lib/modules/*/updates/dkms/nvidia-current.ko"


def assert_proprietary_driver(machine):
    version = machine.package("nvidia-kernel-dkms").version
    assert {machine.package(name).version for name in ("libcuda1", "libnvidia-ml1", "nvidia-smi")} == {
        version
    }
    assert version.startswith(machine.check_output(f"modinfo -F version {MODULE}") + "-")
    assert machine.run("nvidia-smi").rc == 9  # its libraries load, and find no module in the kernel


def test_the_module_is_built_and_the_libraries_match_it(machine):
    assert_proprietary_driver(machine)
    assert "options nvidia_current NVreg_EnableGpuFirmware=0" in machine.check_output("modprobe --showconfig")


def test_the_open_driver_ends_in_its_cause_and_the_way_out_with_apt_still_usable(fleet, machine):
    cause = fleet.provision(status=1, nvidia_driver_flavour="open")["cause"]
    expected = ("does not compile", "pci_resize_resource", "Set nvidia_driver_flavour to proprietary")
    assert all(part in cause for part in expected), cause
    assert machine.check_output("dpkg --audit") == ""
    machine.check_output("apt-get install --yes hello")
    assert_proprietary_driver(machine)
