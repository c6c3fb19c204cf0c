"""End-to-end tests on the simulated GPU, with the real pynvml."""

import shutil

from project import ROOT


def test_doctor_detects_and_probes_each_device(project, simulate):
    gpu = simulate(devices=2)
    result = project.run_command("doctor", "--th=embedded", gpu.kernel_log, env=gpu.env)
    assert result.status == 0 and "Simulated H100" in result.out and result.out.count("passes its probe") == 2, (
        result.out
    )
    assert {device for _, device, _ in gpu.read_contexts()} == {0, 1}


def test_shipped_faults_get_causes_and_unresponsive_device_is_reset(project, simulate):
    gpu = simulate()
    shutil.copy(ROOT / "testlists/faults.txt", project.path)
    names = ["out_of_bounds", "device_assert", "healthy_after_device_assert"]
    rows = project.run_command("--list=faults.txt", gpu.kernel_log, *names, env=gpu.env).rows
    assert [rows[name]["cause"] for name in names] == ["memory_fault", "device_assert", ""]
    format_launch = "python -S -c 'import simulated_cuda; simulated_cuda.launch(\"{}\")'".format
    result = project.run_list(
        f"a $ {format_launch('wedge')}\nb $ {format_launch('nothing')}", gpu.kernel_log, gpu.recover_option, env=gpu.env
    )
    assert result.outcomes == {"a": "gpu_fault", "b": "pass"}, result.out


def test_doctor_fails_device_without_memory_for_context(project, simulate):
    gpu = simulate(memory_mb=10)
    result = project.run_command("doctor", "--th=embedded", gpu.kernel_log, env=gpu.env)
    assert result.status == 1 and "device 0: another program is using it" in result.out, result.out
