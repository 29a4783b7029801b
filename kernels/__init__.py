"""OpenCL C, as jinja2 templates."""
