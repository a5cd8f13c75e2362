"""What the subcommands of vllm-qaic do. Nothing here parses arguments or prints a report."""
