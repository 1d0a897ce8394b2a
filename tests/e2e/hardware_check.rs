//! `tests/on-hardware` itself, with stand-ins for PyTorch and `nvidia-smi` on the fake NVML. It says nothing of a real GPU.

use crate::assert_has;
use berth_tests::{FakeNvml, Shell, has_program, repository};

/// Its speed goes by a clock that counts steps, since a test's machine is busy.
const TORCH: &str = r#"
import os, pathlib, sys, time, types
__version__, uint8 = "stand-in", None
gpu = pathlib.Path(os.environ["NVML"], "0")
clock = [0.0]
class Tensor:
    def __matmul__(self, other): return self
    def sum(self): return self
    def item(self): time.sleep(0.05)
def sleep(seconds, real=time.sleep):
    clock[0] += seconds
    real(seconds)
time.sleep, time.monotonic = sleep, lambda: clock[0]
def empty(size, **_): (gpu / "held" / str(os.getpid())).write_text(str((size >> 20) + 500))
def randn(*_, **__): return Tensor()
uuid = types.SimpleNamespace(uuid=(gpu / "uuid").read_text()[4:] + os.environ.get("WRONG", ""))
cuda = types.SimpleNamespace(device_count=lambda: 1, get_device_properties=lambda _: uuid)
"#;

const NVIDIA_SMI: &str = r#"#!/bin/sh
case $1 in
  *=index,*) echo "0, $(cat $NVML/0/uuid), Fake A100, 81920" ;;
  *=uuid,*) echo "$(cat $NVML/0/uuid), 1528" ;;
  *) echo 550.00.fake ;;
esac"#;

#[test]
fn the_check_for_real_gpus_passes_what_agrees_and_reports_what_does_not() {
    if !has_program("python3") {
        return;
    }
    let (nvml, mut shell) = (FakeNvml::new(1), Shell::default());
    shell.write("torch.py", TORCH);
    shell.write("bin/nvidia-smi", NVIDIA_SMI);
    shell.export("NVML", nvml.path().display());
    shell.export("BERTH_NVML_LIB", nvml.library());
    let check = format!("PYTHONPATH=$PWD WRONG=x {}/tests/on-hardware --ctl ctl --seconds 3", repository().display());
    let outcome = shell.run(&check);
    let verdicts = outcome.stdout.lines().skip(4).map(|row| row.split(" | ").nth(1).unwrap());
    let expected = ["passed", "passed", "**FAILED**", "passed", "passed", "passed", "passed"];
    assert_eq!((outcome.status, verdicts.collect::<Vec<_>>()), (1, expected.to_vec()), "{outcome:?}");
    assert_has(&outcome.stdout, "-0x; a peak of 1528 MiB, against 1528");
    assert_eq!(nvml.get(0, "limit_mw") + &nvml.get(0, "clock_mhz"), "", "no setting is changed");
}
