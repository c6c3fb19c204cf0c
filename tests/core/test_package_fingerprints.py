"""The cache of the fingerprints of installed packages."""

import os

import pytest

from faultcage.driver import package_fingerprints
from faultcage.driver.package_fingerprints import PackageFingerprinter


@pytest.fixture
def package(tmp_path, monkeypatch):
    monkeypatch.setattr(package_fingerprints, "_MIN_CACHED_AGE_SECONDS", -1)
    directory = tmp_path / "framework"
    directory.mkdir()
    for index in range(100):
        (directory / f"module{index}.py").write_text("level = os.environ.get('LEVEL_A')")
    return directory


def fingerprint_package(package):
    fingerprinter = PackageFingerprinter(package.parent, use_timestamps=True)
    result = fingerprinter.fingerprint_package(str(package))
    fingerprinter.save_cache()
    return result


def test_unchanged_package_is_not_read_again(package, monkeypatch):
    first_result = fingerprint_package(package)
    monkeypatch.delattr(package_fingerprints, "compute_fingerprint")
    assert fingerprint_package(package) == first_result
    assert first_result.variable_names == ["LEVEL_A"]


def test_edit_that_keeps_size_and_modification_time_changes_fingerprint(package):
    module = package / "module0.py"
    first_result = fingerprint_package(package)
    status = module.stat()
    while module.stat().st_ctime_ns == status.st_ctime_ns:
        module.write_text("level = os.environ.get('LEVEL_B')")
    os.utime(module, ns=(status.st_atime_ns, status.st_mtime_ns))
    second_result = fingerprint_package(package)
    assert second_result.fingerprint != first_result.fingerprint
    assert second_result.variable_names == ["LEVEL_A", "LEVEL_B"]


@pytest.mark.parametrize("content", ["", "[1]", '{"a": 1}', '{"a": [1, [2]]}'])
def test_damaged_cache_is_ignored(package, content):
    expected_result = fingerprint_package(package)
    (cache_file,) = package.parent.glob(".package-*")
    cache_file.write_text(content)
    assert fingerprint_package(package) == expected_result
