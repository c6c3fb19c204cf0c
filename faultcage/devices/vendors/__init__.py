"""One module for each hardware vendor. Each implements `interface.Vendor` and is listed in `registry`."""
