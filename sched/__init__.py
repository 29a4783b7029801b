"""An async task-graph engine for OpenCL."""
