"""What the steps run. Each prints one JSON object a line, as soon as it has one."""
