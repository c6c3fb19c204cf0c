"""The event loop, the lifecycle of a run, and the execution of the dispatcher's commands."""
