import os
import sys
import threading

import pytest

from faultcage.devices.detection import find_accelerator_evidence
from faultcage.devices.hardware import Hardware, find_hardware
from faultcage.devices.vendors import nvidia
from faultcage.util.errors import SetupError

pytestmark = pytest.mark.usefixtures("fake_host")


def select_hardware(devices=None, backend=None, pin=None, **environ):
    return find_hardware(devices, backend, pin, environ)


def get_device_ids(hardware):
    return [device.device_id for device in hardware.devices]


def get_pci_addresses(hardware):
    return [device.pci_address for device in hardware.devices]


def build_child_environment(hardware, *indices, **environ):
    environment = environ | hardware.build_device_environment([hardware.devices[index] for index in indices])
    return {name: value for name, value in environment.items() if value is not None}


def test_host_without_gpu_has_no_backend_and_does_not_import_nvml(monkeypatch, fake_host):
    fake_host.nvml.nvmlInit = lambda: pytest.fail("NVML was started")
    monkeypatch.delitem(sys.modules, "pynvml")
    hardware = select_hardware(CUDA_VISIBLE_DEVICES="0")
    assert (hardware, hardware.build_device_environment([]), hardware.get_probe_command()) == (Hardware(""), {}, None)
    assert "pynvml" not in sys.modules


@pytest.mark.parametrize("arguments", [{"devices": "cpu"}, {"devices": " CPU "}, {"backend": "cpu"}])
def test_cpu_backend_hides_all_accelerators(fake_host, arguments):
    fake_host.add_nvidia_gpus({})
    hardware = select_hardware(**arguments)
    child_environment = build_child_environment(hardware, JAX_PLATFORMS="cuda", CUDA_VISIBLE_DEVICES="0")
    assert (hardware.backend, hardware.devices, child_environment["JAX_PLATFORMS"]) == ("cpu", (), "cpu")
    assert (
        child_environment["CUDA_VISIBLE_DEVICES"]
        == child_environment["ROCR_VISIBLE_DEVICES"]
        == child_environment["XPU_VISIBLE_DEVICES"]
        == ""
    )


@pytest.mark.parametrize("option_value", ["0,1", " 0, 1, ", "0 1", "00,01"])
def test_requested_devices_default_to_cuda_without_detection(option_value):
    hardware = select_hardware(option_value)
    assert (hardware.backend, get_device_ids(hardware), hardware.get_probe_command()) == ("cuda", ["0", "1"], None)
    assert build_child_environment(hardware, 1) == {"CUDA_VISIBLE_DEVICES": "1"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"devices": "0,1,0"}, "lists 0 twice"),
        ({"devices": ""}, "not a device"),
        ({"devices": "-1"}, "not a device"),
        ({"devices": "0-3"}, "List each index"),
        ({"devices": "all"}, "omit the option"),
        ({"devices": "cuda:0"}, "not a device"),
        ({"devices": "0;1"}, "not a device"),
        ({"devices": "0,cpu"}, "not a device"),
        ({"devices": "cpu", "backend": "rocm"}, "cpu alone"),
        ({"devices": "0", "backend": "cdua"}, "Unknown backend"),
        ({"backend": "rocm"}, "No rocm GPU"),
        ({"pin": "NPU_IDS"}, "requires --devices"),
        ({"devices": "0", "pin": "NPU_IDS=0"}, "only a variable name"),
        ({"devices": "0", "CUDA_VISIBLE_DEVICES": "2,3"}, "Choose from 2,3"),
        ({"devices": "0", "CUDA_VISIBLE_DEVICES": ""}, "leaves no device"),
        ({"devices": "1", "pin": "NPU_IDS", "NPU_IDS": "4"}, "outside the inherited NPU_IDS"),
    ],
)
def test_invalid_options_raise_error_with_remedy(arguments, message):
    with pytest.raises(SetupError, match=message):
        select_hardware(**arguments)


@pytest.mark.parametrize(
    ("arguments", "backend", "expected"),
    [
        ({"backend": "xpu"}, "xpu", {"XPU_VISIBLE_DEVICES": "5,6", "FLAGS_selected_xpus": "0,1"}),
        ({"backend": "Intel"}, "intel", {"ZE_AFFINITY_MASK": "5,6"}),
        ({"pin": "NPU_IDS"}, "NPU_IDS", {"NPU_IDS": "5,6"}),
        ({"pin": "NPU_IDS", "backend": "npu"}, "npu", {"NPU_IDS": "5,6"}),
        ({"pin": "HIP_VISIBLE_DEVICES"}, "rocm", {"HIP_VISIBLE_DEVICES": "5,6"}),
        ({"pin": "ROCR_VISIBLE_DEVICES"}, "rocm", {"ROCR_VISIBLE_DEVICES": "5,6", "HIP_VISIBLE_DEVICES": "0,1"}),
    ],
)
def test_backend_sets_its_own_visibility_variables(arguments, backend, expected):
    hardware = select_hardware("4,5,6", **arguments)
    assert (hardware.backend, build_child_environment(hardware, 1, 2)) == (backend, expected)


def test_ascend_sorts_device_ids_and_gaudi_sets_module_id():
    assert build_child_environment(select_hardware("10,9", backend="ascend"), 0, 1) == {
        "ASCEND_RT_VISIBLE_DEVICES": "9,10"
    }
    gaudi = select_hardware(backend="gaudi", HABANA_VISIBLE_MODULES="2,6")
    assert build_child_environment(gaudi, 1) == {"HABANA_VISIBLE_MODULES": "6", "HLS_MODULE_ID": "6"}
    assert build_child_environment(gaudi, 0, 1) == {"HABANA_VISIBLE_MODULES": "2,6"}


def test_tpu_environment_has_bounds_for_chip_count():
    hardware = select_hardware(backend="tpu", TPU_VISIBLE_CHIPS="4,5,6,7")
    one_chip, four_chips = build_child_environment(hardware, 1), build_child_environment(hardware, 0, 1, 2, 3)
    assert (one_chip["TPU_VISIBLE_CHIPS"], one_chip["TPU_CHIPS_PER_PROCESS_BOUNDS"]) == ("5", "1,1,1")
    assert (four_chips["TPU_CHIPS_PER_PROCESS_BOUNDS"], four_chips["TPU_PROCESS_BOUNDS"]) == ("2,2,1", "1,1,1")


def test_nvidia_gpus_are_pinned_in_nvml_order(fake_host):
    fake_host.add_nvidia_gpus({}, {"model": "Model B"})
    hardware = select_hardware(CUDA_DEVICE_ORDER="FASTEST_FIRST")
    assert (hardware.backend, hardware.is_detected, get_pci_addresses(hardware)) == (
        "cuda",
        True,
        ["0000:1a:00", "0000:1b:00"],
    )
    assert build_child_environment(hardware, 1) == {"CUDA_VISIBLE_DEVICES": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    assert os.path.isfile(hardware.get_probe_command()[-1])
    assert fake_host.nvml.open_count == 0


def test_inherited_device_ids_keep_their_values_and_order(fake_host):
    fake_host.add_nvidia_gpus({}, {}, {})
    hardware = select_hardware(CUDA_VISIBLE_DEVICES="GPU-22aa, 0,7,1")
    assert (get_device_ids(hardware), get_pci_addresses(hardware)) == (["GPU-22aa", "0"], ["0000:1c:00", "0000:1a:00"])
    assert build_child_environment(hardware, 0) == {"CUDA_VISIBLE_DEVICES": "GPU-22aa"}


def test_inherited_index_is_ambiguous_among_different_models(fake_host):
    fake_host.add_nvidia_gpus({}, {"model": "Model B"})
    hardware = select_hardware(CUDA_VISIBLE_DEVICES="0,1")
    assert get_pci_addresses(hardware) == ["", ""]
    assert hardware.devices[0].physical_ids == ("GPU-00aa-f00d", "GPU-11aa-f00d")
    assert get_pci_addresses(select_hardware(CUDA_VISIBLE_DEVICES="1", CUDA_DEVICE_ORDER="PCI_BUS_ID")) == [
        "0000:1b:00"
    ]


@pytest.mark.parametrize("value", ["", "-1", "NoDevFiles", "5", "GPU-ffff"])
def test_inherited_list_without_valid_device_raises_error(fake_host, value):
    fake_host.add_nvidia_gpus({})
    with pytest.raises(SetupError, match=r"leaves no device.*--devices cpu"):
        select_hardware(CUDA_VISIBLE_DEVICES=value)


def test_mig_instances_are_separate_devices(fake_host):
    fake_host.add_nvidia_gpus({"mig": {0: "MIG-a", 3: "MIG-b"}}, {})
    assert get_device_ids(select_hardware()) == ["MIG-a", "MIG-b", "GPU-11aa-f00d"]
    assert get_pci_addresses(select_hardware(CUDA_VISIBLE_DEVICES="MIG-b,MIG-GPU-00aa-f00d/1/0")) == ["0000:1a:00"] * 2


def test_detection_reports_free_memory_compute_mode_and_mps(fake_host):
    fake_host.add_nvidia_gpus(
        {"free_mb": 123}, {"mode": fake_host.nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS}, {"mig": {0: "MIG-a"}}
    )
    properties = [
        (device.free_memory_mb, device.is_exclusive, device.has_shared_fault_domain)
        for device in select_hardware().devices
    ]
    assert properties == [(123, False, False), (80_000, True, False), (10_000, False, False)]
    assert select_hardware().driver_version == "580.1"


def test_mps_is_detected_in_pipe_directory(fake_host):
    fake_host.add_nvidia_gpus({})
    pipe_directory = fake_host.write_file("tmp/nvidia-mps/control_lock").parent
    assert not select_hardware().devices[0].has_shared_fault_domain
    os.mkfifo(pipe_directory / "control")
    assert select_hardware().devices[0].has_shared_fault_domain
    assert not select_hardware(CUDA_MPS_PIPE_DIRECTORY=str(pipe_directory / "other")).devices[0].has_shared_fault_domain


def test_index_and_uuid_of_same_gpu_are_rejected(fake_host):
    fake_host.add_nvidia_gpus({}, {})
    with pytest.raises(SetupError, match="same GPU"):
        select_hardware("1,GPU-11aa")


def test_lost_and_unknown_gpus_are_kept_for_probing(fake_host):
    fake_host.add_nvidia_gpus({"lost": True}, {})
    assert get_pci_addresses(select_hardware()) == ["", "0000:1b:00"]
    hardware = select_hardware("1,9")
    assert (get_pci_addresses(hardware), hardware.is_detected) == (["0000:1b:00", ""], True)


def test_broken_driver_raises_error_unless_devices_are_requested(fake_host):
    fake_host.add_nvidia_gpus({})
    fake_host.nvml.init_error = fake_host.nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH
    with pytest.raises(SetupError, match=r"version mismatch.*--devices cpu"):
        select_hardware()
    assert select_hardware("0").get_probe_command()


def test_detection_times_out_when_nvml_blocks(fake_host, monkeypatch):
    fake_host.add_nvidia_gpus({})
    unblock_event = threading.Event()
    fake_host.nvml.nvmlInit = unblock_event.wait
    monkeypatch.setattr(nvidia, "NVML_TIMEOUT_SECONDS", 0.05)
    with pytest.raises(SetupError, match="timed out"):
        select_hardware()
    unblock_event.set()


def test_nvml_library_without_driver_detects_no_hardware(fake_host, monkeypatch):
    monkeypatch.setattr(nvidia, "_is_nvml_installed", lambda: True)
    fake_host.nvml.init_error = fake_host.nvml.NVML_ERROR_DRIVER_NOT_LOADED
    assert select_hardware() == Hardware("")


def test_accessible_amd_gpus_are_indexed_in_node_order(fake_host):
    fake_host.add_amd_gpus(4, first_node=8)
    (fake_host.root / "dev/dri/renderD128").unlink()
    hardware = select_hardware()
    assert (hardware.backend, get_device_ids(hardware), hardware.devices[0].model) == (
        "rocm",
        ["0", "1", "2"],
        "gfx90a",
    )
    assert get_pci_addresses(hardware) == ["0000:c2:00", "0000:c3:00", "0000:c4:00"]


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({"ROCR_VISIBLE_DEVICES": "3,1"}, ["3", "1"]),
        ({"HIP_VISIBLE_DEVICES": "2", "CUDA_VISIBLE_DEVICES": "0"}, ["2"]),
        ({"CUDA_VISIBLE_DEVICES": "2"}, ["2"]),
        ({"ROCR_VISIBLE_DEVICES": "2,3", "HIP_VISIBLE_DEVICES": "1,2,0"}, ["3"]),
        ({"ROCR_VISIBLE_DEVICES": "GPU-00000000000BEEF2", "CUDA_VISIBLE_DEVICES": "0"}, ["GPU-00000000000BEEF2"]),
    ],
)
def test_hip_selector_indexes_into_rocr_visible_devices(fake_host, environ, expected):
    fake_host.add_amd_gpus(4)
    hardware = select_hardware(**environ)
    assert get_device_ids(hardware) == expected and all(get_pci_addresses(hardware))
    assert build_child_environment(hardware, 0, **environ) == {
        "ROCR_VISIBLE_DEVICES": expected[0],
        "HIP_VISIBLE_DEVICES": "0",
    }


def test_amd_gpu_without_permission_raises_error(fake_host, monkeypatch):
    fake_host.add_amd_gpus(1)
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    with pytest.raises(SetupError, match="Join the group"):
        select_hardware()


def test_backend_option_selects_between_detected_vendors(fake_host):
    fake_host.add_nvidia_gpus({})
    fake_host.add_amd_gpus(2)
    assert (select_hardware().backend, get_device_ids(select_hardware(backend="rocm"))) == ("cuda", ["0", "1"])


@pytest.mark.parametrize(
    ("device", "is_accelerator"),
    [
        (("0000:3b:00.0", "0x10de", "0x030200"), True),
        (("0000:03:00.0", "0x1002", "0x030000"), True),
        (("0000:c1:00.0", "0x1002", "0x120000"), True),
        (("0000:03:00.0", "0x8086", "0x030000"), True),
        (("0000:00:04.0", "0x1ae0", "0xff0000", "0x005e"), True),
        (("0000:00:04.0", "0x1ae0", "0x020000", "0x0042"), False),  # A virtual network adapter.
        (("0000:02:00.0", "0x1a03", "0x030000"), False),  # A server's console adapter.
        (("0000:01:03.0", "0x1002", "0x030000", "0x515e"), False),
        (("0000:00:02.0", "0x8086", "0x030000"), False),
        (("0000:3b:00.1", "0x10de", "0x040300"), False),  # An audio function.
    ],
)
def test_pci_device_is_classified_by_vendor_and_class(fake_host, device, is_accelerator):
    fake_host.add_pci_device(*device)
    assert (device[0] in find_accelerator_evidence()) == is_accelerator


def test_device_node_indicates_accelerator(fake_host):
    assert find_accelerator_evidence() == ""
    fake_host.write_file("dev/xpu0")
    assert find_accelerator_evidence() == "/dev/xpu0"
