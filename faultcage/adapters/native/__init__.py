"""What the kinds of compiled test binaries share. Each framework is one module beside this package."""
