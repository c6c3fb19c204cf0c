"""The tests of the `faults` list: `python -m faultcage.faults NAME`, which always uses the embedded th."""

import os
import sys

from faultcage.embedded.th import DEVICE_VARIABLE, Interpreter

_LUA_CODE_BY_NAME = {
    "healthy": "cutorch.test('^addmm$', tonumber(os.getenv('FAULTCAGE_SEED') or ''))",
    "segfault": "require('ffi').cast('int *', 0)[0] = 1",
    "abort": "local ffi = require 'ffi'; ffi.cdef 'void abort(void);'; ffi.C.abort()",
    "out_of_bounds": "cutorch.embedded.writeOutOfBounds()",
    "device_assert": "cutorch.embedded.failAssert()",
}
# th exits with status 0 after a Lua error, which would be a false pass.
_LUA_WRAPPER = """
local ok, error_message = pcall(function() require 'cutorch'; %s; cutorch.synchronize() end)
if not ok then print(error_message); os.exit(1) end
"""

if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in _LUA_CODE_BY_NAME:
        sys.exit(f"The argument must be one of: {', '.join(_LUA_CODE_BY_NAME)}")
    # The driver empties this variable for a run on the CPU, and sets one of the two for a run on a GPU.
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        os.environ[DEVICE_VARIABLE] = "cpu"
    elif os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES"):
        os.environ[DEVICE_VARIABLE] = "gpu"
    Interpreter().run_command_line(["-e", _LUA_WRAPPER % _LUA_CODE_BY_NAME[sys.argv[1]]])
