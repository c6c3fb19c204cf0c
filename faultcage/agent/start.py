"""The script that the interpreter under test runs. It loads this package under a private name, off `sys.path`."""

import sys

if __name__ == "__main__":
    if not getattr(sys.flags, "safe_path", False) and not sys.flags.isolated:
        del sys.path[0]
    package = sys.modules["_faultcage"] = type(sys)("_faultcage")
    package.__path__ = [__file__.rpartition("/")[0]]
    __import__("_faultcage.harness").harness.main()
