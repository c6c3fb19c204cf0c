"""The vendor registry, and vendors that installed packages register."""

import subprocess
import sys
import tomllib

import pytest
from project import ROOT

from faultcage.devices import detection
from faultcage.devices.hardware import find_hardware
from faultcage.devices.vendors import registry
from faultcage.model.options import BACKEND_NAMES, parse_options
from faultcage.util.errors import SetupError

EXAMPLE_DIRECTORY = ROOT / "examples" / "vendor"
VENDOR_MODULE = """
import threading
from faultcage.devices.vendors.interface import Vendor

class Minimal(Vendor):
    backend_name = "npu9"
    visibility_variable = "NPU9_DEVICES"

class WithProbe(Minimal):
    def get_probe_command(self, persistent):
        return ["npu9-check"]

class WithoutVariable(Vendor):
    backend_name = "npu9"

class FailingDetection(Minimal):
    def detect_devices(self):
        raise KeyError("serial")

class BlockingDetection(Minimal):
    def detect_devices(self):
        threading.Event().wait()
"""


def write_package_metadata(site_directory, entry_points):
    """Create the metadata that an installer writes for a package with the vendor `entry_points`."""
    metadata_directory = site_directory / "vendor_package-1.0.dist-info"
    metadata_directory.mkdir(parents=True)
    (metadata_directory / "METADATA").write_text("Name: vendor-package\nVersion: 1.0\n")
    lines = [f"{name} = {value}\n" for name, value in entry_points.items()]
    (metadata_directory / "entry_points.txt").write_text(f"[{registry.ENTRY_POINT_GROUP}]\n" + "".join(lines))


def clear_registry_caches():
    registry._find_entry_points.cache_clear()
    registry._load_installed_vendor.cache_clear()


@pytest.fixture
def install_vendor(tmp_path, monkeypatch, fake_host):
    """Return a function that registers an entry point in this process."""

    def register_entry_point(name, value):
        site_directory = tmp_path / "site"
        write_package_metadata(site_directory, {name: value})
        (site_directory / "npu9_vendor.py").write_text(VENDOR_MODULE)
        monkeypatch.syspath_prepend(site_directory)
        clear_registry_caches()

    yield register_entry_point
    sys.modules.pop("npu9_vendor", None)
    clear_registry_caches()


@pytest.fixture
def example_environment(project):
    """Return the environment in which the example package is installed and has two devices."""
    metadata = tomllib.loads((EXAMPLE_DIRECTORY / "pyproject.toml").read_text())
    write_package_metadata(project.path / "site", metadata["project"]["entry-points"][registry.ENTRY_POINT_GROUP])
    project.write_file("driver/device0", "")
    project.write_file("driver/device1", "")
    return {
        "PYTHONPATH": f"{project.path / 'site'}:{EXAMPLE_DIRECTORY}",
        "DEMO_DRIVER_DIR": str(project.path / "driver"),
    }


def test_backend_names_in_model_match_built_in_vendors():
    assert tuple(vendor.backend_name for vendor in registry.BUILT_IN_VENDORS) == BACKEND_NAMES


def test_example_vendor_pins_probes_and_diagnoses(project, example_environment):
    project.write_file("driver/device0", "offline")
    kernel_log = project.write_file("kernel.log", "")
    test_list = """
        pinned $ test "$DEMO_VISIBLE_DEVICES" = 1
        printed $ echo DEMO_STATUS_BAD_POINTER; exit 1
        logged $ echo "demo1: queue stalled, pid=$$" >> kernel.log
    """
    result = project.run_list(test_list, "--backend=demo", f"--kernel-log={kernel_log}", env=example_environment)
    causes = {name: result.rows[name]["cause"] for name in ("printed", "logged")}
    assert causes == {"printed": "memory_fault", "logged": "device_hang"}, result.out
    assert (result.rows["pinned"]["outcome"], result.rows["pinned"]["backend"]) == ("pass", "demo")
    assert "demo device 0 is offline" in result.out + result.err
    assert "DEMO_DRIVER_DIR" in project.read_records("session")[0]["variables"]


def test_list_selects_installed_vendor_by_name_or_alias(project, example_environment):
    test_list = """
        [backend=gpu] alias $ true
        [backend=demo] name $ true
        [backend=!gpu] negated $ true
        #[backend=gpu] fault $ false
    """
    result = project.run_list(test_list, "--backend=demo", env=example_environment)
    outcomes = {name: row["outcome"] for name, row in result.rows.items()}
    assert outcomes == {"alias": "pass", "name": "pass", "negated": "skip", "fault": "known_fault"}


def test_name_that_resembles_a_backend_is_accepted_only_if_installed(install_vendor):
    with pytest.raises(ValueError, match="no backend is called xpu2; did you mean xpu"):
        registry.check_backend_spelling("xpu2")
    install_vendor("xpu2", "npu9_vendor:Minimal")
    registry.check_backend_spelling("xpu2")
    # A stored run opens on a host without the vendor, so decoding does not check the name.
    assert parse_options("backend=xpu3").backend == ("xpu3",)


def test_example_vendor_is_detected_without_options(install_vendor, tmp_path, monkeypatch):
    install_vendor("demo", "faultcage_demo:DemoVendor")
    monkeypatch.syspath_prepend(EXAMPLE_DIRECTORY)
    assert find_hardware(None, None, None, {}).backend == ""
    (tmp_path / "device0").touch()
    monkeypatch.setenv("DEMO_DRIVER_DIR", str(tmp_path))
    hardware = find_hardware(None, None, None, {})
    assert (hardware.backend, [device.model for device in hardware.devices]) == ("demo", ["Demo NPU"])


def test_vendor_with_only_required_attributes_is_pinned_and_hidden(install_vendor):
    install_vendor("npu9", "npu9_vendor:Minimal")
    hardware = find_hardware("3,4", "NPU9", None, {})
    assert (hardware.build_device_environment(hardware.devices[1:]), hardware.get_probe_command()) == (
        {"NPU9_DEVICES": "4"},
        None,
    )
    assert find_hardware("3", None, "NPU9_DEVICES", {}).backend == "npu9"
    assert find_hardware("cpu", None, None, {}).build_device_environment([])["NPU9_DEVICES"] == ""
    with pytest.raises(SetupError, match="gaudi, npu9 and cpu"):
        find_hardware("0", "npu8", None, {})


def test_probe_is_used_when_vendor_has_no_detection(install_vendor):
    install_vendor("npu9", "npu9_vendor:WithProbe")
    assert find_hardware("0", "npu9", None, {}).get_probe_command() == ["npu9-check"]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("npu9", "no_such_module:Minimal", "'npu9 = no_such_module:Minimal': ModuleNotFoundError"),
        ("npu9", "builtins:dict", "not a subclass"),
        ("npu8", "npu9_vendor:Minimal", "backend_name must be 'npu8'"),
        ("NPU9", "npu9_vendor:Minimal", "lower-case"),
        ("cuda", "npu9_vendor:Minimal", "'cuda' is already in use"),
        ("npu9", "npu9_vendor:WithoutVariable", "visibility_variable"),
        ("npu9", "npu9_vendor:FailingDetection", "backend 'npu9': KeyError: 'serial'"),
    ],
)
def test_broken_vendor_raises_error_unless_built_in_gpu_is_detected(install_vendor, fake_host, name, value, message):
    install_vendor(name, value)
    with pytest.raises(SetupError, match=message):
        find_hardware(None, None, None, {})
    fake_host.add_nvidia_gpus({})
    assert find_hardware(None, None, None, {}).backend == "cuda"


def test_detection_times_out_when_vendor_blocks(install_vendor, monkeypatch):
    install_vendor("npu9", "npu9_vendor:BlockingDetection")
    monkeypatch.setattr(detection, "DETECTION_TIMEOUT_SECONDS", 0.05)
    with pytest.raises(SetupError, match="backend 'npu9': TimeoutError"):
        find_hardware(None, "npu9", None, {})


def test_entry_point_parser_is_not_imported_without_installed_vendors():
    code = (
        "import sys; from faultcage.devices.vendors.registry import list_backend_names; "
        "list_backend_names(); assert 'importlib.metadata' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
